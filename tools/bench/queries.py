"""Queries on simulated days of a million verifications, beside a DuckDB query that does far less."""

import json
import shutil
import time
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from pathlib import Path
from statistics import median

import duckdb
from measure import ROUNDS, Bench, Process, show

# Each breach goes to its longest call, and each call gets its GPU's last sample.
PEER = """
with roots as (select trace_id, duration_ms > 8000 as is_late from spans where parent_span_id is null),
ranked as (
    select model, gpu, start, duration_ms, is_late, max(duration_ms) over (partition by trace_id) as worst_ms
    from spans join roots using (trace_id) where model is not null
)
select model, count(*), count_if(is_late and duration_ms = worst_ms), quantile_cont(duration_ms, [0.5, 0.95, 0.99]),
       avg(if(is_late, util_pct, null)), avg(if(is_late, null, util_pct)), max(temp_c), max(vram_used_mib)
from ranked asof left join gpu_samples on ranked.gpu = gpu_samples.gpu and ranked.start >= gpu_samples.time
group by all
"""
AD_HOC = "select service, name, count(*), avg(duration_ms) from spans group by service, name"


def simulate(day: int) -> list[str]:
    return ["simulate", "--verifications=1000000", f"--seed={day}", f"--start=2026-03-{day:02}T00:00:00Z"]


def peer_seconds(bench: Bench, day: Path, query: str) -> float:
    """It reads the tables as `sql` shows them, free of repeats."""
    with duckdb.connect() as connection:
        connection.execute("set enable_progress_bar = false")
        for table in ("spans", "gpu_samples"):
            export = ["sql", f"select * from {table}", "--store", day, "--format=parquet"]
            connection.read_parquet(str(bench.make(f"{table}.parquet", "--out", export))).create_view(table)
        began = time.perf_counter()
        connection.execute(query).fetchall()
        return time.perf_counter() - began


def beside_peer(
    bench: Bench, day: Path, works: dict[str, Sequence[object]], rounds: int = ROUNDS, query: str = PEER
) -> None:
    """In turns, so that a machine whose speed drifts slows both alike."""
    turns = [(peer_seconds(bench, day, query), [bench.run(*work) for work in works.values()]) for _ in range(rounds)]
    peer = median(turn[0] for turn in turns)
    for at, name in enumerate(works):
        show_beside(name, [turn[1][at] for turn in turns], peer)


def show_beside(name: str, runs: Sequence[Process], peer: float) -> None:
    seconds, mib = median(run.seconds for run in runs), max(run.peak_mib for run in runs)
    show(name, f"{seconds:.2f} s, {mib:.0f} MiB", f"{seconds / peer:.2f} times DuckDB's {peer:.1f} s")


def size_mb(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def show_sizes(whose: str, store: Path) -> None:
    parquet, cache = size_mb(store / "spans") + size_mb(store / "gpu_samples"), size_mb(store / "reduced")
    show(f"{whose} Parquet", f"{parquet:.0f} MB")
    show(f"{whose} cache", f"{cache:.0f} MB", f"{cache / parquet:.2f} times its Parquet")
    show(f"{whose} history", f"{size_mb(store / 'history'):.1f} MB")


def nights(bench: Bench, name: str, add_history: Callable[[Path], None] = lambda store: None) -> Path:
    """Each turn begins with the day's files as they were received, and with no cache. Gives the last one's store."""
    day, copy = bench.make("day", "--store", simulate(1)), bench.folder / "night"
    turns = []
    for _ in range(ROUNDS):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(day, copy / "store", ignore=shutil.ignore_patterns("reduced", "history"))
        add_history(copy / "store")
        run = bench.run("nightly", "--date=2026-03-01", "--store", copy / "store", "--out", copy / "reports")
        turns.append((peer_seconds(bench, day, PEER), run))
    show_beside(name, [run for _, run in turns], median(peer for peer, _ in turns))
    return copy / "store"


def nightly(bench: Bench) -> None:
    show_sizes("After nightly, the day's", nights(bench, "nightly, a day from its spans"))


def year(bench: Bench) -> None:
    """So much traffic would take hours to simulate, so copies of the day's profiles stand in for the days before."""
    day = bench.make("day", "--store", simulate(1))
    bench.run("analyze", "--store", day)

    def add_history(store: Path) -> None:
        for back in range(1, 401):
            earlier = date(2026, 3, 1) - timedelta(days=back)
            shutil.copytree(day / "history/date=2026-03-01", store / f"history/date={earlier}")

    store = nights(bench, "nightly, after 400 days of history", add_history)
    window = ["--since=2026-03-01T14:00:00Z", "--until=2026-03-01T14:15:00Z"]
    beside_peer(bench, day, {"analyze, 15 minutes after 400 days": ["analyze", *window, "--store", store]})


def busy_hour(bench: Bench) -> None:
    """Ten times the traffic in one hour, on a fleet that is sized for it."""
    first = None
    for count in (60_000, 600_000):
        command = ["simulate", f"--verifications={count}", "--duration=1h", "--start=2026-03-01T14:00:00Z"]
        hour = bench.make(f"hour-{count}", "--store", [*command, "--faults=heat,surge"])
        for made in ("reduced", "history"):
            shutil.rmtree(hour / made, ignore_errors=True)
        run = bench.run("report", "--store", hour, "--out", bench.folder / "report")
        first = first or run
        cores, growth = run.cpu_seconds / run.seconds, run.cpu_seconds / first.cpu_seconds
        show(
            f"report, an hour of {count:,} from its spans",
            f"{run.seconds:.1f} s, {run.peak_mib:.0f} MiB",
            f"{cores:.1f} cores, {growth:.1f} times the first's CPU",
        )


def ninety_days(bench: Bench) -> None:
    """The history's size follows the pools and the hours, and so these days have little traffic."""
    month = ["simulate", "--verifications=150000", "--duration=30d", "--gpu-interval=60", "--healthy"]
    starts = ["2026-01-01", "2026-01-31", "2026-03-02"]
    commands = [[*month, f"--seed={seed}", f"--start={start}T00:00:00Z"] for seed, start in enumerate(starts, 1)]
    days = bench.make("ninety-days", "--store", *commands)
    night = ["nightly", "--store", days, "--out", bench.folder / "ninety-nights"]
    for last in ("2026-02-28", "2026-03-31"):
        bench.run(*night, f"--date={last}")
    works: dict[str, Sequence[object]] = {
        "changes, over 90 days": ["changes", "--store", days],
        "nightly, a small day and the trend page of 90": [*night, "--date=2026-03-31"],
    }
    beside_peer(bench, bench.make("day", "--store", simulate(1)), works)


def one_day(bench: Bench) -> None:
    day = bench.make("day", "--store", simulate(1))
    shutil.rmtree(day / "reduced", ignore_errors=True)
    reduce = bench.run("reduce", "--store", day)
    show("reduce, a day", f"{reduce.seconds:.1f} s, {reduce.cpu_seconds:.1f} s of CPU")
    show_sizes("A day's", day)
    peak = ["--store", day, "--since=2026-03-01T14:00:00Z", "--until=2026-03-01T15:00:00Z"]
    works: dict[str, Sequence[object]] = {
        "analyze --no-cache, a day": ["analyze", "--no-cache", "--store", day],
        "analyze, a reduced day": ["analyze", "--store", day],
        "plan --load 1.2, the busiest hour": ["plan", "--load=1.2", *peak],
        "plan --load 1.2, a day": ["plan", "--load=1.2", "--store", day],
        "plan --load 3 --target-breach-rate 1%, a day": ["plan", "--load=3", "--target-breach-rate=1%", "--store", day],
        "plan, a day": ["plan", "--store", day],
        "report, a reduced day": ["report", "--store", day, "--out", bench.folder / "report"],
    }
    beside_peer(bench, day, works)
    beside_peer(bench, day, {"sql, a group by over a day's spans": ["sql", AD_HOC, "--store", day]}, query=AD_HOC)
    export = bench.run("sql", "select * from spans", "--store", day, "--format=parquet", "--out", bench.folder / "all")
    show("sql, a day's spans to Parquet", f"{export.seconds:.1f} s, {export.peak_mib:.0f} MiB")


def ten_days(bench: Bench) -> None:
    day = bench.make("day", "--store", simulate(1))
    days = bench.make("ten-days", "--store", *map(simulate, range(1, 11)))
    shutil.rmtree(days / "reduced", ignore_errors=True)
    reduce = bench.run("reduce", "--store", days)
    show("reduce, ten days", f"{reduce.seconds:.0f} s, {reduce.peak_mib:.0f} MiB", f"{reduce.cpu_seconds:.0f} s of CPU")
    show_sizes("Ten days'", days)
    beside_peer(bench, day, {"analyze --no-cache, ten days": ["analyze", "--no-cache", "--store", days]}, rounds=1)
    bench.run("breaches", "--store", days, "--since=2026-03-05", "--format=json", "--out", bench.folder / "breaches")
    breach = next(row for row in json.loads((bench.folder / "breaches").read_text()) if row["start"][11:13] >= "12")
    window = ["--since=2026-03-05T14:00:00Z", "--until=2026-03-05T14:15:00Z"]
    works: dict[str, Sequence[object]] = {
        "analyze, ten reduced days": ["analyze", "--store", days],
        "analyze, 15 minutes at the peak, of ten reduced days": ["analyze", *window, "--store", days],
        "explain, in ten reduced days": ["explain", breach["trace_id"], "--store", days],
    }
    beside_peer(bench, day, works)
