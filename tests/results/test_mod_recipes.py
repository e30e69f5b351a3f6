"""The manual's recipes, beside the arrays that their papers describe."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.packaging.test_docs import code_of
from tests.support.helpers import ROOT, assert_close, normal, with_gradients
from tests.support.routes import HOPPER_STAND_IN, OWN, on

TOKENS = 144
ARRAYS = normal(*[(2, TOKENS, 2, 32)] * 3)
QUERY, KEY = np.ogrid[:TOKENS, :TOKENS]


@functools.cache
def recipes():
    names = {"jax": jax, "jnp": jnp, "np": np}
    code = code_of(ROOT / "docs/guides/mods.md")
    exec(code[code.index("def t5(") : code.index("\ngrid, window =")], names)
    return names


def t5_bias(table):
    # From 8 on, two buckets cover each doubling of the distance.
    starts = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
    bucket = np.searchsorted(starts, abs(KEY - QUERY), "right") + 16 * (KEY > QUERY)
    return jnp.moveaxis(table[bucket], -1, 0)


def swin_bias(table):
    places = np.indices((12, 12)).reshape(2, -1)
    return table[:, *(places[:, :, None] - places[:, None] + 11)]


def decay(log_gates):
    return jnp.cumsum(jnp.where((QUERY > KEY)[None, None], log_gates[..., None], 0), -2)


@pytest.mark.parametrize(
    ("name", "shape", "more", "bias_of"),
    [
        ("t5", (32, 2), (), t5_bias),
        ("swin", (2, 23, 23), (12,), swin_bias),
        ("forget_gate", (2, 2, TOKENS), (), decay),
        ("learned_slopes", (2,), (), lambda x: -x[:, None, None] * abs(QUERY - KEY)[None]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@on(HOPPER_STAND_IN, OWN)
def test_a_score_recipe_is_its_bias(name, shape, more, bias_of, route):
    table = -abs(normal(shape, dtype=np.float32)[0]) / 8
    options = {"is_causal": name == "forget_gate"}

    def fused(q, k, v, table):
        return route.attention(q, k, v, score_mod=recipes()[name](table, *more), **options)

    def spelled_out(q, k, v, table):
        return jax_fattn.attention(
            q,
            k,
            v,
            jnp.broadcast_to(bias_of(table), (2, 2, TOKENS, TOKENS)),
            **options,
            implementation="xla",
        )

    assert_close(*(jax.jit(with_gradients(f))(*ARRAYS, table) for f in (fused, spelled_out)))
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN, OWN)
def test_a_temperature_scales_a_heads_queries(route):
    query, key, value = ARRAYS
    score = recipes()["temperatures"](jnp.array([0.5, 4.0]))
    scaled = query * np.array([2, 0.25], query.dtype)[:, None]
    assert_close(route.attention(*ARRAYS, score_mod=score), route.attention(scaled, key, value))


def neighbours(grid, window):
    mask = np.zeros((*grid, *grid), bool)
    for place in np.ndindex(grid):
        starts = (
            min(max(x - w // 2, 0), n - w) for x, w, n in zip(place, window, grid, strict=True)
        )
        mask[place][tuple(slice(x, x + w) for x, w in zip(starts, window, strict=True))] = True
    return (np.indices(grid).reshape(len(grid), -1).T, grid, window), mask.reshape(TOKENS, TOKENS)


def diffusion():
    blocks = np.kron(np.tri(9), np.ones((8, 8))) > 0
    own = blocks & blocks.T
    return (72, 8), np.block([[own, blocks & ~own], [np.zeros_like(own), blocks]])


def tree():
    ancestors = np.tril(np.random.default_rng(0).random((TOKENS - 100,) * 2) < 0.3)
    mask = np.ones((TOKENS - 100, TOKENS), bool)
    mask[:, 100:] = ancestors
    return (ancestors, 100), mask


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("neighbourhood", neighbours((12, 12), (3, 5))),
        ("neighbourhood", neighbours((4, 6, 6), (3, 3, 5))),
        (
            "prefixes",
            ((np.int32([9, 70]),), (KEY <= QUERY) | (np.reshape([9, 70], (2, 1, 1, 1)) > KEY)),
        ),
        ("block_diffusion", diffusion()),
        ("draft_tree", tree()),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@on(HOPPER_STAND_IN, OWN)
def test_a_mask_recipe_is_its_array(name, given, route):
    arguments, mask = given
    query, key, value = ARRAYS[0][:, -mask.shape[-2] :], *ARRAYS[1:]
    function = recipes()[name](
        *(jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments)
    )
    fused = route.attention(query, key, value, mask_mod=function, causal_alignment="bottom_right")
    assert_close(fused, jax_fattn.attention(query, key, value, mask=mask, implementation="xla"))
    route.assert_ran("forward")
