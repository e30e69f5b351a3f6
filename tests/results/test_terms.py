"""A bias, ALiBi, dropout and float32 on our own kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jax_fattn._engines.hopper.forward_tilings import tilings
from jax_fattn._engines.native.config import Config
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    STAND_IN,
    on,
    own_routes,
    tuned,
)
from tests.support.term_cases import (
    ADDITIVE_MASKS,
    ALIBI,
    FLOAT32,
    FOUR_WARPGROUPS,
    HUGE_LOGITS,
    RAGGED_ALIBI,
    SHARED,
    SMALL,
    WIDE,
)


@pytest.mark.parametrize("case", [*ALIBI, *RAGGED_ALIBI, *ADDITIVE_MASKS, *SHARED, *SMALL], ids=str)
@own_routes
def test_case(case, route):
    case.check(route)


@pytest.mark.parametrize("case", WIDE, ids=str)
@on(OWN)
def test_terms_at_every_head_size(case, route):
    case.check(route)


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("case", FOUR_WARPGROUPS, ids=str)
@on(HOPPER_STAND_IN, HOPPER)
def test_four_warpgroups(case, size, route):
    bias = jnp.dtype(case.bias_dtype or case.dtype).name
    tiling = next(tilings(Config("bfloat16", size, size, bias=bias, bias_has_lines=True)))
    assert tiling.warpgroups == 4
    with tuned(tiling, without=("jobs without a mask",)):  # Jobs have at most three.
        dataclasses.replace(case, sizes=(size, size)).check(route)


@pytest.mark.parametrize("case", [*ALIBI, *RAGGED_ALIBI], ids=str)
@on(PLAIN, BLOCKWISE)
def test_alibi_on_xla(case, route):
    case.check(route)


@pytest.mark.parametrize("case", ALIBI, ids=str)
@on(STAND_IN, CUDNN)
def test_alibi_on_cudnn(case, route):
    case.check(route)


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("case", FLOAT32, ids=str)
@own_routes
def test_float32(case, precision, route):
    with jax.default_matmul_precision(precision):
        case.check(route)
    is_decoded = case.lengths[0] == 1 and route.implementation == "hopper"
    assert route.own_calls("portable")["backward"] == route.own_calls()["backward"]
    assert route.own_calls("hopper" if is_decoded else "portable")["forward"]


@on(OWN)
def test_float32_with_huge_logits(route):
    HUGE_LOGITS.check(route)
