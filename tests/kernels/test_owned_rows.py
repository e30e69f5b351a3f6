"""The Hopper backward where a block takes all the keys of a head, and finishes its dquery."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.helpers import normal, with_gradients
from tests.support.problems import Case
from tests.support.routes import HOPPER, HOPPER_STAND_IN, on

_DRAW = np.random.default_rng(0)
_BASE = Case("", (30,), (200, 300), (4, 4))  # It nearly fills an H100.
_TOKEN = np.arange(200)
CHANGES = {
    "several heads for each block": {"batch": (63,), "lengths": (130, 130), "causal": True},
    "eight tiles of keys": {"lengths": (66, 1000), "sizes": (128, 128), "residual": True},
    "one tile of keys": {"lengths": (300, 100), "heads": (12, 4), "sizes": (128, 128)},
    "one step": {"lengths": (3, 700), "sizes": (72, 72), "mask": (30, 1, 1, 700)},
    "a group": {"lengths": (70, 300), "heads": (12, 4), "sizes": (72, 40), "dtype": jnp.float16},
    "lengths": {
        "q_lengths": _DRAW.integers(-30, 230, 30),
        "kv_lengths": _DRAW.integers(-50, 330, 30),
        "causal": True,
        "bottom_right": True,
        "sinks": True,
        "sizes": (96, 96),
    },
    "a window": {"window": (40, 90), "cap": 3.0, "traces_scale": True, "sizes": (104, 128)},
    "ranges": {"key_ranges": [(_TOKEN * 2 - 128, _TOKEN * 3 - 200)], "sinks": True},
    "blocks": {"blocks": (30, 1, 4, 5), "block_size": (64, 64), "sizes": (192, 64)},
    "a mask and a bias": {"mask": (30, 1, 200, 300), "bias": (4, 200, 300), "sizes": (128, 128)},
    "a key mask and a bias": {
        "mask": (30, 1, 1, 300),
        "bias": (30, 4, 200, 300),
        "kv_lengths": _DRAW.integers(-50, 330, 30),
    },
    "dropout": {"dropout": 0.25, "alibi": (4,), "reproducible": True, "sizes": (128, 128)},
    "two kinds of ids": {
        "ids": np.tile(_TOKEN // 70, (30, 1)),
        "kv_ids": _DRAW.integers(0, 3, (30, 300)),
    },
}


def owns_rows(case, route):
    train = jax.jit(case.train, static_argnums=3)
    return "OWNS_ROWS" in train.lower(*case.inputs(), route.implementation).as_text()


@pytest.mark.parametrize("name", CHANGES)
@on(HOPPER)
def test_case(name, route):
    case = dataclasses.replace(_BASE, name=name, **CHANGES[name])
    case.check(route)
    assert owns_rows(case, route)


@pytest.mark.parametrize(
    ("changes", "is_owned"),
    [
        ({}, True),
        ({"batch": (4,)}, False),  # Most multiprocessors would have no head.
        ({"batch": (34,)}, False),  # So would they in the second wave.
        ({"batch": (1,), "lengths": (130, 100)}, True),
        ({"lengths": (200, 1025)}, False),
        ({"batch": (1,), "lengths": (17, 300), "heads": (8, 1)}, False),  # Each head takes a step.
        ({"lengths": (2000, 300)}, False),
        ({"sizes": (192, 128)}, False),
        ({"heads": (8, 4), "mask": (1, 8, 200, 300)}, False),
    ],
    ids=str,
)
@on(HOPPER_STAND_IN)
def test_which_rows_are_owned(changes, is_owned, route):
    assert owns_rows(dataclasses.replace(_BASE, **changes), route) == is_owned


@on(HOPPER)
def test_the_same_inputs_give_the_same_bits_by_default(route):
    arrays = jax.device_put(normal(*[(64, 256, 12, 64)] * 3))
    train = jax.jit(with_gradients(route.attention))
    first = train(*arrays)
    assert all(all(map(jnp.array_equal, first, train(*arrays))) for _ in range(10))
    route.assert_ran("forward", "backward")
