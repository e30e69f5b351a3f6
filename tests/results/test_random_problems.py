"""Random problems against the reference. `--problems` sets how many each shard draws."""

import dataclasses

import jax.numpy as jnp
import pytest

from jax_fattn._engines.plan import OWN_ENGINES
from tests.support.hard_inputs import hardened
from tests.support.problems import drawn
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER,
    HOPPER_STAND_IN,
    PORTABLE,
    PORTABLE_STAND_IN,
    STAND_IN,
    on,
)

SHARDS = 16


@pytest.mark.parametrize("shard", range(SHARDS))
@on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN, PORTABLE_STAND_IN, CUDNN, HOPPER, PORTABLE)
@pytest.mark.slow
def test_random_problems(route, shard, pytestconfig):
    count = pytestconfig.getoption("problems") or {CUDNN: 20, HOPPER: 6, PORTABLE: 3}.get(route, 1)
    for seed in range(shard, count * SHARDS, SHARDS):
        case = drawn(seed)
        if route.implementation in OWN_ENGINES and seed % 4 == 1 and max(case.sizes) <= 128:
            case = dataclasses.replace(case, dtype=jnp.float32)
        if route.implementation != "cudnn":  # Its delta comes from the rounded output.
            case = hardened(case, seed)
        elif case.ragged:  # cuDNN has ALiBi only as a bias.
            case = dataclasses.replace(case, alibi=None)
        print(case.describe())
        case.check(route)
