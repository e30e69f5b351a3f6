"""Our own forward: hard problems, each of its tilings, and its promises."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_fattn
from jax_fattn._engines.hopper.forward_tilings import tilings
from jax_fattn._engines.native.config import Config
from tests.support import stand_in
from tests.support.helpers import abstract, count_ops, normal
from tests.support.problems import Case, packing
from tests.support.routes import HOPPER, HOPPER_STAND_IN, OWN, on, tuned

pytestmark = pytest.mark.usefixtures("kernels_of_long_rows")


def rising_logits(arrays):
    """Each tile of keys is far above the last, which the softmax's fast path must notice."""
    arrays["query"][..., 0] = 8
    arrays["key"][..., 0] = np.arange(arrays["key"].shape[-3])[:, None] / 2


def falling_logits(arrays):
    rising_logits(arrays)
    arrays["query"][..., 0] *= -1


def late_peaks(arrays):
    """A few queries, in some warps only, meet a key that is 5 to 40 above all before it."""
    arrays["key"][..., 0] = 0
    arrays["key"][..., 300::97, :, 0] = 16
    arrays["query"][..., 0] = 0
    arrays["query"][..., ::23, :, 0] = np.linspace(2.5, 20, 18)[:, None]


LONG = {"lengths": (400, 700), "heads": (3, 1)}
RUNS = np.arange(4100) // 3
HARD = [
    *(
        Case(f"window {window}", lengths=(300, 333), window=window, **options)
        for window, options in [
            ((9, -1), {}),
            ((-70, 200), {"bottom_right": True, "kv_lengths": [333, 90]}),
            ((None, -140), {"sinks": True}),
            ((-200, None), {"max_logits": True}),
            ((3, -9), {}),
            ((2**30, -(2**30)), {}),
        ]
    ),
    *(
        Case(f"{edit.__name__} {dtype.dtype}", **LONG, edit=edit, dtype=dtype)
        for edit in (rising_logits, falling_logits, late_peaks)
        for dtype in (jnp.bfloat16, jnp.float16)
    ),
    Case("ids that fall", lengths=(300, 300), ids=np.tile(999 - np.arange(300) // 7, (2, 1))),
    Case("ids around padding", lengths=(300, 300), ids=[[5] * 99 + [-1] * 101 + [5] * 100] * 2),
    Case("ids that are all padding", lengths=(70, 70), ids=[[-1] * 70, [-2, -3] * 35]),
]
LARGE = [
    Case(name, (1,), (4100, 4100), (1, 1), (8, 8), ids=[ids], max_segments=most, causal=True)
    for name, ids, most in [
        ("more runs than threads", RUNS, 1400),
        ("more spans than fit", RUNS, 40),
        (
            "short runs beside long ones",
            np.cumsum(np.random.default_rng(0).random(4100) < 0.04),
            None,
        ),
        ("short runs between padding", np.where(RUNS % 50 < 2, -1, RUNS), None),
        ("an id returns at once", np.where(RUNS == 1202, 1200, RUNS), None),
        ("shuffled runs", np.random.default_rng(0).permutation(1367)[RUNS] << 20, 1367),
        ("one id returns", np.where(RUNS == 1200, 17, RUNS), 1400),
    ]
]


@pytest.mark.parametrize("case", HARD, ids=str)
@on(HOPPER_STAND_IN)
def test_the_lowering_of_hard_forwards(case, route):
    case.check_forward(route)


@pytest.mark.parametrize("problem", HARD + LARGE, ids=str)
@on(OWN)
def test_hard_forwards(problem, route):
    problem.check_forward(route)


SIZES = [(8, 24), (40, 40), (64, 64), (72, 72), (96, 96), (104, 112), (128, 128), (128, 56)]
SIZES += [(136, 160), (192, 128), (192, 192), (32, 256), (256, 16), (216, 200), (256, 256)]
NARROWED = [
    (
        (size, size),
        dataclasses.replace(list(tilings(Config("bfloat16", size, size)))[which], key_tile=keys),
    )
    for size, which, keys in [(64, 0, 16), (64, 2, 112), (128, 0, 48), (128, 3, 32), (256, 0, 48)]
]
IDS = np.stack([packing([230, 1, 70, 65], tokens=400)[0], np.arange(400) // 45 % 3])
LAYOUTS = [
    # More items than workers, so blocks go on from one to the next.
    Case("dense", (12,), (260, 330), (6, 3), causal=True, bottom_right=True, dtype=jnp.float16),
    Case("padded", (3,), (300, 420), (3, 3), q_lengths=[300, 0, 77], kv_lengths=[385, 9, 420]),
    Case(
        "packed",
        (2,),
        (400, 400),
        (4, 1),
        ids=IDS,
        window=(150, 20),
        cap=3.0,
        sinks=True,
        max_logits=True,
    ),
]


@pytest.mark.parametrize(
    ("sizes", "tiling"),
    [(sizes, x) for sizes in SIZES for x in tilings(Config("bfloat16", *sizes))] + NARROWED,
    ids=lambda x: "-".join(map(str, x if isinstance(x, tuple) else dataclasses.astuple(x))),
)
@on(HOPPER)
def test_every_tiling(sizes, tiling, route):
    with tuned(tiling):
        for layout in LAYOUTS:
            dataclasses.replace(layout, sizes=sizes).check_forward(route)


@pytest.mark.parametrize(("keys", "tile"), [(1, 16), (77, 80), (197, 112), (4096, 128)])
def test_a_large_call_has_tiles_that_fit_its_keys(keys, tile):
    arrays = abstract(rows=256, tokens=keys) | {"query": abstract(256, 384)["query"]}
    with stand_in.active(), tuned(first="hopper"):
        text = jax.jit(jax_fattn.attention).lower(**arrays).as_text()
    assert f"#define KEY_TILE {tile}\\0A" in text


@pytest.mark.parametrize("layout", ["padded", "ragged", "packed"])
@on(HOPPER_STAND_IN, OWN)
def test_nan_past_the_lengths_changes_no_bit(layout, route):
    query, key, value = normal((3, 200, 4, 72), *[(3, 200, 2, 72)] * 2)
    lengths = np.array([131, 0, 64])
    is_dead = np.arange(200) >= (lengths if layout != "ragged" else np.array([200, 77, 0]))[:, None]

    @jax.jit
    def attend(*arrays):
        options = {
            "implementation": route.implementation,
            "return_residual": True,
            "return_max_logits": True,
        }
        if layout == "ragged":
            flat = (x.reshape(600, -1, 72) for x in arrays)
            return jax_fattn.ragged_attention(*flat, [0, 9, 9, 277], **options)
        ids = np.arange(200) // 50 % np.array([[2], [9], [9]]) if layout == "packed" else None
        both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jax_fattn.attention(*arrays, segment_ids=ids, **both, **options)

    spoiled = (
        np.where(is_dead[..., None, None], x.dtype.type("nan"), x) for x in (query, key, value)
    )
    results = attend(*spoiled)
    for x, y in zip(results, attend(query, key, value), strict=True):
        assert np.array_equal(x, y)
    assert not np.any(np.reshape(results[0], query.shape)[is_dead])
    route.assert_ran("forward")


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        (10, {"scale": 1e6}),
        (10, {"scale": 1e8}),
        (1000, {}),
        (0, {"scale": 3e38}),
        (0, {"scale": 8.0, "logits_soft_cap": 2e-38}),
    ],
)
@on(OWN)
def test_equal_logits_weigh_the_same_in_every_tile_at_any_scale(feature, options, route):
    x = np.full((1, 1024, 1, 128), feature, jnp.bfloat16)
    value = np.broadcast_to((np.arange(1024) // 128).astype(x.dtype)[:, None, None], x.shape)
    assert np.all(np.asarray(route.attention(x, x, value, **options)) == 3.5)
    route.assert_ran("forward")


@pytest.mark.parametrize("is_packed", [False, True])
@on(OWN)
def test_the_same_inputs_give_the_same_bits(is_packed, route):
    arrays = jax.device_put(normal((4, 2000, 12, 128), *[(4, 2000, 3, 128)] * 2))
    ids = np.sort(np.random.default_rng(0).integers(0, 20, (4, 2000))) if is_packed else None
    attend = jax.jit(functools.partial(route.attention, segment_ids=ids, is_causal=True))
    first = attend(*arrays)
    assert all(jnp.array_equal(first, attend(*arrays)) for _ in range(30))
    route.assert_ran("forward")


@on(OWN)
def test_a_replayed_graph_follows_the_ids(route):
    (x,) = jax.device_put(normal((2, 200, 4, 24)))

    @functools.partial(jax.jit, static_argnums=2)
    def layers(x, ids, implementation):
        for _ in range(8):
            x = jax_fattn.attention(x, x, x, segment_ids=ids, implementation=implementation)
        return x

    few, many = packing([128], [100, 3], tokens=200), packing([5] * 40, [9], tokens=200)
    all_ids = [few, many, many % 3]
    compiled = layers.lower(x, few, route.implementation).compile()
    assert count_ops(compiled, "conditional") == {"conditional": 0}
    expected = [np.asarray(layers(x, ids, "xla"), np.float32) for ids in all_ids]
    for ids, wanted in list(zip(all_ids, expected, strict=True)) * 10:
        error = np.linalg.norm(np.asarray(compiled(x, ids), np.float32) - wanted)
        assert error < 0.03 * np.linalg.norm(wanted)  # Eight layers round eight times.
    route.assert_ran("forward")
    assert route.launches() < 30 * 8 / 2, "XLA did not replay a CUDA graph"


@pytest.mark.parametrize("spec", [P(), P("x"), P("x", None, "y")])
def test_a_sharded_call_is_recordable_and_has_no_branch(spec):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    x = abstract(rows=8, sharding=jax.NamedSharding(mesh, spec))["query"]
    attend = jax.jit(lambda x, ids: jax_fattn.attention(x, x, x, segment_ids=ids))
    with stand_in.active():
        compiled = attend.lower(x, np.zeros((8, 256), np.int32)).compile()
    assert compiled.as_text().count('target="jax_fattn_recordable_hopper_forward"') == 1
    assert not any(count_ops(compiled, "conditional", "all-gather").values())


@pytest.mark.parametrize(("size", "engine"), [(128, "hopper"), (8, "xla")])
def test_the_limit_on_vectors_is_a_devices_own_where_they_must_be_spread(size, engine):
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    arrays = abstract(2048, 8192, 128, size, sharding=jax.NamedSharding(mesh, P("x")))
    assert jax_fattn.explain(**arrays, device="H100").forward_engine == engine


@pytest.mark.parametrize("size", [8, 72, 80, 96, 200])
def test_no_head_size_that_is_a_multiple_of_8_is_copied(size):
    with stand_in.active():
        text = jax.jit(jax_fattn.attention).lower(**abstract(size=size)).as_text()
    assert "hopper_forward" in text and "stablehlo.pad" not in text
