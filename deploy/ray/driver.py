"""Shares `gpublame reduce` out over a Ray cluster: driver.py --shards 8 -- --store s3://BUCKET --since -30d

Every node needs `gpublame` on its path, and the AWS variables. Any query then merges the hours.
"""

import argparse
import subprocess

import ray


# A share may be computed twice with no harm, so one whose node died is simply run again.
@ray.remote(num_cpus=1, max_retries=5, retry_exceptions=True, scheduling_strategy="SPREAD")
def reduce(shard: str, flags: list[str]) -> str:
    done = subprocess.run(["gpublame", "reduce", "--shard", shard, *flags], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"share {shard} ended with {done.returncode}: {done.stderr}")
    return f"{shard}: {done.stderr.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, required=True)
    parser.add_argument("flags", nargs="*", help="the flags of `gpublame reduce`, after --")
    arguments = parser.parse_args()
    ray.init(address="auto")
    shares = [reduce.remote(f"{index}/{arguments.shards}", arguments.flags) for index in range(arguments.shards)]
    print(*ray.get(shares), sep="\n")


if __name__ == "__main__":
    main()
