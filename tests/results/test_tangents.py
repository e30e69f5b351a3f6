"""Tangents and second derivatives meet the bound of gradients, on every engine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fattn._check.functions import Functions
from jax_fattn._problem.errors import FallbackWarning
from tests.support import hard_inputs
from tests.support.derivative_checks import VECTORS, check
from tests.support.mod_cases import MASKS, SCORES
from tests.support.problems import Case, drawn, packing
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, OWN, PORTABLE, on

kernels = on(BLOCKWISE, HOPPER_STAND_IN, OWN, PORTABLE)
BASE = Case("", lengths=(200, 200), heads=(4, 2), sizes=(32, 32))
WIDE = {"sizes": (128, 128), "heads": (2, 1)}
_RAGGED = {"batch": (), "ragged": ([71, 0, 7, 100], [30, 5, 90, 61]), "bottom_right": True}
OPTIONS = {
    "plain": {"sizes": (64, 64), "lengths": (256, 256)},
    "causal": WIDE | {"causal": True, "residual": True, "lengths": (333, 333)},
    "a window": {"window": (77, 9), "sizes": (192, 128), "heads": (1, 1)},
    "256": {"sizes": (256, 256), "heads": (2, 1), "batch": (1,), "causal": True},
    "odd sizes": {"sizes": (36, 72), "lengths": (130, 77), "traces_scale": True},
    "short": {"lengths": (49, 49), "batch": (2, 3), "sinks": True},
    "one query": {"lengths": (1, 300), "kv_lengths": [300, 0]},
    "float16 with sinks": {"dtype": jnp.float16, "sinks": True, "residual": True},
    "float32": {"dtype": jnp.float32, "causal": True, "sizes": (32, 48)},
    "lengths": {
        "q_lengths": [200, 61],
        "kv_lengths": [150, 97],
        "bottom_right": True,
        "causal": True,
    },
    "packed": WIDE | {"ids": packing([100, 3, 70], [200], tokens=200), "causal": True},
    "ragged": _RAGGED | {"causal": True},
    "a mask": {"mask": (2, 4, 200, 200), "max_logits": True},
    "blocks": {"blocks": (1, 1, 4, 4), "block_size": (64, 64), "sizes": (96, 96)},
    "ranges": {"key_ranges": [(np.arange(200) // 2, np.arange(200))]},
    "a mask_mod": {"functions": Functions(mask=MASKS["by head"])},
    "a cap": WIDE | {"cap": 2.0, "causal": True},
    "a bias": {"bias": (1, 4, 200, 200), "mask": (2, 1, 1, 200), "cap": 5.0},
    "a bias of keys": {"bias": (2, 1, 1, 200), "bias_dtype": jnp.float32},
    "a bias of queries": {"bias": (2, 1, 200, 1), "sinks": True, "residual": True},
    "alibi": {"alibi": (4,), "trains_alibi": True, "causal": True},
    "dropout": {"dropout": 0.25, "sizes": (64, 64), "sinks": True, "lengths": (150, 150)},
    "a table": {"functions": SCORES["relative"], "causal": True},
    "a forget gate": {"functions": SCORES["forgetting"], "cap": 4.0},
}


def case_of(name, **options):
    return dataclasses.replace(BASE, name=name, **options)


def assert_fused(route, *directions, case=BASE):
    route.assert_ran("forward", *directions)
    if route.is_own:
        engine = "portable" if case.dtype == jnp.float32 else route.implementation
        assert all(route.own_calls(engine)[x] for x in directions)


@kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(route, name):
    case = case_of(name, **OPTIONS[name])
    check(case, route)
    assert_fused(route, "tangent", "second", case=case)


@on(OWN, PORTABLE)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", ["causal", "a bias", "dropout"])
def test_long_rows_have_other_tilings(route, name, size):
    shapes = {"lengths": (600, 600), "sizes": (size, size), "heads": (2, 1), "batch": (1,)}
    shapes |= {"bias": (1, 2, 600, 600), "mask": (1, 1, 600, 600)} if name == "a bias" else {}
    check(case_of(name, **OPTIONS[name] | shapes), route)
    assert_fused(route, "tangent", "second")


@on(OWN)
@pytest.mark.parametrize("seed", range(24))
def test_random_mixes(route, seed):
    case = drawn(seed, longest=(700, 700), sizes=(16, 40, 64, 96, 128))
    check(case, route, trained=() if case.functions and case.functions.score else None)
    assert route.own_calls()["tangent"]


@kernels
@pytest.mark.parametrize(
    "moving", ["query", "key", "value", "sinks", "bias", "key value out", "value sinks"]
)
def test_the_other_tangents_may_be_zero(route, moving):
    bias = (1, 1, 200, 200) if moving == "bias" else None
    check(case_of(moving, sinks=True, causal=True, bias=bias), route, moving.split())
    assert_fused(route, "tangent", "second")


@kernels
@pytest.mark.parametrize(
    "name", ["temperature", "squashed", "three at once", "hiding", "rules", "grid"]
)
def test_tangents_through_any_score_mod(route, name):
    check(case_of(name, functions=SCORES[name]), route, trained=())
    assert_fused(route, "tangent")


HARD = {
    "offsets": hard_inputs.offsets(),
    "far keys": hard_inputs.offsets(30, 0),
    "a sink": hard_inputs.sink(),
    "a later sink": hard_inputs.sink(11, 70),
    "ties": hard_inputs.ties,
    "drift": hard_inputs.drift,
    "a rotated bias": hard_inputs.rotated_key_bias,
}


@on(BLOCKWISE, OWN, PORTABLE)
@pytest.mark.parametrize("tokens", [60, 400])
@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(route, name, tokens):
    sizes = {"lengths": (tokens, tokens), "sizes": (64, 64), "heads": (2, 1)}
    check(case_of(name, **sizes, causal=True, edit=HARD[name], has_wide_logits=True), route)
    assert_fused(route, "tangent", "second")


def _gate(tables, s, b, h, q, k):
    return s - jnp.exp(tables["w"][h] / 4 - 2) * (q - k)


FOLLOWING = {
    "alibi_slopes": {"alibi": (4,), "trains_alibi": True},
    "w": {"functions": Functions(_gate, shapes={"w": ("N",)})},
    "query": {"scale": 1.0, "sinks": True, "dropout": 0.1},
}


@on(BLOCKWISE, OWN, PORTABLE)
@pytest.mark.parametrize("moving", FOLLOWING)
def test_tangents_that_follow_the_logits(route, moving):
    """The keys that a query sees first then have no weight, and tangents far from its mean."""

    def edit(arrays):
        arrays["query"] = np.random.default_rng(0).normal(size=arrays["query"].shape)

    options = FOLLOWING[moving] | {"lengths": (600, 600), "batch": (1,), "sizes": (72, 72)}
    case = case_of(moving, **options, causal=True, edit=edit, has_wide_logits=True)
    check(case, route, [moving], trained=())
    assert_fused(route, "tangent")


@kernels
def test_nan_past_the_lengths_stays_out(route):
    lengths = np.array([130, 7])

    def spoil(arrays):
        is_past = (np.arange(200) >= lengths[:, None])[..., None, None]
        return {name: np.where(is_past, np.nan, x).astype(x.dtype) for name, x in arrays.items()}

    check(case_of("nan", q_lengths=lengths, kv_lengths=lengths), route, spoil=spoil)
    assert_fused(route, "tangent", "second")


@kernels
def test_garbage_in_hidden_keys_stays_out(route):
    case = case_of("garbage", mask=(2, 1, 1, 200), cap=30.0, has_wide_logits=True)
    check(dataclasses.replace(case, edit=hard_inputs.garbage_in_unseen_keys(case)), route)
    assert_fused(route, "tangent", "second")


@on(BLOCKWISE, PORTABLE)
def test_exact_float32(route):
    case = case_of("exact", dtype=jnp.float32, sinks=True, cap=3.0)
    with jax.default_matmul_precision("highest"):
        check(case, route)
    assert_fused(route, "tangent", "second", case=case)


RARE = {
    "bias": {"bias": (1, 4, 200, 200), "dropout": 0.25},
    "alibi_slopes": {"alibi": (4,), "trains_alibi": True, "sinks": True},
    "w": {"functions": SCORES["squashed"], "window": (50, 50)},
}


@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
@pytest.mark.parametrize("trained", RARE)
def test_xla_takes_the_rare_second_derivatives_and_draws_the_same_dropout(route, trained):
    case, default = (
        case_of(trained, **RARE[trained]),
        dataclasses.replace(route, implementation=None),
    )
    if not route.is_own:
        return check(case, route, trained=[*VECTORS, trained])
    with pytest.warns(FallbackWarning, match="no kernel differentiates"):
        check(case, default, trained=[*VECTORS, trained])
    assert_fused(route, "tangent")
