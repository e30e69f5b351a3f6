"""The 8-bit forward's errors, as shares of the output's norm. A stand-in rounds no product."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.hopper.forward_tilings import tilings
from jax_fattn._engines.native.config import Config
from tests.support.eight_bits import (
    CALLS,
    HARDSHIPS,
    MODES,
    USUAL_MODES,
    attend,
    draw,
    error_of,
    exactly,
    stored,
)
from tests.support.routes import HOPPER, HOPPER_STAND_IN, on, tuned

both_routes = on(HOPPER_STAND_IN, HOPPER)


def in_eight_bits(route, mode, arrays, *tiling, **options):
    with tuned(*tiling, first="eight bits"):
        results = attend(mode, arrays, **options)
    assert set(route.kernels()) - {"portable_mask_cells"} == {"hopper_forward_8_bits"}
    return results


def check(route, mode, arrays, *tiling, **options):
    route.poison()
    out, residual = in_eight_bits(route, mode, arrays, *tiling, **options)
    exact, exact_residual = exactly(mode, arrays, **options)
    assert error_of(out, exact) < MODES[mode][2]
    # A few logits may make a row's residual, and each is about 1% of its deviation off.
    np.testing.assert_allclose(residual, exact_residual, atol=0.15 if "int8" in mode else 0.03)
    assert not out[exact_residual == -np.inf].any()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("mode", USUAL_MODES)
@on(HOPPER)
def test_each_way_to_hide_keys(mode, call, route):
    lengths, options = CALLS[call]
    check(route, mode, stored(mode, draw(2, lengths, (4, 2), 128)), **options)


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        ("int8", "packing"),
        ("int8_fp8", "sinks and a traced scale"),
        ("e4m3", "sinks and a traced scale"),
        ("e5m2", "few queries over many keys"),
    ],
)
@on(HOPPER_STAND_IN)
def test_the_launch_gets_the_call(mode, call, route):
    lengths, options = CALLS[call]
    check(route, mode, stored(mode, draw(2, lengths, (4, 2), 64)), **options)


def every_tiling():
    modes = zip(MODES, itertools.cycle(["causal", "blocks and a window"]), strict=False)
    for (mode, call), size in itertools.product(modes, (64, 128, 256)):
        config = Config(
            "bfloat16",
            size,
            size,
            has_mask="block" in call,
            has_int8_logits="int8" in mode,
            has_fp8_values=mode.split()[0] != "int8",
        )
        for x in tilings(config):
            yield pytest.param(mode, call, size, x, id=f"{mode}-{size}-{x.warpgroups}")


@pytest.mark.parametrize(("mode", "call", "size", "tiling"), [*every_tiling()])
@on(HOPPER)
def test_every_tiling_and_dtype(mode, call, size, tiling, route):
    lengths, options = CALLS[call]
    check(route, mode, stored(mode, draw(2, lengths, (4, 1), size)), tiling, **options)


@pytest.mark.parametrize("mode", USUAL_MODES)
@on(HOPPER)
def test_hard_inputs_over_100_000_keys(mode, route):
    # A few sharp rows make most of the norm, so it takes many to estimate their error.
    normal = draw(1, (2048, 100_000), (1, 1), 128)
    normal[2] *= 4  # An output in FP8 would else be subnormal.
    errors = {}
    for name, harden in HARDSHIPS.items():
        arrays = [x.copy() for x in normal]
        harden(*arrays)
        arrays = stored(mode, arrays)
        # With no splits, one warpgroup sums all the keys.
        with tuned(first="eight bits", without=("jobs without a mask",)):
            errors[name] = error_of(attend(mode, arrays)[0], exactly(mode, arrays)[0])
    print(mode, {name: f"{x:.2%}" for name, x in errors.items()})
    assert set(route.kernels()) == {"hopper_forward_8_bits"}
    assert max(errors.values()) < MODES[mode][2], errors


@pytest.mark.parametrize("mode", ["int8", "int8_fp8"])
@on(HOPPER)
def test_each_document_has_a_centre_of_its_own(mode, route):
    lengths, options = CALLS["packing"]
    query, key, value = draw(2, lengths, (4, 2), 128)
    offsets = 10 * np.random.default_rng(3).standard_normal((11, 2, 128), np.float32)
    arrays = stored(mode, [query, key + offsets[options["segment_ids"] % 11], value])
    out, residual = in_eight_bits(route, mode, arrays, **options)
    exact, exact_residual = exactly(mode, arrays, **options)
    assert error_of(out, exact) < MODES[mode][2]
    np.testing.assert_allclose(residual, exact_residual, atol=0.15)


_TOKEN = np.arange(1500)
_IS_LIVE = (_TOKEN >= 600) & (_TOKEN < 801)
_WINDOW = {"causal_alignment": "bottom_right", "local_window_size": (100, 0)}
# Each has the keys that it shows, what the others hold, and its keywords for the last 100 tokens.
_OUT_OF_REACH = {
    "past a length": (_TOKEN < 801, np.nan, {"key_value_seq_lengths": np.int32([801])}),
    "past the diagonal": (_TOKEN < 100, np.nan, {"is_causal": True}),
    "before a window": (_TOKEN >= 1300, np.nan, _WINDOW),
    "in another document": (
        _IS_LIVE,
        200.0,
        {"segment_ids": np.ones((1, 100), np.int32), "kv_segment_ids": np.int32([_IS_LIVE])},
    ),
    "in padding": (
        _IS_LIVE,
        200.0,
        {"segment_ids": np.zeros((1, 100), np.int32), "kv_segment_ids": np.int32([_IS_LIVE]) - 1},
    ),
}


@pytest.mark.parametrize(
    ("mode", "where"),
    # int8 leaves such a window to 16 bits.
    [x for x in itertools.product(USUAL_MODES, _OUT_OF_REACH) if x != ("int8", "before a window")],
)
@on(HOPPER)
def test_garbage_out_of_reach_changes_no_bit(mode, where, route):
    is_live, garbage, options = _OUT_OF_REACH[where]
    query, *clean = draw(1, (100, 1500), (2, 2), 128)
    HARDSHIPS["offsets"](query, *clean)
    dirty = [np.where(is_live[:, None, None], x, np.float32(garbage)) for x in clean]
    check(route, mode, stored(mode, [query, *clean]), **options)
    found = (
        in_eight_bits(route, mode, stored(mode, [query, *x]), **options) for x in (clean, dirty)
    )
    jax.tree.map(np.testing.assert_array_equal, *found)


@pytest.mark.parametrize("garbage", [1e-3, 1, 20, 1e15, np.nan])
@pytest.mark.parametrize("live", [slice(7, 9), slice(600, 605), slice(None, None, 3)], ids=str)
@pytest.mark.parametrize("mode", ["int8", "int8_fp8"])
@on(HOPPER)
def test_garbage_under_a_mask_changes_no_bit(mode, live, garbage, route):
    query, *clean = draw(1, (100, 1500), (2, 2), 128)
    clean[0] += 6 * np.random.default_rng(1).standard_normal(128, np.float32)
    mask = np.zeros(1500, bool)
    mask[live] = True
    # In 16 bits, hidden values must be finite.
    fillers = np.float32([garbage, np.nan_to_num(garbage)])
    dirty = [np.where(mask[:, None, None], *x) for x in zip(clean, fillers, strict=True)]
    check(route, mode, stored(mode, [query, *clean]), mask=mask)
    found = (
        in_eight_bits(route, mode, stored(mode, [query, *x]), mask=mask) for x in (clean, dirty)
    )
    jax.tree.map(np.testing.assert_array_equal, *found)


@pytest.mark.parametrize(
    ("offset", "garbage"), [(0, 1e-3), (0, 1), (0, 3), (6, 0), (6, 20), (6, 1e4), (6, 1e15)]
)
@pytest.mark.parametrize("mode", ["int8", "int8_fp8"])
@on(HOPPER)
def test_padding_at_the_end_of_a_causal_row_spoils_nothing(mode, offset, garbage, route):
    arrays = draw(1, (1500, 1500), (2, 2), 128)
    arrays[1] += offset * np.random.default_rng(1).standard_normal(128, np.float32)
    for x in arrays:
        x[:, 300:] = garbage
    arrays = stored(mode, arrays)
    out, _ = in_eight_bits(route, mode, arrays, is_causal=True)
    exact, _ = exactly(mode, [x[:, :300] for x in arrays], is_causal=True)
    assert error_of(out[:, :300], exact) < MODES[mode][2]


@pytest.mark.parametrize("where", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("mode", USUAL_MODES)
@on(HOPPER)
def test_nan_reaches_the_queries_that_see_it(mode, where, route):
    arrays = draw(1, (600, 600), (2, 2), 128)
    arrays[where][0, 300, 1, 7] = np.nan
    out, _ = in_eight_bits(route, mode, stored(mode, arrays), is_causal=True)
    has_nan = np.isnan(out[0]).any(-1)
    assert has_nan[300 : 301 if where == 0 else None, 1].all()
    assert not has_nan[:, 0].any() and not has_nan[:128].any()


@pytest.mark.parametrize("size", [1e-12, 1e-3, 40, 1e12])
@pytest.mark.parametrize("mode", ["int8", "int8_fp8"])
@on(HOPPER)
def test_the_inputs_may_have_any_size(mode, size, route):
    query, key, value = draw(1, (200, 700), (2, 2), 128)
    check(route, mode, stored(mode, [query / size, key * size, value * size]))


@pytest.mark.parametrize("scale", [3.0, 1e4, 1e30])
@pytest.mark.parametrize("mode", USUAL_MODES)
@on(HOPPER)
def test_huge_logits_choose_one_value(mode, scale, route):
    _, key, value = draw(1, (700, 700), (2, 2), 128)
    arrays = stored(mode, [key, key, value])
    out, _ = in_eight_bits(route, mode, arrays, scale=scale)
    assert error_of(out, exactly(mode, arrays, scale=3.0)[0]) < MODES[mode][2]


@pytest.mark.parametrize("common", [8, 16, 24, 96, -96])
@pytest.mark.parametrize(("mode", "size"), [("e4m3", 128), ("e4m3", 256), ("e5m2", 64)])
@on(HOPPER)
def test_a_large_common_part_of_fp8_logits_drowns_no_small_one(mode, size, common, route):
    query, key, value = draw(1, (600, 600), (2, 2), size)
    query[:, ::3, :, 5], key[..., 5] = abs(common), common
    query[:, 1::3, :, 5] = 0
    arrays = stored(mode, [query, key, value])
    out, _ = in_eight_bits(route, mode, arrays, is_causal=True)
    error = error_of(out[:, ::3], exactly(mode, arrays, is_causal=True)[0][:, ::3])
    print(f"{mode} {size} {common} is off by {error:.2%}")
    assert error < MODES[mode][2]
    # The rows beside them keep their bits.
    query[:, ::3] = 0
    alone, _ = in_eight_bits(route, mode, stored(mode, [query, key, value]), is_causal=True)
    np.testing.assert_array_equal(out[:, 1::3], alone[:, 1::3])


@pytest.mark.parametrize("large", [12, 16, 32, 96])
@pytest.mark.parametrize(("mode", "size"), [("e4m3", 128), ("e4m3", 256), ("e5m2", 64)])
@on(HOPPER)
def test_large_fp8_products_that_cancel_drown_no_small_one(mode, size, large, route):
    query, key, value = draw(1, (600, 600), (2, 2), size)
    query[..., [5, 5 + size // 2]], key[..., [5, 5 + size // 2]] = large, (large, -large)
    check(route, mode, stored(mode, [query, key, value]), is_causal=True)


@pytest.mark.parametrize("descale", [(-0.5, 2, 4), (0.5, 2, -4), (0, 2, 4)], ids=str)
@both_routes
def test_fp8_factors_may_be_negative_or_zero(descale, route):
    arrays = stored("e4m3", draw(1, (70, 200), (2, 2), 64))
    check(route, "e4m3", arrays, descale=np.float32(descale), is_causal=True)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@both_routes
def test_an_output_in_fp8_saturates(dtype, route):
    x = jnp.full((1, 4, 1, 64), 2, dtype)
    out = jax_fattn.attention(x, x, x, descale=(1, 1, -1e6))
    assert out.dtype == dtype and (out == jnp.finfo(dtype).min).all()
    assert set(route.kernels()) == {"hopper_forward_8_bits"}


@both_routes
def test_vmap_gives_each_row_its_own_factors(route):
    arrays = stored("e4m3", draw(2, (70, 200), (2, 2), 64))
    descale = np.float32([[0.5, 2, 4], [1, 0.25, 8]])
    out = jax.vmap(lambda *x: jax_fattn.attention(*x[:3], descale=x[3]))(*arrays, descale)
    for row in range(2):
        exact, _ = exactly("e4m3", [x[row] for x in arrays], descale=descale[row])
        assert error_of(np.float32(out[row]), exact) < MODES["e4m3"][2]
    assert set(route.kernels()) == {"hopper_forward_8_bits"}


@pytest.mark.parametrize("mode", USUAL_MODES)
@on(HOPPER)
def test_a_long_call_takes_8_bits_by_itself_and_repeats_its_bits(mode, route):
    arrays = stored(mode, draw(1, (8192, 16384), (8, 2), 128))
    call = jax.jit(lambda *x: jax_fattn.attention(*x, **MODES[mode][1]))
    first, second = (np.float32(call(*arrays)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert set(route.kernels()) == {"hopper_forward_8_bits"}
    exact, _ = exactly(mode, [arrays[0][:, ::61], *arrays[1:]])
    # An output in FP8 is subnormal here, which is no fault of a kernel.
    rounded = np.float32(exact.astype(arrays[0].dtype))
    assert error_of(first[:, ::61], exact) < np.hypot(
        MODES[mode][2] * 0.85, error_of(rounded, exact)
    )
