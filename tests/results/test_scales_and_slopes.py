"""A traced scale and learned ALiBi slopes: their results and their own gradients."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.support.gradient_errors import SMALL, errors_in_norm, training, varied
from tests.support.helpers import assert_close, normal
from tests.support.problems import Case
from tests.support.routes import (
    BLOCKWISE,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    every_route,
    on,
)


def with_large_logits(arrays):
    arrays["query"] *= 8


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, edit=with_large_logits, scale=0.1),
        plain={},
        negative_and_capped={"scale": -0.1, "cap": 50.0},
        biased={"bias": (256, 256), "mask": (256, 256)},
        short_and_biased={"lengths": (64, 64), "bias": (64, 64)},
        few_queries={"lengths": (4, 1024), "causal": False},
    ),
    ids=str,
)
@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_a_traced_scale_is_as_true_as_a_static_one(case, route):
    static, traced = (
        errors_in_norm(x, training(x, route.implementation))
        for x in (case, dataclasses.replace(case, traces_scale=True))
    )
    assert all(ours <= 2 * theirs for ours, theirs in traced.values())
    assert all(traced[name][0] <= 1.15 * error for name, (error, _) in static.items())
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, dtype=np.float32, residual=True, scale=0.1),
        plain={},
        negative_and_biased={"scale": -0.1, "bias": (256, 256)},
        short={"lengths": (64, 64)},
        few_queries={"lengths": (4, 1024), "causal": False},
    ),
    ids=str,
)
@on(OWN)
def test_a_traced_scale_leaves_the_rounding_to_tf32_as_it_is(case, route):
    traced = dataclasses.replace(case, traces_scale=True)
    traced.check(route)
    found, wanted = (x.results(*x.inputs()[:2], route.implementation) for x in (traced, case))
    assert abs(found["residual"] - wanted["residual"]).max() < 1e-5


@on(HOPPER_STAND_IN, OWN)
def test_one_masked_query_keeps_its_traced_scale_by_default(route):
    case = Case("decoding", (16,), (1, 2048), mask=(2048,), edit=with_large_logits, scale=0.31)
    arrays, data, _ = case.inputs()
    attend = jax.jit(dataclasses.replace(case, traces_scale=True).results, static_argnums=2)
    found = attend(arrays, data | {"scale": np.float32(case.scale)}, None)
    assert_close(found["out"], case.results(arrays, data, "xla")["out"])
    route.assert_ran("forward")


@pytest.mark.parametrize("scale", [1e-4, -1e-7])
@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_the_gradient_of_a_tiny_scale_in_float16(scale, route):
    *arrays, dout = normal(*[(1, 128, 2, 64)] * 4, dtype=np.float16)

    def gradient(attend, dtype):
        inputs = [x.astype(dtype) for x in arrays]
        _, pullback = jax.vjp(lambda s: attend(*inputs, scale=s), np.float32(scale))
        return float(pullback((dout / 1024).astype(dtype))[0])

    with jax.default_matmul_precision("highest"):
        wanted = gradient(jax.nn.dot_product_attention, np.float32)
    assert gradient(route.attention, np.float16) == pytest.approx(wanted, rel=0.02)
    route.assert_ran("forward", "backward")


@every_route
def test_each_mapped_scale_has_its_own_result_and_gradient(route):
    *arrays, dout = normal(*[(2, 96, 2, 32)] * 4)

    def step(attend, dtype, scale):
        inputs = [x.astype(dtype) for x in arrays]
        out, pullback = jax.vjp(lambda s: attend(*inputs, scale=s, is_causal=True), scale)
        return out, pullback(dout.astype(dtype))[0]

    scales = np.float32([0.3, -0.11, 0])
    found = jax.jit(jax.vmap(functools.partial(step, route.attention, dout.dtype)))(scales)
    with jax.default_matmul_precision("highest"):
        wanted = jax.vmap(functools.partial(step, jax.nn.dot_product_attention, np.float32))(scales)
    assert_close(found, wanted)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "case",
    varied(
        dataclasses.replace(SMALL, batch=(2,), alibi=(2,), trains_alibi=True),
        causal={},
        by_row_and_capped={"alibi": (2, 2), "causal": False, "cap": 5.0, "sinks": True},
        beside_a_bias={"bias": (256, 256), "kv_lengths": [200, 31], "bottom_right": True},
        in_a_window={"lengths": (1024, 1024), "window": (20, 0), "sizes": (16, 16)},
    ),
    ids=str,
)
@every_route
def test_learned_alibi_slopes(case, route):
    case.check(route)


@every_route
def test_learned_alibi_slopes_under_vmap(route):
    *arrays, dout, bias = normal(*[(3, 1, 64, 2, 32)] * 4, (64, 64))
    distance = abs(np.arange(64)[:, None] - np.arange(64))

    def gradient(attend):
        def loss(slopes):
            out = jax.vmap(lambda *x: attend(slopes, *x))(*arrays)
            return (out.astype(np.float32) * dout).sum()

        return jax.jit(jax.grad(loss))(np.float32([0.05, 0.2])).astype(bias.dtype)

    found = gradient(lambda s, *x: route.attention(*x, bias, alibi_slopes=s))
    as_bias = gradient(
        lambda s, *x: jax.nn.dot_product_attention(
            *x, bias[None] - s[:, None, None] * distance[None]
        )
    )
    assert_close(found, as_bias)
    route.assert_ran("forward", "backward")
