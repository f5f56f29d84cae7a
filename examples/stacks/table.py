"""Lays a score out for a terminal."""

from .scenario import FLEET
from .score import Row

SHARES = ("placed", "cause", "replica", "gpu", "sure_and_wrong")


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def table(score: Row) -> str:
    client = score["client"]
    lines = [
        score["stack"],
        f"  verifications  {score['verifications']}, and {score['live_verifications']} live; "
        f"the client made {client['verifications']}, of which {client['failed']} failed",
        f"  breaches       {score['breaches']}; the client saw {client['breaches']}",
        f"  GPUs           {score['gpus']} in the plan, of {len(FLEET)}; "
        f"{percent(score['calls_on_their_gpu'])} of calls are on the right one",
        f"  fault          breaches  {'  '.join(SHARES)}  mostly_said",
    ]
    for name, fault in score["faults"].items():
        shares = "  ".join(percent(fault[part]).rjust(len(part)) for part in SHARES)
        lines.append(f"  {name:<15}{fault['breaches']:>8}  {shares}  {fault['mostly_said'] or '-'}")
    return "\n".join(lines)
