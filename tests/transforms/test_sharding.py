"""On eight host devices, through the custom call that a GPU gets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jax_fattn
from tests.support.cases import GQA
from tests.support.helpers import (
    assert_close,
    count_ops,
    normal,
    unless_jax_gathers,
    with_gradients,
)
from tests.support.problems import Case, packing
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, PLAIN, STAND_IN, on, stand_ins
from tests.support.server_steps import ServerStep

SMALL = {"batch": (8,), "lengths": (32, 32), "heads": (8, 4), "sizes": (16, 8)}
IDS = packing(*np.random.default_rng(0).integers(0, 11, (8, 3)), tokens=32)
CASES = [
    Case("causal", **SMALL, causal=True),
    Case("lengths, sinks", **SMALL, q_lengths=range(25, 33), kv_lengths=range(8), sinks=True),
    Case("segment ids", **SMALL, ids=IDS, residual=True, kernel="ragged"),
    Case("dropout, cap", **SMALL, dropout=0.2, cap=3.0),
    Case("shared by rows", **SMALL, bias=(1, 8, 32, 32), mask=(8, 1, 1, 32)),
    Case("shared by heads", **SMALL, bias=(8, 1, 32, 32)),
    Case("causal mask", **SMALL, bias=(1, 1, 1, 32), mask=np.tile(np.tri(32) > 0, (8, 1, 1, 1))),
]
WIDE = SMALL | {"lengths": (80, 1040), "heads": (4, 2), "sizes": (8, 8)}
MASKED = [
    Case("bits", **WIDE, mask=(8, 4, 80, 1040)),
    Case(
        "shared bits, blocks",
        **WIDE,
        mask=(1, 1, 80, 1040),
        blocks=(1, 4, 2, 9),
        block_size=(64, 128),
    ),
    Case(
        "ranges, blocks",
        **WIDE,
        key_ranges=[(IDS[:, :1], np.arange(640).reshape(8, 80))],
        blocks=(8, 1, 2, 21),
        block_size=(50, 50),
    ),
    Case(
        "ids of keys, traced window",
        **WIDE,
        ids=np.arange(640).reshape(8, 80) // 99,
        kv_ids=np.arange(8320).reshape(8, 1040) // 999,
        window=(9, 300),
        traces_window=True,
    ),
]
FEW_QUERIES = Case(
    "few queries",
    **SMALL | {"lengths": (3, 8192), "sizes": (8, 8), "heads": (4, 2)},
    kv_lengths=[8192, 0, 1, 2, 3, 4, 500, 8191],
    causal=True,
    bottom_right=True,
    forward_kernel="queries=1",
)
SKIPPED_TILES = Case("skipped tiles", (4,), (300, 2048), (2, 2), (8, 8), causal=True)
TOKENS = P("batch", None, "heads")


def make_mesh(kind, shape=(4, 2)):
    axis_type = AxisType.Explicit if "explicit" in kind else AxisType.Auto
    return jax.make_mesh(shape, ("batch", "heads"), (axis_type,) * 2, devices=jax.devices("cpu"))


def spec_of(name, x):
    if name in ("bias", "mask", "block_mask"):
        return P(
            *(None if n == 1 else a for n, a in zip(x.shape, ("batch", "heads"), strict=False))
        )
    specs = {"sinks": P("heads"), "dropout_rng": P(), "local_window_size": P()}
    return specs.get(name, TOKENS if x.ndim >= 3 else P("batch"))


def specs_of(named, axes=("batch", "heads")):
    def within_axes(name, x):
        return P(*(axis if axis in axes else None for axis in spec_of(name, x)))

    return {
        name: jax.tree.map(functools.partial(within_axes, name), x) for name, x in named.items()
    }


class Sharded:
    """A case whose `attend` runs inside shard_map over `axes`, if there are any."""

    def __init__(self, case, axes):
        self.case, self.axes = case, axes
        self.residual, self.max_logits = case.residual, case.max_logits

    def attend(self, arrays, data, implementation):
        attend = functools.partial(self.case.attend, implementation=implementation)
        if not self.axes:
            return attend(arrays, data)
        specs = specs_of(arrays, self.axes), specs_of(data, self.axes)
        out = specs[0]["query"]
        return jax.shard_map(attend, in_specs=specs, out_specs=(out, out), axis_names=self.axes)(
            arrays, data
        )

    results, train = Case.results, Case.train


def check(case, route, kind, mesh, respec=lambda specs: specs):
    """Checks the values, and gives the compiled step, its inputs and its results."""
    axes = {"full": {"batch", "heads"}, "partial": {"batch"}}.get(kind.split()[-1], set())
    arrays, data, cotangents = case.inputs()
    specs = respec([specs_of(arrays), specs_of(data), (TOKENS, TOKENS if case.residual else None)])
    with jax.set_mesh(mesh):
        placed = jax.device_put([arrays, data, cotangents], specs)
        step = jax.jit(lambda *x: Sharded(case, axes).train(*x, route.implementation))
        compiled = step.lower(*placed).compile()
        case.compare(
            lambda x: compiled(jax.device_put(x, specs[0]), *placed[1:]), arrays, data, cotangents
        )
        route.assert_ran("forward", "backward")
        # A step that is still running would add its plans to those of the next test.
        return compiled, placed[0], jax.block_until_ready(compiled(*placed))


KINDS = ["auto", "explicit", "auto full", "auto partial", "explicit partial"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES, ids=str)
@stand_ins
def test_batch_and_heads_need_no_gather(route, case, kind):
    compiled, arrays, results = check(case, route, kind, make_mesh(kind))
    with unless_jax_gathers(kind):
        assert not any(
            count_ops(compiled, "all-gather", "all-to-all", "collective-permute").values()
        )
        for name, x in {"out": arrays["query"], **{f"d{n}": x for n, x in arrays.items()}}.items():
            assert results[name].sharding.is_equivalent_to(x.sharding, x.ndim), name
            if "explicit" in kind:
                assert jax.typeof(results[name]).sharding == jax.typeof(x).sharding, name
        case.assert_kernels(route)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", MASKED, ids=str)
@on(HOPPER_STAND_IN)
def test_masks_need_no_gather(route, case, kind):
    test_batch_and_heads_need_no_gather(route, case, kind)


@pytest.mark.parametrize("kind", ["auto", "explicit partial"])
@pytest.mark.parametrize("case", MASKED[2:], ids=str)
@on(BLOCKWISE, STAND_IN)
def test_masks_need_no_gather_on_other_engines(route, case, kind):
    test_the_xla_route_needs_no_gather(route, case, kind)


@pytest.mark.parametrize("kind", ["auto", "explicit partial"])
@on(STAND_IN)
def test_packed_queries_need_no_gather(route, kind):
    test_batch_and_heads_need_no_gather(route, FEW_QUERIES, kind)


@pytest.mark.parametrize("kind", ["auto", "explicit partial"])
@on(BLOCKWISE)
def test_skipping_tiles_needs_no_gather(route, kind):
    test_the_xla_route_needs_no_gather(route, SKIPPED_TILES, kind)


@pytest.mark.parametrize("kind", ["auto", "explicit", "auto full", "explicit partial"])
@pytest.mark.parametrize("case", CASES[2:5], ids=str)
@on(BLOCKWISE)
def test_the_xla_route_needs_no_gather(route, case, kind):
    compiled, _, _ = check(case, route, kind, make_mesh(kind))
    with unless_jax_gathers(kind):
        assert not any(count_ops(compiled, "all-gather", "all-to-all").values())


@pytest.mark.parametrize("kind", ["auto", "explicit", "auto full", "explicit partial"])
@on(PLAIN)
def test_the_derivative_by_jax_needs_no_gather(route, kind):
    options = {"ids": IDS, "dropout": 0.2, "bias": (1, 8, 32, 32), "residual": True}
    test_the_xla_route_needs_no_gather(route, Case("all", **SMALL, **options), kind)


def replace_specs(**changes):
    return lambda specs: [specs[0] | changes, *specs[1:]]


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@on(STAND_IN)
def test_fewer_key_heads_than_shards(route, kind):
    case = Case("few", **SMALL | {"heads": (8, 2)}, bias=(1, 1, 32, 32), dropout=0.1)
    check(
        case, route, kind, make_mesh(kind, (2, 4)), replace_specs(key=P("batch"), value=P("batch"))
    )


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@stand_ins
def test_a_sharded_sequence(route, kind):
    def respec(specs):
        tokens = P("batch", "heads")
        return [dict.fromkeys(specs[0], tokens), specs[1], (tokens, None)]

    check(CASES[0], route, kind, make_mesh(kind), respec)


@pytest.mark.parametrize("case", [CASES[1], CASES[3], CASES[4]], ids=str)
@stand_ins
def test_a_cotangent_sharded_unlike_the_output(route, case):
    check(
        case,
        route,
        "auto",
        make_mesh("auto"),
        lambda s: [*s[:2], (P("heads", None, "batch"), None)],
    )


@stand_ins
def test_a_batch_that_the_shards_do_not_divide(route):
    arrays = normal(*[(6, 32, 2, 16)] * 3, (1, 2, 32, 32))
    rows = NamedSharding(make_mesh("auto"), P("batch"))

    def constrained(query, *rest):
        return route.attention(jax.lax.with_sharding_constraint(query, rows), *rest)

    expected = with_gradients(functools.partial(jax_fattn.attention, implementation="xla"))(*arrays)
    assert_close(jax.jit(with_gradients(constrained))(*arrays), expected)
    route.assert_ran("forward", "backward")


@stand_ins
def test_one_row_one_head_and_one_query_on_each_shard(route):
    check(Case("ones", (4,), (1, 40), (2, 2)), route, "auto", make_mesh("auto"))
    assert all("batch=1 heads=1/1" in plan for plan in route.plans())


@pytest.mark.parametrize("kind", KINDS)
@on(STAND_IN)
def test_shards_have_dropout_masks_of_their_own(route, kind):
    case = Case("masks", (8,), (32, 32), GQA, (16, 32), dropout=0.5)
    arrays, data, _ = case.inputs()
    arrays["query"] *= 0
    arrays["value"] = np.broadcast_to(np.eye(32, dtype=case.dtype)[:, None], arrays["value"].shape)
    axes = {"full": {"batch", "heads"}, "partial": {"batch"}}.get(kind.split()[-1], set())
    with jax.set_mesh(make_mesh(kind)):
        attend = jax.jit(lambda *x: Sharded(case, axes).attend(*x, "cudnn")[0])
        out = np.asarray(attend(jax.device_put(arrays, specs_of(arrays)), data))
    correlations = np.corrcoef((out != 0).swapaxes(1, 2).reshape(32, -1)) - np.eye(32)
    assert np.abs(correlations).max() < 0.16  # Five standard deviations.


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("call", ["vmap", "ragged", "paged"])
@on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN)
def test_other_calls_need_no_gather(route, call, kind):
    arrays = normal(*[(4, 32, 4, 16)] * 3)
    spec = {"vmap": TOKENS, "ragged": P(None, None, "heads"), "paged": P(None, None, "heads")}[call]

    def attend(implementation, *arrays):
        options = {"implementation": implementation}
        if call == "paged":
            return jax_fattn.paged_attention(*arrays, [[3], [1], [0], [2]], [32] * 4, **options)
        if call == "ragged":
            one = functools.partial(jax_fattn.ragged_attention, cu_seqlens_q=[0, 9, 30], **options)
            function = lambda *x: one(*(a[0] for a in x))  # noqa: E731
        else:
            function = jax.vmap(functools.partial(jax_fattn.attention, is_causal=True, **options))
        out, pullback = jax.vjp(function, *arrays)
        return out, pullback(out)

    expected = attend("xla", *arrays)
    with jax.set_mesh(make_mesh(kind)):
        placed = jax.device_put(arrays, spec)
        compiled = jax.jit(functools.partial(attend, route.implementation)).lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    assert not any(count_ops(compiled, "all-gather", "all-to-all").values())
    assert all("heads=2/2" in plan for plan in route.plans())


SERVED = [(3, 600), (1, 40), (0, 0), (2, 333)] * 2
EVERY_OPTION = {"heads": (8, 4), "sizes": (16, 16), "window": (99, 0), "sinks": True}
FP8 = {"stored": jnp.float8_e4m3fn, "traces_window": True}


@pytest.mark.parametrize(
    "step",
    [
        ServerStep("flat", SERVED, **EVERY_OPTION),
        ServerStep("flat, FP8", SERVED, **EVERY_OPTION, **FP8, drafts=2, reproducible=True),
        ServerStep("padded", SERVED, "padded", **EVERY_OPTION, shares_pool=True),
        ServerStep("padded, FP8", SERVED, "padded", **EVERY_OPTION, **FP8, drafts=3),
        ServerStep("dense, FP8", SERVED, "dense", **EVERY_OPTION, **FP8),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN)
def test_a_server_step_needs_no_gather(route, step, kind):
    if route is STAND_IN and not step.fits_cudnn:
        pytest.skip("cuDNN does not take it")
    # XLA's partitioner splits a custom call's operands alike, and a pool has no rows to split.
    is_split = step.form == "dense" or kind == "explicit" or not route.is_fused
    rows = "batch" if is_split and step.form != "flat" else None
    specs = {"query": P(None, "heads") if step.form == "flat" else P(rows, None, "heads")}
    specs |= dict.fromkeys(("key_pages", "value_pages"), P(None, None, "heads"))
    specs |= dict.fromkeys(("key", "value"), TOKENS) | {"sinks": P("heads")}
    specs |= dict.fromkeys(("descale", "local_window_size"), P())
    traced = step.arguments(step.draw(), unseen=0.0)
    expected = jax.jit(step.attend, static_argnums=1)(traced, "xla")[0]
    with jax.set_mesh(make_mesh(kind)):
        placed = {name: jax.device_put(x, specs.get(name, P(rows))) for name, x in traced.items()}
        compiled = jax.jit(lambda x: step.attend(x, route.implementation)).lower(placed).compile()
        assert_close(compiled(placed)[0], expected)
    assert not any(count_ops(compiled, "all-gather", "all-to-all").values())
    assert all("heads=4/2" in plan for plan in route.plans())
    assert not (rows and route.is_own) or all("batch=2" in plan for plan in route.plans())


def test_flat_queries_beside_a_table_that_is_sharded():
    query, pool = normal((6, 4, 16), (4, 16, 2, 16))
    attend = functools.partial(jax_fattn.paged_attention, cu_seqlens_q=[0, 1, 1, 4, 6])
    rows = np.arange(4)[:, None], np.arange(4) + 9
    expected = attend(query, pool, pool, *rows)
    with jax.set_mesh(make_mesh("explicit")):
        assert_close(
            jax.jit(attend)(query, pool, pool, *jax.device_put(rows, P("batch"))), expected
        )


@on(BLOCKWISE, HOPPER_STAND_IN)
def test_replicas_with_pools_and_flat_queries_of_their_own(route):
    query, pool = normal((4 * 6, 4, 16), (4 * 3, 16, 2, 16))
    table, lengths = np.tile([[2, 0], [1, -1]], (4, 1)), np.arange(8) + np.tile([20, 6], 4)
    bounds = np.array([0, 1, 6, 0, 0, 2, 0, 6, 6, 0, 3, 4])

    def attend(implementation, query, pool, table, lengths, bounds):
        options = {"cu_seqlens_q": bounds, "implementation": implementation}
        return jax_fattn.paged_attention(query, pool, pool, table, lengths, **options)

    arrays = query, pool, table, lengths, bounds
    shares = zip(*(np.split(x, 4) for x in arrays), strict=True)
    expected = np.concatenate([attend("xla", *share) for share in shares])
    specs = P("batch", "heads"), TOKENS, *[P("batch")] * 3
    with jax.set_mesh(make_mesh("auto")):
        local = functools.partial(attend, route.implementation)
        sharded = jax.jit(jax.shard_map(local, in_specs=specs, out_specs=specs[0]))
        compiled = sharded.lower(*(placed := jax.device_put(arrays, specs))).compile()
        assert_close(compiled(*placed), expected)
    assert not any(count_ops(compiled, "all-gather", "all-to-all").values())


def test_wide_segment_ids_with_a_sharded_sequence():
    (x,), ids = normal((8, 32, 2, 16)), IDS.astype(np.uint32)
    expected = jax_fattn.attention(x, x, x, segment_ids=ids)
    with jax.set_mesh(make_mesh("explicit")):
        x, ids = jax.device_put((x, ids), P("batch", "heads"))
        assert_close(jax_fattn.attention(x, x, x, segment_ids=ids), expected)


@on(BLOCKWISE, HOPPER_STAND_IN)
def test_sharded_windows_and_wide_ids_beside_shared_ones(route):
    def attend(x, ids, left):
        options = {"segment_ids": ids, "kv_segment_ids": jnp.uint32(IDS[0])}
        return route.attention(x, x, x, local_window_size=(left, None), **options)

    arrays = *normal((8, 32, 2, 16)), IDS.astype(np.uint32), np.arange(8).reshape(8, 1, 1, 1)
    expected = jax.jit(attend)(*arrays)
    with jax.set_mesh(make_mesh("explicit")):
        assert_close(jax.jit(attend)(*jax.device_put(arrays, P("batch"))), expected)


@pytest.mark.parametrize("kind", ["auto", "explicit", "auto partial"])
@on(BLOCKWISE)
def test_the_loop_of_the_xla_route_needs_no_gather(route, kind):
    case = Case(
        "loop", (4,), (300, 64), (2, 2), (8, 8), bias=(1, 2, 1, 64), kv_lengths=[9, 60, 64, 0]
    )
    compiled, _, _ = check(case, route, kind, make_mesh(kind))
    assert not any(count_ops(compiled, "all-gather", "all-to-all").values())
