"""The decoding kernel with masks, biases, the greatest logit, float32 and odd head sizes."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.helpers import abstract, assert_close, normal
from tests.support.problems import Case, drawn
from tests.support.routes import HOPPER_STAND_IN, on, own_routes, tuned
from tests.support.server_steps import ServerStep

_BASE = Case("", (3,), (1, 3001), (8, 2), (128, 128))
_DRAW, _KEY = np.random.default_rng(0), np.arange(3001)
_DRAFTS = {"lengths": (4, 3001), "causal": True, "bottom_right": True}
_LIVE = np.array([300, 0, 3001]).reshape(3, 1, 1, 1) > _KEY


def masking_bias(arrays):
    arrays["bias"][0], arrays["bias"][1, ..., 700:] = -np.inf, -np.inf


CHANGES = {
    "a key mask": {"mask": _LIVE, "max_logits": True},
    "a sparse key mask": {
        "mask": _DRAW.random((3, 1, 1, 3001)) < 0.03,
        "alibi": (8,),
        "bottom_right": True,
        "kv_lengths": [9, 2000, 3001],
    },
    "a mask for each key head": {
        "heads": (3, 3),
        "mask": _DRAW.random((1, 3, 1, 3001)) < [[[0]], [[0.01]], [[0.9]]],
    },
    "a mask for each head": {"mask": (3, 8, 1, 3001), "sinks": True, "sizes": (64, 64)},
    "a key mask for drafts": {"mask": _LIVE, "lengths": (5, 3001), "q_lengths": [5, 5, 2]},
    "a mask for drafts": {
        **_DRAFTS,
        "mask": (3, 1, 4, 3001),
        "kv_lengths": [2, 2000, 3001],
        "cap": 3.0,
    },
    "two units": {
        "lengths": (16, 3001),
        "heads": (7, 1),
        "mask": (1, 7, 16, 3001),
        "bias": (16, 3001),
    },
    "ranges": {
        **_DRAFTS,
        "key_ranges": [(0, 4), (np.arange(4) + 2500, 9999)],
        "reproducible": True,
    },
    "a bias": {"bias": (3, 8, 1, 3001), "max_logits": True},
    "a bias for drafts": {
        **_DRAFTS,
        "bias": (8, 4, 3001),
        "bias_dtype": jnp.float32,
        "kv_lengths": [3, 1999, 3001],
    },
    "a bias in a window": {
        **_DRAFTS,
        "bias": (8, 1, 3001),
        "window": (1001, 0),
        "dtype": jnp.float16,
    },
    "a bias that masks": {"bias": (3, 1, 1, 3001), "edit": masking_bias},
    "a bias and a key mask": {"bias": (8, 1, 3001), "mask": _LIVE, "sizes": (256, 256)},
    "wide heads": {"bias": (8, 1, 3001), "mask": _LIVE, "sizes": (576, 512), "max_logits": True},
    "the greatest logit of a short cache": {**_DRAFTS, "lengths": (4, 400), "max_logits": True},
    "head size 100": {"sizes": (100, 100), "max_logits": True},
    "head sizes 18 and 34": {"sizes": (18, 34), "mask": _LIVE},
    "head size 21": {"sizes": (21, 21)},
    "float32": {"dtype": jnp.float32, "kv_lengths": [0, 77, 3001], "sinks": True},
    "float32 over a short cache": {"dtype": jnp.float32, "lengths": (16, 200), "sizes": (256, 256)},
    "float32 in two units": {
        "dtype": jnp.float32,
        "lengths": (16, 700),
        "heads": (7, 1),
        "sizes": (72, 40),
    },
    "float32 with options": {
        **_DRAFTS,
        "dtype": jnp.float32,
        "bias": (8, 4, 3001),
        "mask": _LIVE,
        "sizes": (256, 256),
    },
}


def check_forward(case, route):
    dataclasses.replace(case, has_tf32=route.has_tf32).check_forward(route)
    assert set(route.kernels()) == {route.decoding_kernel}


@pytest.mark.parametrize("name", CHANGES)
@own_routes
def test_case(name, route):
    check_forward(dataclasses.replace(_BASE, name=name, **CHANGES[name]), route)


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float32, 96), (jnp.bfloat16, 256)])
@on(HOPPER_STAND_IN)
def test_every_sequence_has_room_for_its_splits(dtype, size, route):
    """Narrow tiles make more splits, of which each writes float32 vectors."""
    arrays = abstract(2, 1946, 1, size, dtype) | {"query": abstract(2, 1, 2, size, dtype)["query"]}
    lowered = jax.jit(route.attention).lower(**arrays)
    tile = int(re.search(r"KEY_TILE (\d+)", lowered.as_text())[1])
    vectors = 2 * math.ceil(1946 / tile) * math.prod(arrays["query"].shape[:-1])
    assert lowered.compile().memory_analysis().temp_size_in_bytes >= 4 * size * vectors


@own_routes
def test_nearly_full_waves(route):
    # So many small caches would go to the portable forward.
    with tuned(first="decode" if route.is_hopper else "portable decode"):
        check_forward(Case("nearly full waves", (65,), (1, 600), (8, 4)), route)


@own_routes
def test_exact_float32(route):
    with jax.default_matmul_precision("highest"):
        dataclasses.replace(_BASE, dtype=jnp.float32).check_forward(route)
    assert set(route.kernels()) == {route.decoding_kernel}


@pytest.mark.parametrize(
    "name", ["a mask for drafts", "a bias for drafts", "float32", "head size 100"]
)
@own_routes
def test_its_remainders_serve_a_backward(name, route):
    dataclasses.replace(_BASE, name=name, **CHANGES[name]).check(route)
    assert route.kernels()[route.decoding_kernel]


@pytest.mark.parametrize("seed", range(20))
@own_routes
def test_random_problems(seed, route):
    scope = {"longest": (16, 4000), "groups": (2, 4, 7), "option_share": 2, "is_masked": seed % 2}
    scope |= {"dtypes": (jnp.bfloat16, jnp.float16, jnp.float32), "most_dropout_calls": 0}
    cases = (drawn(20 * i + seed, **scope) for i in range(999))
    check_forward(next(x for x in cases if x.lengths[1] >= 256 and not x.ragged), route)


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("queries", [1, 3])
@own_routes
def test_a_key_that_no_query_sees_is_not_read(queries, stored, route):
    query, *cache = normal((2, queries, 4, 64), *[(2, 2000, 2, 64)] * 2)
    cache, mask = [x.astype(stored) for x in cache], _DRAW.random((2, 1, queries, 2000)) < 0.1
    is_seen = mask.any((1, 2))[..., None, None]
    attend = jax.jit(functools.partial(route.attention, mask=mask))
    out = attend(query, *(np.where(is_seen, x, x.dtype.type("nan")) for x in cache))
    assert_close(out, route.attention(query, *cache, mask=mask, implementation="xla"))
    assert set(route.kernels()) == {route.decoding_kernel}


@pytest.mark.parametrize(
    "changes",
    [
        {"sizes": (100, 36)},
        {"sizes": (72, 20), "stored": jnp.float8_e4m3fn},
        {"sizes": (42, 10), "shares_pool": True},
        {"dtype": jnp.float32, "window": (200, 0), "alibi": True},
    ],
    ids=str,
)
@own_routes
def test_pages(changes, route):
    step = ServerStep("pages", ((1, 900), (40, 300), (0, 5), (3, 2000)), **changes)
    with jax.default_matmul_precision("highest"):
        assert step.mismatches(route.implementation, np.nan) == []
    assert set(route.kernels()) == {route.decoding_kernel}
