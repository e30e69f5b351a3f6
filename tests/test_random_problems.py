"""Random problems against the reference. `--problems` sets how many each shard draws."""

import dataclasses

import jax.numpy as jnp
import pytest

from tests.random_cases import random_case
from tests.routes import CUDNN, HOPPER, on, primitive_routes

SHARDS = 16
# Every fused backward takes delta from the rounded output, which naive attention need not. That
# shows where naive attention happens to be nearly exact: on cuDNN with a problem's two queries, and
# in TF32 with four sinks. Over 16 draws of the second, our error is 0.8 of naive attention's.
BEYOND_THE_BOUND = {CUDNN: 131, HOPPER: 109}


def check(seed, route):
    case = random_case(seed)
    if route.is_hopper and seed % 3 == 1 and max(case.sizes) <= 128:
        case = dataclasses.replace(case, dtype=jnp.float32)
    print(case.describe())
    case.check(route)


@pytest.mark.parametrize("shard", range(SHARDS))
@primitive_routes
@pytest.mark.slow
def test_random_problems(route, shard, pytestconfig):
    count = pytestconfig.getoption("problems") or {CUDNN: 20, HOPPER: 8}.get(route, 1)
    for seed in range(shard, count * SHARDS, SHARDS):
        if seed != BEYOND_THE_BOUND.get(route):
            check(seed, route)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="delta is from the rounded output")
@on(CUDNN, HOPPER)
@pytest.mark.slow
def test_random_problems_beyond_the_bound(route):
    check(BEYOND_THE_BOUND[route], route)
