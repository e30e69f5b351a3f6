"""Calls whose queries cannot fill the GPU, so that some kernel splits their keys."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.helpers import normal
from tests.support.problems import Case
from tests.support.routes import PORTABLE, PORTABLE_STAND_IN, on, own_routes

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
@own_routes
def test_the_hopper_engine(name, route):
    changes, kernels = HOPPER_CHANGES[name]
    case = dataclasses.replace(_BASE, name=name, **changes)
    case.check(route)
    assert set(kernels.split()) <= set(route.kernels())
    sign = {"hopper_forward": "HAS_MASK", "portable_forward": "IS_SPLIT"}.get(kernels.split()[0])
    assert sign is None or sign in lowered(case, route)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@own_routes
def test_a_reproducible_row_is_split_alike_in_any_batch(dtype, route):
    arrays = normal((9, 40, 2, 32), *[(9, 5000, 2, 32)] * 2, dtype=dtype)
    attend = jax.jit(functools.partial(route.attention, reproducible=True))
    assert np.array_equal(attend(*arrays)[4:5], attend(*(x[4:5] for x in arrays)))
    route.assert_ran("forward")
