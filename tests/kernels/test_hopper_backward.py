"""Our own backward: each way in which it divides its work, and what it promises of padding."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.hopper import repeated_heads
from jax_fattn._engines.hopper.backward import workspace_bytes
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._ffi.custom_call import Site
from jax_fattn._problem import Operands, Options
from tests.support import stand_in
from tests.support.helpers import abstract, assert_close, normal, with_gradients
from tests.support.problems import Case, drawn_mask, packing
from tests.support.routes import HOPPER, HOPPER_STAND_IN, OWN, on

pytestmark = pytest.mark.usefixtures("kernels_of_long_rows")

# Between them, these have every division, every count of panels and every width of a piece.
SIZES = [(8, 24), (32, 32), (40, 40), (64, 64), (72, 72), (80, 80), (96, 96), (104, 112)]
SIZES += [(128, 128), (128, 56), (64, 128), (144, 112), (192, 128), (168, 128), (40, 256)]
SIZES += [(256, 16), (136, 160), (192, 192), (216, 192), (256, 256)]
IDS = np.stack([packing([230, 1, 70, 65], tokens=400)[0], np.arange(400) // 45 % 3])
LAYOUTS = [
    # More items than workers, so blocks go on from one to the next.
    Case("dense", (9,), (200, 600), (3, 3), causal=True, bottom_right=True, residual=True),
    Case(
        "padded and split",
        (3,),
        (1101, 150),
        (4, 1),
        q_lengths=[1101, 0, 77],
        kv_lengths=[129, 9, 150],
        sinks=True,
        reproducible=True,
        dtype=jnp.float16,
    ),
    Case("packed", (2,), (400, 400), (4, 2), ids=IDS, window=(150, 20), cap=3.0, sinks=True),
    Case("masked", (2,), (300, 333), (2, 1), mask=(1, 2, 300, 333), causal=True, reproducible=True),
]


def _name(x):
    return "-".join(map(str, x)) if isinstance(x, tuple) else str(x)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=_name)
@on(OWN)
def test_every_head_size(sizes, layout, route):
    dataclasses.replace(layout, sizes=sizes).check(route)


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)
@on(HOPPER_STAND_IN)
def test_the_lowering_of_wide_heads(layout, route):
    dataclasses.replace(layout, sizes=(136, 156)).check(route)


def _with_options(seed, **limits):
    sizes = [(64, 64), (128, 128), (192, 128), (256, 256)][seed % 4]
    changes = [{"cap": 4.0, "sinks": True}, {"reproducible": True}][seed // 4 % 2]
    return dataclasses.replace(
        drawn_mask(seed, **limits), sizes=sizes, dtype=jnp.bfloat16, **changes
    )


@pytest.mark.parametrize("seed", range(200, 240))
@on(OWN)
def test_every_kind_of_mask_with_a_cap_or_in_order(seed, route):
    _with_options(seed).check(route)


@pytest.mark.parametrize("seed", range(10))
@on(HOPPER_STAND_IN)
def test_the_lowering_of_masks_with_a_cap_or_in_order(seed, route):
    _with_options(seed, longest=300).check(route)


@pytest.mark.parametrize(
    "lengths", [(1, 1), (1, 3000), (3000, 1), (20000, 40), (7, 129)], ids=_name
)
@pytest.mark.parametrize("is_reproducible", [False, True])
@on(OWN)
def test_any_lengths(lengths, is_reproducible, route):
    Case("any lengths", (1,), lengths, (1, 1), reproducible=is_reproducible).check(route)


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": (1, 700), "sinks": True, "residual": True},
        {"lengths": (2, 9000), "sizes": (128, 128), "bias": (3, 1, 1, 9000)},
        {"q_lengths": [2, 0, 9], "causal": True, "bottom_right": True, "bias": (3, 1, 5, 300)},
        {"bias": (14, 1, 300), "mask": (3, 1, 1, 300), "dtype": jnp.float32},
        {"mask": (1, 14, 5, 300), "key_ranges": [(np.arange(5) * 9, 200)], "traces_scale": True},
    ],
    ids=lambda x: "-".join(x),
)
@on(HOPPER_STAND_IN, OWN)
def test_a_few_queries_of_a_group_share_a_tile(changes, route):
    case = dataclasses.replace(Case("few", (3,), (5, 300), (14, 2)), **changes)
    case.check(route)
    train = jax.jit(case.train, static_argnums=3).lower(*case.inputs(), route.implementation)
    assert f"tensor<3x2x1x{7 * case.lengths[0]}x{case.sizes[0]}x" in train.as_text()


@pytest.mark.parametrize(
    ("layout", "size", "cap"),
    [
        ("padded", 72, None),
        ("padded", 256, 9.0),
        ("ragged", 64, None),
        ("packed", 128, None),
        ("masked", 64, None),
    ],
)
@on(HOPPER_STAND_IN, OWN)
def test_nan_past_the_lengths_changes_no_bit(layout, size, cap, route):
    arrays = normal(*[(3, 200, heads, size) for heads in (4, 2, 2, 4)], (3, 200, 4, 1))
    arrays[1] += arrays[1][0, 0] * 2
    lengths = np.array([200, 77, 0] if layout == "ragged" else [131, 0, 64])
    is_dead = np.arange(200) >= lengths[:, None]
    options = {
        "implementation": route.implementation,
        "return_residual": True,
        "reproducible": True,
    }
    options |= {"logits_soft_cap": cap}

    def attend(query, key, value, sinks):
        if layout == "ragged":
            flat = (x.reshape(600, -1, size) for x in (query, key, value))
            return jax_fattn.ragged_attention(*flat, [0, 9, 9, 277], sinks=sinks, **options)
        hiding = {
            "packed": {"segment_ids": np.arange(200) // 50 % np.array([[2], [9], [9]])},
            "masked": {"key_ranges": [(np.arange(200) - 70, 150)]},
        }.get(layout, {})
        both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jax_fattn.attention(query, key, value, sinks=sinks, **hiding, **both, **options)

    @jax.jit
    def gradients(query, key, value, *cotangents):
        results, pullback = jax.vjp(attend, query, key, value, jnp.ones(4))
        pairs = zip(cotangents, results, strict=True)
        return pullback(tuple(x.reshape(y.shape).astype(y.dtype) for x, y in pairs))

    spoiled = gradients(
        *(np.where(is_dead[..., None, None], x.dtype.type("nan"), x) for x in arrays)
    )
    for x, y in zip(spoiled, gradients(*arrays), strict=True):
        assert np.array_equal(x, y) and np.any(x)
    assert not any(np.any(np.asarray(x)[is_dead]) for x in spoiled[:3])
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN, OWN)
def test_float64_sinks_give_the_gradients_of_float32_ones(route):
    arrays = normal(*[(1, 128, 2, 64)] * 3)
    arrays[1] += arrays[1][0, 0] * 3

    def train(dtype):
        return jax.jit(
            with_gradients(functools.partial(route.attention, sinks=np.full(2, 4, dtype)))
        )

    with jax.enable_x64(True):
        assert_close(train(np.float64)(*arrays), train(np.float32)(*arrays))
    route.assert_ran("forward", "backward")


def test_a_cotangent_for_the_residual_costs_no_second_call():
    def loss(x):
        return sum(y.sum() for y in jax_fattn.attention(x, x, x, return_residual=True))

    with stand_in.active():
        text = jax.jit(jax.grad(loss)).lower(abstract(tokens=128)["query"]).as_text()
    assert text.count("hopper_backward") == 1 and "backward_v1" not in text


@pytest.mark.parametrize("size", [8, 72, 80, 96, 200])
def test_no_head_size_that_is_a_multiple_of_8_is_copied(size):
    attend = functools.partial(jax_fattn.attention, implementation="hopper")
    with stand_in.active():
        text = jax.jit(with_gradients(attend)).lower(*abstract(size=size).values()).as_text()
    assert "hopper_backward" in text and "stablehlo.pad" not in text


@pytest.mark.parametrize("is_reproducible", [False, True])
@pytest.mark.parametrize("sizes", [x for x in SIZES if x[0] >= 32], ids=_name)
def test_the_workspace_is_no_larger_than_cudnns(sizes, is_reproducible):
    """That has a float32 dquery and delta, and a dkey and a dvalue for each head of a group."""
    for rows, q_len, kv_len, heads, group in [
        (2, 8192, 8192, 8, 4),
        (64, 1024, 1024, 12, 1),
        (3, 197, 197, 12, 1),
        (1, 32768, 512, 24, 1),
        (4, 256, 4096, 8, 1),
        (1, 2**20, 2**20, 1, 1),
    ]:
        shapes = [(q_len, heads * group, sizes[0]), *((kv_len, heads, size) for size in sizes)]
        operands = Operands(*(jax.ShapeDtypeStruct((rows, *x), jnp.bfloat16) for x in shapes))
        for_each_head = q_len * (4 * sizes[0] + 4) + (group > 1) * kv_len * 2 * sum(sizes)
        options = Options(1.0, reproducible=is_reproducible)
        ours = workspace_bytes(NativeRequest(operands, options, stand_in.H100, Site(1, False)))
        assert ours <= rows * heads * group * for_each_head


@pytest.mark.parametrize("sizes", [(64, 40), (512, 512)], ids=str)
@on(HOPPER_STAND_IN, HOPPER)
def test_few_causal_tiles_get_copies_of_their_heads(sizes, route, monkeypatch):
    monkeypatch.setattr(repeated_heads, "_CACHED_BYTES", 0)
    monkeypatch.setattr(repeated_heads, "_LEAST_KEYS", 0)
    lengths = (700, 700) if route.needs_gpu else (40, 40)
    case = Case("", (1,), lengths, (6, 2), sizes, causal=True, bias=(6, 1, lengths[1]), sinks=True)
    case.check(route)
    found = jax_fattn.explain(**case.inputs()[0], is_causal=True, device="H100")
    assert "the backward has 3 copies of each key/value head" in found.rewrites
