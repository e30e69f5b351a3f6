"""Gradients under huge logits, and in float16 under a loss scale."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.gradient_errors import SMALL, on_a_ring, training, varied
from tests.support.helpers import assert_close, normal
from tests.support.routes import (
    BLOCKWISE,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    on,
)

HUGE = [
    (777, 128, {"is_causal": True}),
    (777, 128, {}),
    (777, 64, {"sinks": np.ones(2, np.float32)}),
    (777, 192, {"key_ranges": [(3, 700)], "reproducible": True}),
    (777, 256, {"logits_soft_cap": 1e7}),
    (777, 64, {"bias": np.zeros((777, 777), np.float32)}),
    (64, 32, {"bias": np.zeros((64, 64), np.float32)}),
]


def assert_weights_sum_to_one(attend, query, key, value, dout):
    """Then dvalue and the cotangent have the same sum."""
    pull_back = jax.jit(lambda *x: jax.vjp(attend, *x)[1](dout))
    gradients = [np.float64(x) for x in pull_back(query, key, value)]
    assert all(np.isfinite(x).all() for x in gradients)
    wanted = np.float64(dout).sum(1)
    assert np.linalg.norm(gradients[2].sum(1) - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("deviation", [30, 1000, 30000, 1e15])
@pytest.mark.parametrize(("tokens", "size", "options"), HUGE)
@on(PLAIN, BLOCKWISE, OWN)
def test_huge_logits(deviation, tokens, size, options, route):
    """Each key comes 16 times, so that the greatest logits tie."""
    query, key, value, dout = normal(*[(1, tokens, 2, size)] * 4)
    key = key[:, np.arange(tokens) % (tokens // 16)]
    query, key = (x * x.dtype.type(deviation) for x in (query, key))
    if "sinks" in options:
        query, key = abs(query), abs(key)  # Or a sink would take some rows.
    assert_weights_sum_to_one(
        functools.partial(route.attention, **options), query, key, value, dout
    )
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    ("queries", "mask"), [(4, None), (128, np.eye(128, 8192) == 0)], ids=["serving", "masked"]
)
@on(BLOCKWISE, OWN)
def test_huge_logits_that_tie_across_the_parts_of_a_row(queries, mask, route):
    query, dout, key, value = normal(*[(1, queries, 2, 64)] * 2, *[(1, 8192, 2, 64)] * 2)
    tied = np.r_[200:215, 8000]
    query, key[:, tied] = abs(query) * query.dtype.type(3e4), 3e4
    attend = functools.partial(jax_fattn.attention, mask=mask, implementation=route.implementation)
    wanted = np.broadcast_to(np.float32(value[:, tied]).mean(1, keepdims=True), query.shape)
    assert_close(attend(query, key, value), wanted)
    assert_weights_sum_to_one(attend, query, key, value, dout)
    route.assert_ran("forward", "backward")


@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_huge_logits_that_tie_across_a_ring(route):
    query, key, value, dout = normal(*[(1, 64, 2, 32)] * 4)
    query, key = (x * x.dtype.type(3e4) for x in (query, key[:, np.arange(64) % 3]))
    attend = functools.partial(jax_fattn.attention, implementation=route.implementation)
    assert_weights_sum_to_one(functools.partial(on_a_ring, attend), query, key, value, dout)
    route.assert_ran("forward", "backward")


def with_a_loss_scale(arrays):
    """The logits' gradient is far past float16's range before it is scaled."""
    arrays["dout"] *= 2048
    arrays["value"] *= 16
    arrays["query"] /= 4
    arrays["key"] /= 4


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, dtype=jnp.float16, edit=with_a_loss_scale),
        narrow={},
        usual={"sizes": (128, 128)},
        wide={"sizes": (256, 256), "cap": 30.0},
        short_and_biased={"lengths": (64, 64), "bias": (64, 64), "bias_dtype": jnp.float32},
        biased={"bias": (1, 2, 256, 256), "bias_dtype": jnp.float32},
    ),
    ids=str,
)
@on(PLAIN, BLOCKWISE, OWN)
def test_float16_under_a_loss_scale(case, route):
    arrays, data, cotangents = case.inputs()
    found = jax.jit(training(case, route.implementation))(arrays, data, cotangents)
    exact = case.reference(None, arrays, data, cotangents).compute()
    assert max(abs(exact[name]).max() for name in ("dquery", "dkey", "dvalue")) < 60000
    assert_close(found, {name: exact[name] for name in found})
    route.assert_ran("forward", "backward")
