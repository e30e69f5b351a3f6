"""Calls whose queries cannot fill the GPU, so that some kernel splits their keys."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.helpers import abstract, normal
from tests.support.problems import Case
from tests.support.routes import (
    HOPPER,
    HOPPER_STAND_IN,
    PORTABLE,
    PORTABLE_STAND_IN,
    on,
    own_routes,
)

_BASE = Case("", (1,), (70, 4100), (2, 1), (32, 32))
_WIDE_KEY_BIAS = {"bias": (2, 1, 4100), "bias_dtype": jnp.float32, "residual": True}
PORTABLE_CHANGES = {
    "plain": {"sizes": (128, 136), "max_logits": True},
    "float32": {"dtype": jnp.float32, "sinks": True, "causal": True, "bottom_right": True},
    "lengths": {
        "batch": (3,),
        "kv_lengths": [0, 100, 4100],
        "q_lengths": [70, 3, 0],
        "dtype": jnp.float16,
    },
    "sums along the row": {**_WIDE_KEY_BIAS, "alibi": (2,), "trains_alibi": True},
    "a mask": {"key_ranges": [(np.arange(70) * 50, 3000)], "bias": (70, 4100), "max_logits": True},
    "many queries": {"lengths": (4100, 140), "cap": 3.0},
    "ragged": {"batch": (), "ragged": ([30, 40], [3000, 1100])},
}


def lowered(case, route):
    train = jax.jit(case.train, static_argnums=3)
    return train.lower(*case.inputs(), route.implementation).as_text()


@pytest.mark.parametrize("name", PORTABLE_CHANGES)
@on(PORTABLE_STAND_IN, PORTABLE)
def test_the_portable_kernels(name, route):
    case = dataclasses.replace(_BASE, name=name, **PORTABLE_CHANGES[name])
    case.check(route)
    assert "IS_SPLIT" in lowered(case, route)


_DROPOUT = {"dropout": 0.25, "sizes": (32, 256), "lengths": (70, 2100)}
HOPPER_CHANGES = {
    "many queries": ({"lengths": (700, 4100)}, "hopper_decode hopper_backward"),
    "in order": ({"reproducible": True}, "hopper_decode portable_dquery portable_dkeys"),
    "a bias": (
        {"bias": (2, 70, 4100), "sizes": (128, 128), "kv_lengths": [3333]},
        "hopper_forward hopper_backward",
    ),
    "ids": (
        {
            "lengths": (3700,) * 2,
            "heads": (1, 1),
            "sizes": (128, 128),
            "ids": [np.arange(3700) // 3500],
        },
        "hopper_forward hopper_backward",
    ),
    "dropout": (_DROPOUT, "hopper_forward hopper_backward"),
    "dropout in order": (_DROPOUT | {"reproducible": True}, "portable_forward portable_dquery"),
    "ragged": (PORTABLE_CHANGES["ragged"], "portable_forward hopper_backward"),
}


@pytest.mark.parametrize("name", HOPPER_CHANGES)
@on(HOPPER_STAND_IN, HOPPER)
def test_the_hopper_engine(name, route):
    changes, kernels = HOPPER_CHANGES[name]
    case = dataclasses.replace(_BASE, name=name, **changes)
    case.check(route)
    assert set(kernels.split()) <= set(route.kernels())
    sign = {"hopper_forward": "HAS_MASK", "portable_forward": "IS_SPLIT"}.get(kernels.split()[0])
    assert sign is None or sign in lowered(case, route)


@pytest.mark.parametrize(
    ("queries", "dtype", "bias_heads"),
    [(40, jnp.bfloat16, 0), (40, jnp.float32, 0), (16, jnp.bfloat16, 1), (260, jnp.bfloat16, 2)],
)
@own_routes
def test_a_reproducible_row_is_split_alike_in_any_batch(queries, dtype, bias_heads, route):
    arrays = normal((9, queries, 2, 128), *[(9, 4090, 2, 128)] * 2, dtype=dtype)
    bias = np.where(
        np.arange(4090) // 700 == 1, -1e9, np.ones((bias_heads, queries, 1), np.float32)
    )
    attend = jax.jit(
        functools.partial(route.attention, bias=bias if bias_heads else None, reproducible=True)
    )
    batches = arrays, [x[4:5] for x in arrays]
    configs = [
        re.findall(r"#define[^\"]*|splits = \d+", attend.lower(*x).as_text()) for x in batches
    ]
    assert configs[0] == configs[1] != []
    if route.needs_gpu:
        assert np.array_equal(attend(*batches[0])[4:5], attend(*batches[1]))
        route.assert_ran("forward")


@pytest.mark.parametrize(("queries", "keys", "heads"), [(256, 2048, 4), (32, 8192, 8)])
@on(PORTABLE_STAND_IN)
def test_the_splits_of_a_large_reproducible_batch_are_small_beside_it(queries, keys, heads, route):
    arrays = abstract(256, keys, 1, dtype=jnp.float32)
    arrays["query"] = abstract(256, queries, heads, dtype=jnp.float32)["query"]
    attend = jax.jit(functools.partial(route.attention, reproducible=True))
    memory = attend.lower(**arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4


@pytest.mark.parametrize(
    ("queries", "keys", "window", "options"),
    [
        (1, 64, 7, {}),
        (32, 8192, 5001, {"dropout_rate": 0.1, "dropout_rng": np.uint32([0, 1])}),
        (3, 3000, 1001, {"bias": np.ones((3, 3000), np.float32)}),
    ],
    ids=["short", "dropout", "bias"],
)
@own_routes
def test_the_keys_before_a_window_are_not_read(queries, keys, window, options, route):
    query, cache = normal((2, queries, 4, 64), (2, keys, 2, 64))
    band = {"local_window_size": (window, 0), "causal_alignment": "bottom_right"}
    attend = jax.jit(lambda x: route.attention(query, x, x, **band, **options))
    clean = np.asarray(attend(cache))
    cache[:, : keys - queries - window] = np.nan
    assert np.array_equal(attend(cache), clean)
    route.assert_ran("forward")
