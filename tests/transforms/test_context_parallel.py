import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_fattn
from benchmarks.suites.ranks import STRATEGIES, documents
from jax_fattn._problem import Options
from jax_fattn._transforms import dealing, ring_schedules
from jax_fattn._transforms.marks import marking
from tests.support.context_parallel import check_over_ranks
from tests.support.helpers import (
    assert_close,
    count_ops,
    mesh_of,
    normal,
    unless_jax_gathers,
    with_gradients,
)
from tests.support.problems import Case, packing
from tests.support.routes import (
    BLOCKWISE,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    STAND_IN,
    gpu_routes,
    on,
    stand_ins,
)

SHAPE = {"heads": (4, 2), "sizes": (32, 16), "lengths": (96, 96)}
ODD = SHAPE | {"lengths": (92, 92)}
RING = [
    Case("full", **SHAPE | {"lengths": (64, 96)}, scale=0.3),
    Case("causal", **SHAPE, causal=True),
    Case("causal, odd share", **ODD, causal=True),
    Case("causal, one token each", **SHAPE | {"lengths": (4, 4)}, causal=True),
    Case("short window", **SHAPE, causal=True, window=(5, 0), cap=3.0),
    Case("window of a share", **SHAPE, window=(24, 23)),
    Case("long window", **ODD, window=(50, 30)),
    Case("window open to the left", **SHAPE, window=(None, 1)),
]
IDS = packing([30, 1, 60], [96], tokens=96)
ANY_STRATEGY = [
    Case("packed", **SHAPE, ids=IDS, sinks=True),
    Case("packed, causal", **ODD | {"heads": (7, 1)}, ids=IDS[:, :92], causal=True, cap=3.0),
    Case("packed, short window", **SHAPE | {"heads": (3, 3)}, ids=IDS, window=(4, 1), sinks=True),
    Case(
        "packed, one token each", **SHAPE | {"lengths": (4, 4)}, ids=[[0, 0, 1, 1], [2, -1, 2, 2]]
    ),
    Case(
        "causal window, sinks",
        **SHAPE | {"heads": (10, 2)},
        causal=True,
        window=(40, 0),
        sinks=True,
    ),
    Case("causal, more keys", **SHAPE | {"lengths": (44, 100)}, causal=True),
]
DROPOUT = Case("dropout", **SHAPE | {"heads": (6, 2)}, dropout=0.2, causal=True)
# Whole rows of it are beyond cuDNN.
OFF_THE_DIAGONAL = Case("window off the diagonal", **ODD | {"heads": (1, 1)}, window=(30, -3))
EVERY_CASE = [
    *(("ring", case) for case in (*RING, *ANY_STRATEGY, OFF_THE_DIAGONAL)),
    *(("all_gather", case) for case in (*RING, *ANY_STRATEGY, OFF_THE_DIAGONAL, DROPOUT)),
    *(("all_to_all", case) for case in (*ANY_STRATEGY, DROPOUT)),
]
# As a new user would try it.
QWEN = Case(
    "28/4",
    (1,),
    (320, 320),
    (28, 4),
    (8, 8),
    ids=packing([70, 1, 200, 40], tokens=320),
    causal=True,
    sinks=True,
)


def shard_mapped(function, spec=P(None, "tokens"), **options):  # noqa: B008
    return jax.shard_map(function, in_specs=(spec, P()), out_specs=spec, **options)


@pytest.mark.parametrize(("strategy", "case"), EVERY_CASE, ids=str)
@stand_ins
def test_equals_plain_attention(route, strategy, case):
    check_over_ranks(case, strategy, route, functools.partial(shard_mapped, mesh=mesh_of(tokens=4)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN)
def test_packed_documents_with_28_heads_on_8_ranks(route, strategy):
    check_over_ranks(QWEN, strategy, route, functools.partial(shard_mapped, mesh=mesh_of(tokens=8)))


@pytest.mark.parametrize(("ranks", "case"), [(2, RING[1]), (3, RING[1]), (8, RING[5])], ids=str)
@on(PLAIN, BLOCKWISE)
def test_other_rings_and_routes(route, ranks, case):
    over_ranks = functools.partial(shard_mapped, mesh=mesh_of(tokens=ranks), check_vma=ranks != 3)
    check_over_ranks(case, "ring", route, over_ranks)


@pytest.mark.parametrize(("strategy", "case"), EVERY_CASE, ids=str)
@gpu_routes
def test_ranks_as_a_mapped_axis(route, strategy, case):
    def over_ranks(function):
        def call(by_token, shared):
            shares = {n: x.reshape(len(x), 4, -1, *x.shape[2:]) for n, x in by_token.items()}
            out = jax.vmap(function, (1, None), 1, axis_name="tokens")(shares, shared)
            return out.reshape(len(out), -1, *out.shape[3:])

        return call

    check_over_ranks(case, strategy, route, over_ranks)


@pytest.mark.parametrize("strategy", STRATEGIES)
@on(OWN)
def test_ranks_with_large_heads(route, strategy):
    case = Case("", **SHAPE | {"sizes": (512, 512)}, ids=IDS, causal=True, sinks=True)
    test_ranks_as_a_mapped_axis(route, strategy, case)


@pytest.mark.parametrize(
    ("strategy", "case"),
    [("ring", RING[2]), ("ring", OFF_THE_DIAGONAL), *((x, ANY_STRATEGY[0]) for x in STRATEGIES)],
    ids=str,
)
@stand_ins
def test_ranks_as_a_mapped_axis_without_a_gpu(route, strategy, case):
    test_ranks_as_a_mapped_axis(route, strategy, case)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["full", "auto partial", "explicit partial"])
@stand_ins
def test_beside_batch_and_head_sharding(route, strategy, kind):
    arrays = normal((2, 32, 8, 16), (2, 32, 4, 16), (2, 32, 4, 8))
    spec = P("batch", "tokens", "heads")
    options = {"axis_name": "tokens", "strategy": strategy, "is_causal": True}
    options["implementation"] = route.implementation
    attend = functools.partial(jax_fattn.context_parallel_attention, **options)
    manual = {"in_specs": spec, "out_specs": spec}
    if kind != "full":
        manual = {
            "in_specs": P(None, "tokens"),
            "out_specs": P(None, "tokens"),
            "axis_names": {"tokens"},
        }

    def train(attend, *arrays):
        out, pullback = jax.vjp(attend, *arrays)
        return out, pullback(out)

    plain = functools.partial(jax_fattn.attention, is_causal=True, implementation="xla")
    expected = train(plain, *arrays)
    axis_type = AxisType.Explicit if "explicit" in kind else AxisType.Auto
    with jax.set_mesh(mesh_of(axis_type, batch=2, tokens=2, heads=2)):
        placed = jax.device_put(arrays, spec)
        step = jax.jit(functools.partial(train, jax.shard_map(attend, **manual)))
        compiled = step.lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    counts = count_ops(compiled, "all-gather", "all-to-all")
    assert (counts["all-to-all"] > 0) == (strategy == "all_to_all")
    # XLA gathers the operand of any lax.all_to_all over the axes that shard_map does not name.
    if strategy == "ring" or kind == "full":
        with unless_jax_gathers(kind):
            assert counts["all-gather"] == (2 if strategy == "all_gather" else 0)
    assert all("batch=1 " in plan for plan in route.plans())


def pairs_computed(ranks, tokens, left, right):
    """For each rank: the pairs that its blocks leave visible."""

    def block(queries, keys, limits):
        queries, keys, (options, kv_length, *_) = queries.arrays, keys.arrays, limits
        i, j = np.ogrid[: queries.shape[-3], : keys.shape[-3]]
        sides = (np.inf if side is None else side for side in (options.left, options.right))
        visible = (i - j <= next(sides)) & (j - i <= next(sides))
        pairs = (visible & (j < (np.inf if kv_length is None else kv_length))).sum()
        # Totals go home with their tokens, so each rank counts in a feature of its own.
        mine = jax.nn.one_hot(jax.lax.axis_index("tokens"), ranks)[None, None]
        return jnp.zeros_like(queries) + mine * pairs / len(queries), None

    def sweep(x):
        direction, options = ring_schedules.Pass(block, jnp.add), Options(1.0, left, right)
        share = ring_schedules.Share(x, None)
        return ring_schedules.sweep(direction, share, share, options, "tokens")[0]

    totals = jax.vmap(sweep, axis_name="tokens")(jnp.zeros((ranks, tokens, 1, ranks)))
    return np.asarray(totals).sum((0, 1, 2))


@pytest.mark.parametrize("ranks", [2, 5, 8])
def test_causal_work_is_balanced_and_none_is_wasted(ranks):
    pairs, total = pairs_computed(ranks, 16, None, 0), ranks * 16
    assert pairs.sum() == total * (total + 1) / 2
    assert pairs.max() == pairs.min()


@pytest.mark.parametrize("kind", ["lognormal", "skewed", "short"])
def test_stripes_even_out_packed_documents(kind):
    ranks, tokens = 8, 131072
    positions = jax.vmap(
        lambda _: dealing.Stripes("tokens", tokens // ranks).positions(), axis_name="tokens"
    )(jnp.zeros(ranks))
    assert np.array_equal(np.sort(positions, None), np.arange(tokens))
    for seed in range(10):
        ids = documents(kind, tokens, seed)[0]
        keys_seen = np.arange(tokens) - np.searchsorted(ids, ids) + 1
        pairs = keys_seen[np.asarray(positions)].sum(1)
        assert pairs.max() < 1.15 * pairs.mean()


@on(STAND_IN)
def test_cudnn_gets_no_mask_for_gathered_causal_keys(route):
    check_over_ranks(
        RING[1], "all_gather", route, functools.partial(shard_mapped, mesh=mesh_of(tokens=4))
    )
    assert all("queries=12 " in plan and "bias" not in plan for plan in route.plans())


def lower_ring(ranks, tokens, **options):
    attend = functools.partial(jax_fattn.context_parallel_attention, axis_name="tokens", **options)
    spec, mesh = P(None, "tokens"), mesh_of(tokens=ranks)
    x = jax.ShapeDtypeStruct(
        (1, ranks * tokens, 2, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec)
    )
    ring = jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(jax.value_and_grad(lambda *x: ring(*x).sum(), (0, 1, 2))).lower(x, x, x)


@on(STAND_IN)
def test_a_window_fetches_only_the_keys_that_it_reaches(route):
    text = lower_ring(8, 256, is_causal=True, local_window_size=(40, 0)).as_text()
    sent = re.findall(r"collective_permute.*-> tensor<1x(\d+)x", text)
    assert sent == ["40"] * 6  # Key and value in each direction, and their gradients.


@on(STAND_IN)
def test_memory_follows_the_share_of_a_rank(route):
    def temporary_bytes(ranks, tokens):
        return (
            lower_ring(ranks, tokens, is_causal=True).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporary_bytes(8, 4096) < 1.1 * temporary_bytes(4, 4096)
    assert temporary_bytes(4, 16384) < 4.1 * temporary_bytes(4, 4096)


def test_no_transfer_in_the_loop_waits_for_a_kernel():
    def ring(x):
        return jax_fattn.context_parallel_attention(x, x, x, axis_name="tokens", is_causal=True)

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            inner = list(jax.extend.core.jaxprs_in_params(equation.params))
            yield from inner if equation.primitive.name == "scan" else ()
            for nested in inner:
                yield from loops(nested)

    train = jax.make_jaxpr(with_gradients(ring), axis_env=[("tokens", 4)])
    with marking(object()):  # The program then shows the backward's steps.
        bodies = list(loops(train(jnp.zeros((8, 1, 8))).jaxpr))
    assert len(bodies) == 2
    for body in bodies:
        names = [equation.primitive.name for equation in body.eqns]
        assert names.count("ppermute") == 1
        assert "fattn" not in "".join(map(str, body.eqns[: names.index("ppermute")]))
        assert "fattn" in str(body)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis_name": "other"}, "axis_name 'other'.*shard_map"),
        ({"strategy": "star"}, "strategy must be"),
        ({"dropout_rate": 0.1, "dropout_rng": np.uint32([0, 1])}, "no dropout_rate.*all_gather"),
        ({"segment_ids": np.zeros(32, int)}, r"segment_ids has shape \(32,\)"),
    ],
)
def test_wrong_calls(options, message):
    def attend(x):
        return jax_fattn.context_parallel_attention(x, x, x, **{"axis_name": "tokens"} | options)

    with pytest.raises(ValueError, match=message):
        jax.vmap(attend, axis_name="tokens")(jnp.zeros((4, 8, 2, 8)))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_wide_segment_ids_mean_the_same_on_all_ranks(strategy):
    (x,) = normal((1, 16, 2, 8))
    ids = jnp.uint32(np.repeat([9, 2**31, 5], [5, 6, 5]))[None]

    def attend(x, ids):
        options = {"axis_name": "tokens", "strategy": strategy, "segment_ids": ids}
        return jax_fattn.context_parallel_attention(x, x, x, **options)

    spec = P(None, "tokens")
    out = jax.jit(jax.shard_map(attend, mesh=mesh_of(tokens=2), in_specs=spec, out_specs=spec))(
        x, ids
    )
    assert_close(out, jax_fattn.attention(x, x, x, segment_ids=ids))


def test_the_ring_refuses_axes_out_of_the_mesh_order():
    attend = functools.partial(jax_fattn.context_parallel_attention, axis_name=("b", "a"))
    spec = P(None, ("b", "a"))
    with pytest.raises(ValueError, match="mesh's order"):
        jax.shard_map(attend, mesh=mesh_of(a=2, b=2), in_specs=spec, out_specs=spec)(
            *normal(*[(1, 8, 1, 8)] * 3)
        )
