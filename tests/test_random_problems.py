"""Random problems against the reference. `--problems` sets how many each shard draws."""

import dataclasses

import jax.numpy as jnp
import pytest

from tests.random_cases import random_case
from tests.routes import CUDNN, HOPPER, on, primitive_routes

SHARDS = 16
# Every fused backward takes delta from the rounded output, which naive attention need not. That
# shows where naive attention is nearly exact, as on cuDNN with this problem's two queries.
BEYOND_THE_BOUND = 131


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
        if (route, seed) != (CUDNN, BEYOND_THE_BOUND):
            check(seed, route)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="delta is from the rounded output")
@on(CUDNN)
@pytest.mark.slow
def test_random_problems_beyond_the_bound(route):
    check(BEYOND_THE_BOUND, route)
