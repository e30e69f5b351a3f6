"""Masks in every form give the reference's results, on every engine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.hopper.forward_tilings import tilings
from jax_fattn._engines.native.config import Config
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.mask_cases import LONG, WINDOWS
from tests.support.problems import Case, drawn_mask
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    STAND_IN,
    on,
    tuned,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*which is read as")


@pytest.mark.parametrize("seed", range(20))
@on(BLOCKWISE, HOPPER_STAND_IN)
def test_a_drawn_mask(seed, route):
    drawn_mask(seed, longest=400).check(route)


@pytest.mark.parametrize("seed", range(100, 190))
@on(OWN)
def test_a_drawn_mask_on_our_kernels(seed, route):
    drawn_mask(seed).check(route)


@pytest.mark.parametrize("seed", range(10))
@on(STAND_IN, CUDNN)
def test_a_drawn_mask_on_cudnn(seed, route):
    drawn_mask(seed, longest=300).check(route)


@pytest.mark.parametrize("traces_window", [False, True])
@pytest.mark.parametrize("case", WINDOWS, ids=str)
@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_a_window_is_no_mask_to_our_kernels(case, traces_window, route):
    dataclasses.replace(case, traces_window=traces_window).check(route)
    assert not any("mask" in plan for plan in route.plans())


@on(PLAIN, STAND_IN, HOPPER_STAND_IN, OWN)
def test_a_traced_window_may_differ_between_rows_heads_or_queries(route):
    arrays, ahead = normal(*[(2, 200, 2, 64)] * 3), np.arange(200) - np.arange(200)[:, None]
    for shape in ((2, 1, 1, 1), (2, 1, 1), (200, 1)):
        left = np.random.default_rng(0).integers(0, 150, shape)

        def train(left):
            attend = functools.partial(route.attention, local_window_size=(left, 3))
            return with_gradients(attend)(*arrays)

        mask = (ahead >= -left) & (ahead <= 3)
        plain = functools.partial(jax_fattn.attention, mask=mask, implementation="xla")
        assert_close(jax.jit(train)(left), with_gradients(plain)(*arrays))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("case", LONG, ids=str)
@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_a_long_mask(case, route):
    case.check(route)


@pytest.mark.parametrize("seed", range(5))
@on(PLAIN, BLOCKWISE)
def test_the_xla_route_skips_no_visible_tile_beside_other_options(seed, route):
    ranges = [(np.arange(300) * 3, np.arange(300) * 3 + 200), (1400, 1450)]
    extras = [
        {"bias": (300, 1500)},
        {"cap": 3.0, "bias": (2, 1, 1500)},
        {"dropout": 0.2, "sizes": (16, 256)},
        {"blocks": (2, 2, 6, 15), "block_size": (50, 100)},
        {"mask": (2, 2, 300, 1500), "kv_lengths": [1420, 99]},
    ]
    fields = {"lengths": (300, 1500), "sizes": (16, 16), "key_ranges": ranges} | extras[seed]
    Case(f"skipping {seed}", **fields).check(route)


@pytest.mark.parametrize("reach", [99, 1400])
@on(STAND_IN)
def test_on_a_gpu_the_xla_backward_gathers_tiles_or_walks_them_all(reach, route):
    fields = {"lengths": (1500, 1500), "sizes": (136, 8), "dtype": jnp.float32, "has_tf32": True}
    case = Case("float32", (1,), **fields, window=(reach, reach), traces_window=True)
    with tuned(without=("portable",)), pytest.warns(jax_fattn.FallbackWarning, match="float32"):
        assert case.check_on(jax.devices("cpu")[0], None) == []


@pytest.mark.parametrize("seed", range(200, 210))
@on(HOPPER_STAND_IN, OWN)
def test_the_wide_cells_of_very_long_rows(seed, route):
    with tuned(most_cells=2):
        drawn_mask(seed).check(route)


@pytest.mark.parametrize(
    ("size", "tiling"),
    [
        (size, x)
        for size in (64, 80, 96, 128, 192, 256)
        for x in tilings(Config("bfloat16", size, size, has_mask=True))
    ],
    ids=str,
)
@on(HOPPER)
def test_every_tiling_with_a_mask(size, tiling, route):
    fixed = {"sizes": (size, size), "dtype": jnp.bfloat16, "max_logits": False, "cap": 20.0}
    with tuned(tiling):
        for case in (drawn_mask(300), drawn_mask(301), drawn_mask(302), LONG[5]):
            dataclasses.replace(case, **fixed).check_forward(route)


@pytest.mark.parametrize("case", [LONG[0], LONG[4], LONG[6]], ids=str)
@pytest.mark.parametrize("step", [1, -1])
@on(HOPPER)
def test_the_device_runs_one_of_two_tilings(case, step, route):
    three, _, two, *_ = tilings(Config("bfloat16", 16, 16, has_mask=True))
    with tuned(*[three, two][::step]):
        case.check_forward(route)


@on(OWN)
def test_a_split_job_gives_the_same_bits_every_time(route):
    arrays = jax.device_put(normal((1, 2100, 6, 128), *[(1, 2100, 2, 128)] * 2))
    attend = jax.jit(functools.partial(route.attention, key_ranges=LONG[4].key_ranges))
    first = attend(*arrays)
    assert all(jnp.array_equal(first, attend(*arrays)) for _ in range(30))
    route.assert_ran("forward")


@pytest.mark.large
@pytest.mark.parametrize("form", ["key_ranges", "block_mask", "kv_segment_ids", "window"])
@on(OWN)
def test_a_million_tokens(form, route):
    tokens, size = 2**20, 1024
    x = jax.random.normal(jax.random.key(0), (3, 1, tokens, 1, 64), jnp.bfloat16)
    index = jnp.arange(tokens)
    ids, start = index // size, index // size * size
    data, plain = {
        "key_ranges": ({"key_ranges": [(start, start + size)]}, {"segment_ids": ids}),
        "block_mask": ({"block_mask": jnp.eye(tokens // size, dtype=bool)}, {"segment_ids": ids}),
        "kv_segment_ids": ({"segment_ids": ids, "kv_segment_ids": ids}, {"segment_ids": ids}),
        "window": ({"local_window_size": (jnp.int32(700), 0)}, {"local_window_size": (700, 0)}),
    }[form]

    def train(x, options):
        out, pullback = jax.vjp(functools.partial(route.attention, block_size=size, **options), *x)
        return out, *pullback(x[0])

    @jax.jit
    def error(actual, expected):
        actual, expected = (
            jnp.stack(x, dtype=jnp.float32).reshape(4, -1) for x in (actual, expected)
        )
        return (
            jnp.linalg.norm(actual - expected, axis=1) / jnp.linalg.norm(expected, axis=1)
        ).max()

    compiled = jax.jit(train).lower(x, data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x.nbytes
    assert error(compiled(x, data), train(x, plain)) < 2 * jnp.finfo(x.dtype).eps
    route.assert_ran("forward", "backward")


@on(PLAIN, BLOCKWISE)
def test_paged_keys_are_skipped_and_unused_slots_may_hold_nan(route):
    query, key, value = normal((2, 3, 4, 16), *[(200, 16, 2, 16)] * 2)
    table, lengths = np.arange(200).reshape(2, 100)[:, ::-1], np.array([500, 37])
    dense = [x[table].reshape(2, 1600, 2, 16)[:, :500] for x in (key, value)]
    options = {"is_causal": True, "causal_alignment": "bottom_right"}
    expected = route.attention(query, *dense, key_value_seq_lengths=lengths, **options)
    for pool in (key, value):
        pool[table[0, 31], 4:] = pool[table[0, 32:]] = pool[table[1, 3:]] = np.nan
    attend = functools.partial(jax_fattn.paged_attention, implementation=route.implementation)
    assert_close(attend(query, key, value, table, lengths), expected)
