"""The kernels for rows whose keys fit one tile, and the tiny rows that share one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._ffi import hardware
from tests.support.hard_inputs import hardened, offsets
from tests.support.helpers import normal, with_gradients
from tests.support.problems import Case, drawn
from tests.support.routes import PORTABLE, PORTABLE_STAND_IN, on
from tests.support.stand_in import H100

routes = on(dataclasses.replace(PORTABLE_STAND_IN, stands_in_for=H100), PORTABLE)
_LENGTHS = np.random.default_rng(0).integers(0, 9, (2, 37))
CASES = [
    Case("one token", (37,), (1, 1), (3, 3), sinks=True, residual=True),
    Case(
        "four units in a tile", (37,), (4, 7), (6, 3), q_lengths=_LENGTHS[0], kv_lengths=_LENGTHS[1]
    ),
    Case(
        "two units in a tile",
        (5,),
        (16, 13),
        (3, 3),
        (40, 24),
        causal=True,
        bottom_right=True,
        mask=(5, 1, 16, 13),
    ),
    Case("dropout", (7,), (8, 8), (3, 3), dropout=0.25, alibi=(3,), trains_alibi=True),
    Case("dropout in a group", (3,), (20, 50), (4, 2), dropout=0.25, dtype=jnp.float16),
    Case("steps", (3,), (37, 20), (14, 2), (128, 128), bias=(14, 37, 20), cap=3.0, max_logits=True),
    Case("rounds of tiny units", (50, 7), (5, 6), (4, 2), (16, 16), bias=(7, 1, 5, 6)),
    *(
        Case(
            f"{keys} seats",
            (19, 3),
            (keys,) * 2,
            (2, 2),
            (16, 16),
            bias=(3, 2, keys, keys),
            bias_dtype=dtype,
            mask=(19, 1, 1, keys, keys),
            dropout=0.25 * (keys == 4),
            alibi=(2,),
        )
        for keys, dtype in [(2, None), (2, jnp.float32), (3, None), (4, jnp.float32)]
    ),
    Case("rounds", (300,), (49, 49), (3, 3), (32, 32), bias=(3, 49, 49), bias_dtype=jnp.float32),
    Case(
        "pairs",
        (2, 9),
        (128, 120),
        (2, 2),
        (32, 32),
        bias=(2, 1, 2, 128, 120),
        mask=(2, 9, 1, 1, 120),
    ),
    Case(
        "a bias of its own", (3,), (70, 90), (2, 2), (16, 24), bias=(3, 2, 70, 90), window=(30, 4)
    ),
    Case("a bias of one line", (3,), (9, 30), (2, 2), bias=(3, 2, 1, 30), bias_dtype=jnp.float32),
    Case("a long bias of one line", (3,), (60, 60), (2, 2), bias=(3, 1, 1, 60)),
    Case("wide heads", (3,), (9, 31), (3, 1), (256, 200), traces_scale=True),
    Case("float32", (5,), (30, 64), (2, 1), dtype=jnp.float32, bias=(2, 30, 64), sinks=True),
]


def check(case, route):
    case.check(route)
    # Larger tiles need more shared memory than some GPUs have.
    is_small = case.dtype != jnp.float32 and max(case.sizes) <= 64 and case.lengths[1] <= 64
    if is_small or hardware.local_gpu().shared_bytes >= H100.shared_bytes:
        assert {"portable_short_forward", "portable_short_backward"} <= set(route.kernels())


@pytest.mark.parametrize("case", CASES, ids=str)
@routes
def test_case(case, route):
    check(case, route)


@pytest.mark.parametrize("seed", range(40))
@routes
def test_random_problems(seed, route):
    longest, sizes = [(12, (8, 64, 128)), (64, (20, 64, 96)), (128, (16, 32))][seed % 3]
    dtypes = (jnp.bfloat16, jnp.bfloat16, jnp.float16, *[jnp.float32] * (longest < 128))
    scope = {"longest": (longest,) * 2, "sizes": sizes, "dtypes": dtypes, "groups": (1, 1, 2, 4)}
    case = hardened(drawn(seed, **scope, option_share=1.5), seed // 3)
    check(dataclasses.replace(case, ragged=None), route)


@pytest.mark.parametrize("spoiled", range(4))
@pytest.mark.parametrize("tokens", [2, 16])
@routes
def test_nan_in_one_row_changes_no_bit_of_another(tokens, spoiled, route):
    arrays = normal(*[(9, tokens, 1, 64)] * 4, (tokens, tokens))

    @jax.jit
    def train(query, key, value, dout, bias):
        out, pullback = jax.vjp(functools.partial(route.attention, bias=bias), query, key, value)
        return out, *pullback(dout)

    clean = train(*arrays)
    arrays[spoiled][5, 1, 0, 7] = np.nan
    results = train(*arrays)
    assert np.isnan(np.float32(results[1][5])).any()
    for x, y in zip(results, clean, strict=True):
        assert np.array_equal(np.delete(x, 5, 0), np.delete(y, 5, 0))
    route.assert_ran("forward", "backward")


@routes
def test_a_row_has_the_same_bits_in_every_seat(route):
    arrays = normal(*[(8, 5, 1, 64)] * 4)

    @jax.jit
    def train(query, key, value, dout):
        out, pullback = jax.vjp(route.attention, query, key, value)
        return out, *pullback(dout)

    for x, y in zip(train(*arrays), train(*(np.roll(x, 3, 0) for x in arrays)), strict=True):
        assert np.array_equal(np.roll(x, 3, 0), y)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@routes
def test_the_forward_keeps_all_remainders_for_another_backward(dtype, route):
    case = Case("longer", lengths=(90, 90), dtype=dtype, edit=offsets(), has_wide_logits=True)
    case.check(route)
    passes = ["dquery", "dkeys"] if dtype == jnp.float32 else ["backward"]
    assert set(route.kernels()) == {f"portable_{x}" for x in ("short_forward", *passes)}


@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
@on(PORTABLE_STAND_IN)
def test_xla_sums_delta_where_only_the_forward_is_short(route):
    """vmap gives the backward one batch dimension more than the kernels take."""
    case = Case("", (1,) * 6, (32, 32), mask=(32, 32), edit=offsets(), has_wide_logits=True)
    arrays, data, (dout, _) = case.inputs()

    @jax.jit
    def train(arrays):
        out, pullback = jax.vjp(lambda x: jax_fattn.attention(**x, **data), arrays)
        (grads,) = jax.vmap(pullback)(dout[None])
        return {"out": out} | {f"d{name}": x[0] for name, x in grads.items()}

    case.compare(train, arrays, data, (dout, None))
    assert set(route.kernels()) == {"portable_short_forward"}


@routes
def test_a_ring_takes_delta_from_all_its_blocks(route):
    ring = functools.partial(
        jax_fattn.context_parallel_attention,
        axis_name="ranks",
        strategy="ring",
        implementation=route.implementation,
    )
    train = with_gradients(jax.vmap(ring, axis_name="ranks"))
    jax.block_until_ready(jax.jit(train)(*normal(*[(2, 1, 16, 2, 64)] * 3)))
    assert set(route.kernels()) == {"portable_short_forward", "portable_dquery", "portable_dkeys"}
