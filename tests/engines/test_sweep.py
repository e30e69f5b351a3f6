"""Whatever is routed to cuDNN has a plan, on GPUs that are not here. scripts/sweep tries more."""

from unittest import mock

import numpy as np
import pytest

from jax_fattn._engines.cudnn import limits
from jax_fattn._ffi.hardware import Hardware
from tests.support.problems import Case
from tests.sweep.calls import jaxpr_of
from tests.sweep.lowering import problems_of
from tests.sweep.planner import GPUS, RELEASES, library_of, planning_with, version_of
from tests.sweep.run import sweep

pytestmark = pytest.mark.xdist_group("sweep")  # They share the planners' processes.
OLDEST, MIDDLE, NEWEST = RELEASES


@pytest.fixture(scope="module")
def planners():
    if absent := [release for release in RELEASES if library_of(release) is None]:
        pytest.skip(f"needs cuDNN {', '.join(absent)} in build/cudnn: run scripts/fetch-cudnn")
    with planning_with(RELEASES) as started:
        yield started


def training(rows=2, queries=256, keys=256, **fields):
    return Case("training", (rows,), (queries, keys), (4, 4), **fields)


@pytest.mark.slow
def test_a_sample_of_calls_has_plans(planners):
    report = sweep(range(50), planners)
    assert not report.failures, "\n".join(report.failures)
    too_old = {(OLDEST, 120), (OLDEST, 107), (MIDDLE, 107)}
    assert set(report.planned) == {(x, arch) for x in RELEASES for arch in GPUS} - too_old


# A rule, and a call that has no plan without it.
NEEDED = {
    "Blackwell dropout and bias": (NEWEST, 103, training(bias=(4, 256, 256), dropout=0.1)),
    "Blackwell dbias head size": (NEWEST, 100, training(sizes=(160, 128), bias=(4, 256, 256))),
    "Blackwell head pairs": (NEWEST, 100, training(sizes=(160, 160))),
    "small GPU soft cap": (NEWEST, 89, training(cap=30.0)),
    "score modifier cuDNN": (OLDEST, 90, training(keys=200, cap=30.0)),
    "Hopper head pairs": (OLDEST, 90, training(sizes=(160, 96))),
    "Blackwell one query planner crash": (OLDEST, 100, training(rows=1, queries=1)),
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_missing_rule_is_noticed(name, planners):
    release, arch, call = NEEDED[name]

    def failures():
        problems = problems_of(jaxpr_of(call), Hardware("a GPU", arch, version_of(release)))
        return list(filter(None, (planners[release].failure(x, arch) for x in problems)))

    assert not failures()
    with mock.patch.object(limits, "RULES", [x for x in limits.RULES if x.name != name]):
        assert failures()


def test_a_kernel_is_compiled_for_a_gpu_that_is_not_here(planners):
    gpu = Hardware("B200", 100, version_of(NEWEST))
    forward, _ = problems_of(jaxpr_of(training()), gpu)
    assert planners[NEWEST].failure(forward, gpu.arch, compiles=True) is None


def test_the_problems_of_every_branch_are_listed():
    call = training(ids=np.zeros((2, 256)))
    found = problems_of(jaxpr_of(call), Hardware("H100", 90, (9, 19, 0))).values()
    shape = "heads=4/4 queries=256 keys=256 head_size=64/64"
    assert set(found) == {
        f"{direction} bfloat16 batch={batch} {shape}{residual} {form}"
        for direction, residual in (("forward", " residual"), ("backward", ""))
        for batch, form in ((32, "lengths ragged"), (128, "lengths ragged"), (2, "segment_ids"))
    }
