"""Sends random calls to every GPU, and lists the problems that cuDNN has no plan for."""

import collections
import dataclasses
import zlib

from jax_fattn._ffi.hardware import ANY_GPU, Hardware
from tests.sweep.calls import jaxpr_of, random_call
from tests.sweep.lowering import problems_of
from tests.sweep.planner import GPUS, version_of


@dataclasses.dataclass
class Report:
    # Distinct problems, by release and architecture.
    planned: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    compiled: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)


def sweep(seeds, planners, compile_one_in=0):
    """Each call goes to every architecture. They take the releases in turn, which varies more."""
    report, seen, releases = Report(), set(), list(planners)
    for seed in seeds:
        case, *how = random_call(seed)
        jaxpr, call = jaxpr_of(case, *how), case.describe()
        for turn, arch in enumerate(GPUS, seed):
            release = releases[turn % len(releases)]
            gpu = Hardware("a GPU", arch, version_of(release))
            for problem, description in _asked_of(gpu, jaxpr).items():
                if (gpu, problem) in seen:
                    continue
                seen.add((gpu, problem))
                compiles = compile_one_in > 0 and zlib.crc32(problem, turn) % compile_one_in == 0
                report.planned[release, arch] += 1
                report.compiled += compiles
                if reason := planners[release].failure(problem, arch, compiles):
                    report.failures.append(f"{gpu}: [{description}]\n  {seed}: {call}\n  {reason}")
    return report


def _asked_of(gpu, jaxpr):
    problems = problems_of(jaxpr, gpu)
    if gpu.arch == 90 and gpu.cudnn >= (9, 19, 0):  # An export has the limits of these.
        problems |= problems_of(jaxpr, ANY_GPU, is_export=True)
    return problems
