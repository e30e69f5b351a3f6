"""Checks random problems over all options and engines, and fails on a wrong answer or a hang."""

import argparse
import collections
import functools
import multiprocessing
import os
import sys
import time

from tests.soak.check import check

_SECONDS_UNTIL_HUNG = 120


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--each", type=int, default=20, help="problems for each program")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these programs")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    arguments = parser.parse_args()
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1"}

    seeds = arguments.seeds or range(arguments.programs)
    left, shares, faults = set(seeds), collections.defaultdict(list), 0
    start = time.monotonic()
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        reports = pool.imap_unordered(functools.partial(check, count=arguments.each), seeds)
        while left:
            try:
                report = reports.next(_SECONDS_UNTIL_HUNG)
            except multiprocessing.TimeoutError:
                print("HUNG or crashed, among programs", *sorted(left)[: arguments.jobs])
                break
            left.remove(report.program)
            shares[report.engines] += report.shares
            faults += len(report.faults)
            for fault in report.faults:
                print(f"FAILED on {report.engines}: {fault}", flush=True)
            if report.has_raised:
                break
            if len(left) % 25 == 0:
                print(
                    f"{len(left)} programs left after {time.monotonic() - start:.0f} s", flush=True
                )
    for engines, found in sorted(shares.items()):
        print(f"{engines}: {len(found)} problems, at most {max(found, default=0):.2f} of the bound")
    print(f"{sum(map(len, shares.values()))} problems, {faults} faults")
    if left:
        print("To run the rest: --seeds", *sorted(left))
    return bool(left or faults)


if __name__ == "__main__":
    sys.exit(main())
