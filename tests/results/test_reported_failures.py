"""Calls that fail, hang or give NaN in other libraries, and sizes past cuDNN's limits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._check.reference import Reference
from tests.support.cases import SEQUENCES
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.problems import Case
from tests.support.routes import (
    CUDNN,
    HOPPER_STAND_IN,
    OWN,
    STAND_IN,
    cudnn_routes,
    fused_routes,
    gpu_routes,
    on,
    tuned,
)

fused = functools.partial(jax_fattn.attention, implementation="cudnn")


def device_normal(*shapes):
    return [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]


@on(CUDNN)
@pytest.mark.slow
def test_narrow_value_is_not_padded(route):
    sizes = {"lengths": (1024, 1024), "heads": (16, 16), "sizes": (192, 128)}
    Case("mla", **sizes, dtype=jnp.float16, causal=True, kernel="head_size=192/128").check(route)


@fused_routes
def test_large_values_on_four_tokens_give_finite_gradients(route):
    @jax.jit
    def gradients(query, key, value, dout):
        return jax.vjp(route.attention, query, key, value)[1](dout)

    for seed in range(100):
        arrays = [10 * x for x in normal(*[(20, 4, 4, 32)] * 4, seed=seed)]
        assert np.isfinite(np.asarray(gradients(*arrays), np.float32)).all()
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("is_causal", [False, True])
@gpu_routes
@pytest.mark.slow
def test_quarter_of_a_million_tokens(route, is_causal):
    tokens = 262144
    query, key, value, dout = normal(*[(tokens, 1, 64)] * 4, dtype=jnp.float16)
    rows = np.array([0, 1, 127, 65535, 65536, 200001, tokens - 1])
    # With a cotangent for these rows alone, they determine dkey and dvalue too.
    dout[np.setdiff1d(np.arange(tokens), rows)] = 0
    out, pullback = jax.vjp(
        functools.partial(route.attention, is_causal=is_causal), query, key, value
    )
    dquery, dkey, dvalue = pullback(dout)
    visible = np.arange(tokens) <= rows[:, None] if is_causal else True
    reference = Reference(query[rows], key, value, dout[rows], visible)
    results = {"out": out[rows], "dquery": dquery[rows], "dkey": dkey, "dvalue": dvalue}
    assert reference.mismatches(results, jnp.float16) == []
    route.assert_ran("forward", "backward")


@on(OWN)
def test_float32_cross_attention_is_fused(route):
    case = Case("f32", (64,), (256, 32), (8, 8), (32, 32), jnp.float32)
    arrays, data, cotangents = case.inputs()
    step = jax.jit(lambda arrays: case.train(arrays, data, cotangents, None))
    with jax.default_matmul_precision("highest"):
        case.compare(step, arrays, data, cotangents)
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN, OWN)
def test_head_size_512_trains_fused(route):
    case = Case("512", sizes=(512, 512), causal=True)
    arrays, data, cotangents = case.inputs()
    step = jax.jit(lambda arrays: case.train(arrays, data, cotangents, None))
    case.compare(step, arrays, data, cotangents)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("source", ["batch", "vmap", "segments"])
@on(STAND_IN, HOPPER_STAND_IN, CUDNN, OWN)
@pytest.mark.slow
def test_65536_sequences(route, source):
    arrays = normal(*[(65536, 2, 1, 16)] * 3)

    def attend(*arrays):
        if source == "vmap":
            return jax.vmap(route.attention)(*(x.reshape(256, 256, 2, 1, 16) for x in arrays))
        if source == "segments":
            flat = (x.reshape(-1, 1, 16) for x in arrays)
            return jax_fattn.ragged_attention(
                *flat, 2 * np.arange(65537), implementation=route.implementation
            )
        return route.attention(*arrays)

    train = with_gradients(lambda *x: attend(*x).reshape(x[0].shape))
    results = dict(zip(("out", "dquery", "dkey", "dvalue"), jax.jit(train)(*arrays), strict=True))
    reference = Reference(*arrays, *normal(arrays[0].shape, seed=99))
    assert reference.mismatches(results, jnp.bfloat16) == []
    route.assert_ran("forward", "backward")


@pytest.mark.large
@pytest.mark.parametrize(("rows", "is_ragged"), [(1040, False), (1040, True), (1023, True)])
@gpu_routes
def test_two_billion_elements(route, rows, is_ragged):
    tokens, options = 128, {"implementation": route.implementation}  # Row 1,024 starts at 2**31.
    query, dout = device_normal(*[(rows, tokens, 128, 128)] * 2)
    key, value = device_normal(*[(rows, tokens, 8, 128)] * 2)

    def attend(*arrays):
        if not is_ragged:
            return jax_fattn.attention(*arrays, **options)
        flat = (x.reshape(-1, *x.shape[2:]) for x in arrays)
        bounds = tokens * np.arange(rows + 1)
        return jax_fattn.ragged_attention(*flat, bounds, **options).reshape(dout.shape)

    @jax.jit
    def last_rows(query, key, value, dout):
        out, pullback = jax.vjp(attend, query, key, value)
        return [x[-1] for x in (out, *pullback(dout))]

    names = ("out", "dquery", "dkey", "dvalue")
    results = dict(zip(names, last_rows(query, key, value, dout), strict=True))
    reference = Reference(*(np.asarray(x[-1]) for x in (query, key, value, dout)))
    assert reference.mismatches(results, jnp.bfloat16) == []
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("heads", [(4, 2), (6, 1)])
@cudnn_routes
def test_heads_dealt_into_rows(route, heads):
    case = Case("dealt", **SEQUENCES, heads=heads, dropout=0.2, residual=True, kernel="heads=2/")
    with tuned(most_ragged_elements=400 * 3 * 64):
        case.check(route)


@pytest.mark.large
@pytest.mark.parametrize("option", ["reproducible", "dbias", "key dbias"])
@on(CUDNN)
def test_workspace_stays_under_two_gib(route, option):
    arrays = device_normal((2, 8192, 32, 128), *[(2, 8192, 8, 128)] * 2)
    if option != "reproducible":
        arrays += device_normal((1, 1, 8192, 8192) if option == "dbias" else (2, 1, 1, 8192))

    def gradients(implementation):
        options = {"reproducible": option == "reproducible", "implementation": implementation}
        return jax.jit(with_gradients(functools.partial(fused, is_causal=True, **options)))

    step = gradients("cudnn")
    results = jax.block_until_ready(step(*arrays))
    assert max(workspace for _, _, workspace in jax_fattn._native.launched_plans()) < 2 << 30
    with tuned(engine="xla"):  # JAX's own derivative of so long a call takes minutes to compile.
        assert_close(results, gradients(None)(*arrays))
    if option == "reproducible":
        for _ in range(3):
            assert all(jnp.array_equal(x, y) for x, y in zip(results, step(*arrays), strict=True))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 8, 2, 16), (0, 8, 2, 16)),
        ((2, 0, 2, 16), (2, 8, 2, 16)),
        ((2, 8, 2, 16), (2, 0, 2, 16)),
        ((2, 8, 0, 16), (2, 8, 0, 16)),
    ],
)
@fused_routes
def test_empty_arrays(route, shapes):
    query, key = normal(*shapes)
    out, *grads = with_gradients(route.attention)(query, key, key)
    assert out.shape == query.shape
    assert not any(np.any(x) for x in (out, *grads))
    assert np.all(route.attention(query, key, key, return_residual=True)[1] == -np.inf)


@pytest.mark.parametrize("bounds", [[0, 50, 20, 90], [-9, 30, 60, 2**31 - 1], [500, 400, 3, 0]])
@fused_routes
def test_traced_boundaries_are_clamped_and_raised(route, bounds):
    arrays = normal(*[(100, 2, 32)] * 3)

    @functools.partial(jax.jit, static_argnums=1)
    def train(bounds, implementation):
        options = {"cu_seqlens_q": bounds, "implementation": implementation}
        return with_gradients(functools.partial(jax_fattn.ragged_attention, **options))(*arrays)

    mended = np.maximum.accumulate(np.clip(bounds, 0, 100))
    assert_close(train(np.array(bounds), route.implementation), train(mended, "xla"))
    route.assert_ran("forward", "backward")
