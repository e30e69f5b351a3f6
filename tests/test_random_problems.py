"""Random problems against the reference. `--problems` sets how many each shard draws."""

import dataclasses

import jax.numpy as jnp
import pytest

from tests.hard_inputs import hardened
from tests.random_cases import random_case
from tests.routes import CUDNN, HOPPER, primitive_routes

SHARDS = 16


@pytest.mark.parametrize("shard", range(SHARDS))
@primitive_routes
@pytest.mark.slow
def test_random_problems(route, shard, pytestconfig):
    count = pytestconfig.getoption("problems") or {CUDNN: 20, HOPPER: 8}.get(route, 1)
    for seed in range(shard, count * SHARDS, SHARDS):
        case = random_case(seed)
        if route.is_hopper and seed % 4 == 1 and max(case.sizes) <= 128:
            case = dataclasses.replace(case, dtype=jnp.float32)
        if route.implementation != "cudnn":  # Its delta comes from the rounded output.
            case = hardened(case, seed)
        print(case.describe())
        case.check(route)
