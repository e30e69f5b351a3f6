"""Checks that cuDNN has a plan for whatever is routed to it, on GPUs that need not be here."""

import argparse
import sys

from tests.sweep.planner import RELEASES, library_of, planning_with
from tests.sweep.run import sweep


def main():
    parser = argparse.ArgumentParser("scripts/sweep", description=__doc__)
    parser.add_argument("--calls", type=int, default=1200, help="how many random calls")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cudnn", nargs="+", default=RELEASES, metavar="RELEASE")
    parser.add_argument(
        "--compile-one-in",
        type=int,
        default=300,
        metavar="N",
        help="also compile the kernels of one plan in N, for seconds each; 0 for none",
    )
    arguments = parser.parse_args()
    if absent := [release for release in arguments.cudnn if library_of(release) is None]:
        parser.error(f"first run scripts/fetch-cudnn {' '.join(absent)}")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.calls)
    with planning_with(arguments.cudnn) as planners:
        report = sweep(seeds, planners, arguments.compile_one_in)
    for failure in report.failures:
        print(failure)
    for (release, arch), count in sorted(report.planned.items()):
        print(f"cuDNN {release}, sm{arch}: {count} problems")
    print(
        f"{len(seeds)} calls, {report.planned.total()} problems, {report.compiled} of them "
        f"compiled, {len(report.failures)} without a plan"
    )
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
