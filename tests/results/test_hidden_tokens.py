"""What a query does not see leaves no trace, and only a bias can count as a mask."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.hard_inputs import offsets
from tests.support.helpers import assert_close, normal
from tests.support.problems import Case
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER,
    OWN,
    PLAIN,
    PORTABLE,
    STAND_IN,
    every_route,
    on,
    tuned,
)

LIVE = 300
CAUSAL = Case("causal", (1,), (512, 512), (4, 2), (128, 128), causal=True, edit=offsets())
HIDING = [
    CAUSAL,
    *(
        dataclasses.replace(CAUSAL, name=name, **changes)
        for name, changes in {
            "masked": {"causal": False, "mask": np.arange(512) < LIVE, "sizes": (64, 64)},
            "packed": {"causal": False, "ids": [np.arange(512) // LIVE], "cap": 30.0},
            "biased": {"bias": (512, 512), "alibi": (4,), "sizes": (64, 64)},
            "float16": {"dtype": jnp.float16, "sizes": (96, 96)},
            "float32": {"dtype": jnp.float32, "sizes": (64, 64)},
        }.items()
    ),
]


@pytest.mark.parametrize("case", HIDING, ids=str)
@on(PLAIN, BLOCKWISE, OWN)
def test_garbage_in_later_tokens_changes_no_bit(case, route):
    case = dataclasses.replace(case, reproducible=True)
    arrays, data, (dout, _) = case.inputs()
    dout[:, LIVE:] = 0
    train = jax.jit(functools.partial(case.train, implementation=route.implementation))
    clean = train(arrays, data, (dout, None))
    for factor in (6, 100, *[1e12] * (case.dtype != jnp.float16)):
        dirty = {name: x.copy() for name, x in arrays.items()}
        for name in ("query", "key", "value"):
            dirty[name][:, LIVE:] *= case.dtype(factor)
        found = train(dirty, data, (dout, None))
        for name in ("out", "residual"):
            assert np.array_equal(found[name][:, :LIVE], clean[name][:, :LIVE]), (name, factor)
        # A huge residual anywhere makes the backward round every logit in another way.
        for name in ("dquery", "dkey", "dvalue"):
            assert_close(found[name][:, :LIVE], clean[name][:, :LIVE])
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    ("queries", "keys", "cache", "options"),
    [
        (256, 1024, jnp.bfloat16, {}),
        (128, 4096, jnp.bfloat16, {"mask": np.eye(128, 4096) == 0}),
        (8, 4096, jnp.bfloat16, {}),
        (8, 4096, jnp.float8_e4m3fn, {}),
    ],
    ids=["forward", "split", "serving", "FP8 cache"],
)
@on(BLOCKWISE, OWN)
def test_no_query_changes_the_bits_of_its_neighbours(queries, keys, cache, options, route):
    query, key, value = normal((2, queries, 4, 64), *[(2, keys, 1, 64)] * 2)
    key, value = key.astype(cache), value.astype(cache)
    attend = jax.jit(functools.partial(route.attention, return_residual=True, **options))
    changed = query.copy()
    changed[:, 1::2] *= query.dtype.type(50)
    for x, y in zip(attend(query, key, value), attend(changed, key, value), strict=True):
        assert np.array_equal(x[:, ::2], y[:, ::2])
    route.assert_ran("forward")


def assert_nan_past_the_lengths_is_harmless(case, implementation):
    arrays, data, (dout, _) = case.inputs()
    train = jax.jit(functools.partial(case.train, implementation=implementation))
    clean, is_seen = train(arrays, data, (dout, None)), case.visible(data)[..., 0, :, :]
    for x, axis in zip((*arrays.values(), dout), (-1, -2, -2, -1), strict=True):
        x[~is_seen.any(axis)] = np.nan
    found = train(arrays, data, (dout, None))
    for name in ("out", "dquery", "dkey", "dvalue"):
        assert_close(found[name], clean[name])


PADDED = [
    Case("padded", lengths=(200, 300), q_lengths=[200, 77], kv_lengths=[131, 300]),
    Case("few", lengths=(16, 1024), heads=(8, 2), q_lengths=[16, 5], kv_lengths=[700, 33]),
    Case("one", lengths=(1, 2048), kv_lengths=[700, 33], mask=np.ones((2, 1, 1, 2048), bool)),
    Case("ragged", (), (200, 200), ragged=([70, 50], [90, 41])),
]


@pytest.mark.parametrize("case", PADDED, ids=str)
@on(BLOCKWISE, STAND_IN, CUDNN, OWN)
def test_nan_past_the_lengths_in_training(case, route):
    assert_nan_past_the_lengths_is_harmless(case, route.implementation)
    route.assert_ran("forward", "backward")


@on(HOPPER, PORTABLE)
def test_nan_past_the_lengths_beside_large_heads(route):
    case = dataclasses.replace(PADDED[0], sizes=(328, 264))
    assert_nan_past_the_lengths_is_harmless(case, route.implementation)
    route.assert_ran("forward", "backward")


@pytest.mark.filterwarnings("ignore:jax_fattn is using its slower")
@on(OWN)
def test_nan_past_the_lengths_where_a_call_leaves_our_kernels(route):
    case = dataclasses.replace(PADDED[0], sizes=(320, 320), mask=np.eye(200, 300) == 0)
    with tuned(without=("hopper", "portable", "decode", "portable decode")):
        assert_nan_past_the_lengths_is_harmless(case, None)
        route.assert_ran()
        arrays, data, _ = case.inputs()
        attend = jax.jit(functools.partial(case.attend, implementation=None))
        clean = attend(arrays, data)[0]
        arrays["key"][0, 131:] = arrays["value"][0, 131:] = np.nan
        assert_close(attend(arrays, data)[0], clean)
    assert route.ran() == {("forward", "cudnn")}


@pytest.mark.parametrize(
    ("tokens", "dtype", "lines"),
    [(48, jnp.bfloat16, 48), (300, jnp.bfloat16, 1), (300, jnp.float32, 300)],
)
@pytest.mark.parametrize("hiding", ["is_causal", "mask"])
@every_route
def test_only_a_bias_counts_as_a_mask(tokens, dtype, lines, hiding, route):
    """Every logit is far below -1e6. The bias masks the first keys, and so the first queries."""
    query, key, value = normal(*[(2, tokens, 2, 32)] * 3)
    query, key = np.full_like(query, 1024), np.full_like(key, -1024)
    key[:, :20] = 0
    bias = np.zeros((lines, tokens), dtype)
    bias[:, :20] = -1e9
    options = {"is_causal": True} if hiding == "is_causal" else {"mask": np.tri(tokens) > 0}
    out, residual = route.attention(query, key, value, bias, return_residual=True, **options)
    means = np.float32(value[:, 20:]).cumsum(1) / np.arange(1, tokens - 19)[:, None, None]
    assert_close(out[:, 20:], means)
    assert not np.any(out[:, :20]) and np.all(residual[:, :20] == -np.inf)
    route.assert_ran("forward")


@on(PLAIN, BLOCKWISE, OWN)
def test_a_masked_query_stays_masked_whatever_its_dot_products(route):
    query = key = value = np.full((1, 200, 2, 64), 1e6, jnp.bfloat16)
    assert not np.any(route.attention(query, key, value, np.full((200, 200), -1e9, np.float32)))
    route.assert_ran("forward")
