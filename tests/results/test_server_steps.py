"""One call for a whole continuous batch, in every form and on every route."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.hopper import decode as hopper
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.portable import decode as portable
from jax_fattn._ffi.hardware import named_gpu
from tests.support.helpers import assert_close, normal
from tests.support.routes import (
    BLOCKWISE,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    PORTABLE,
    PORTABLE_STAND_IN,
    every_route,
    on,
    primitive_routes,
)
from tests.support.server_steps import ServerStep

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
MIXED = ((70, 70), (1, 1300), (0, 40), (33, 700), (4, 131), (1, 1), (0, 0), (1, 257))
DECODES = ((1, 2100), (1, 0), (1, 77), (1, 640))
DRAFTS = ((5, 1200), (2, 2), (0, 9), (5, 130))
ALL = {"window": (300, 0), "cap": 4.0, "sinks": True}
MLA = {"heads": (16, 1), "sizes": (576, 512), "shares_pool": True, "page_size": 64}
SHORT = {"page_size": 64, "sizes": (128, 128), "causal": False}
STEPS = [
    ServerStep("mixed", MIXED, sizes=(128, 128)),
    ServerStep("mixed, padded", MIXED, "padded", heads=(7, 1), page_size=48, dtype=jnp.float16),
    ServerStep("mixed, every option", MIXED, **ALL, traces_window=True, drafts=6, page_size=1),
    ServerStep("mixed, not causal", MIXED, heads=(3, 3), causal=False, sizes=(72, 40)),
    ServerStep("mixed, two-sided window", MIXED, causal=False, window=(40, 9), sizes=(32, 96)),
    ServerStep("mixed, reproducible", MIXED, reproducible=True, heads=(4, 2), **ALL),
    ServerStep("more queries than keys", ((40, 7), (3, 0), (90, 64)), sizes=(256, 256)),
    ServerStep("no sequence has a query", ((0, 5), (0, 0))),
    ServerStep("many sequences", ((1, 20), (0, 3), (17, 30)) * 200, sizes=(16, 16)),
    ServerStep("decodes", DECODES, "padded", heads=(16, 1), sizes=(256, 256), sinks=True),
    ServerStep("decodes, wide groups", DECODES, heads=(71, 1), page_size=5),
    ServerStep("decodes, 192/128", DECODES, "padded", heads=(2, 2), sizes=(192, 128), cap=2.0),
    *(
        ServerStep(f"short table, {x}", ((4, 8), (0, 7), (2, 2)), "padded", **SHORT, reproducible=x)
        for x in (False, True)
    ),
    ServerStep("freed pages", ((1, 300),), "padded", window=(64, 0)),
    ServerStep("freed pages, drafts", ((3, 1500), (2, 300)), "padded", window=(64, 0)),
    ServerStep("tree", DRAFTS, "padded", drafts=5, sizes=(128, 128)),
    ServerStep("tree, not causal", DRAFTS, drafts=5, causal=False, **ALL),
    ServerStep("large tree", ((150, 400), (9, 9)), drafts=140, heads=(2, 1)),
    ServerStep("dense", DRAFTS, "dense", sizes=(128, 128)),
    ServerStep("dense, short", ((3, 100), (2, 17)), "dense"),
    ServerStep("dense, window", DECODES, "dense", **ALL, traces_window=True),
    ServerStep("dense, prefill", ((90, 600), (2, 300)), "dense", window=(100, 0)),
    ServerStep("FP8", MIXED, stored=E4M3, sizes=(128, 128)),
    ServerStep("FP8, every option", DRAFTS, stored=E5M2, **ALL, drafts=3, dtype=jnp.float16),
    ServerStep("FP8, decodes", DECODES, "padded", stored=E4M3, sizes=(256, 256), page_size=1),
    ServerStep("FP8, dense", DECODES, "dense", stored=E4M3, sizes=(128, 128), sinks=True),
    ServerStep("FP8, dense prefill", ((90, 600), (2, 300)), "dense", stored=E5M2, sizes=(80, 48)),
    ServerStep("FP8, huge queries", DRAFTS, stored=E4M3, query_size=1e12),
    ServerStep("FP8, tiny queries", DRAFTS, stored=E4M3, query_size=1e-12),
    ServerStep("MLA", DECODES, "padded", **MLA),
    ServerStep("MLA, 128 heads", ((1, 700), (2, 90)), **MLA | {"heads": (128, 1)}, **ALL),
    ServerStep("MLA, FP8", ((3, 700), (1, 90)), **MLA | {"heads": (40, 1)}, stored=E4M3),
    ServerStep("MLA, two pools", ((1, 700), (2, 90)), **MLA | {"shares_pool": False}),
    ServerStep("reproducible, traced", DRAFTS, reproducible=True, **ALL, traces_window=True),
    ServerStep("wide values", MIXED, sizes=(128, 384), cap=3.0, sinks=True, heads=(4, 2)),
    ServerStep("widest keys", ((20, 700), (2, 90)), sizes=(576, 256)),
    ServerStep("widest keys, FP8", ((20, 700), (2, 90)), sizes=(576, 256), stored=E4M3),
    ServerStep("ALiBi", MIXED, alibi=True, heads=(6, 2)),
    ServerStep("ALiBi, not causal", MIXED, alibi=True, causal=False, heads=(2, 2), sizes=(32, 32)),
    ServerStep("ALiBi, FP8, every option", DRAFTS, "padded", alibi=True, stored=E4M3, **ALL),
    ServerStep("ALiBi, MLA", ((1, 700), (2, 90)), **MLA, alibi=True, reproducible=True),
    ServerStep("one small pool", MIXED, shares_pool=True, sizes=(96, 72)),
]


@pytest.mark.parametrize("step", STEPS, ids=str)
@primitive_routes
def test_step(route, step):
    # cuDNN reads whole tiles, so only pages that are not seen at all may hold NaN.
    unseen = 0.0 if route.implementation == "cudnn" else np.nan
    if route.implementation == "cudnn" and not step.fits_cudnn:
        with pytest.raises(
            jax_fattn.UnsupportedError, match=r"reads no pages|not for ragged or paged"
        ):
            step.mismatches("cudnn")
        return
    route.poison()
    assert step.mismatches(route.implementation, unseen) == []
    route.assert_ran("forward")
    if route.is_own and step.name not in ("dense, short", "dense, prefill"):
        assert route.kernels()[route.decoding_kernel]


@pytest.mark.parametrize(
    "step",
    [
        ServerStep("long", ((1, 70000), (3, 9000)), heads=(4, 1), sizes=(128, 128), sinks=True),
        ServerStep("long, FP8", ((1, 300000),), "padded", heads=(2, 1), stored=E4M3),
        ServerStep("long, MLA", ((1, 40000),), **MLA | {"heads": (4, 1)}),
        ServerStep("long, chunk", ((130, 9000), (1, 5000)), heads=(4, 2), sizes=(128, 128)),
        ServerStep("long, reproducible", ((1, 40000), (4, 9000)), heads=(2, 2), reproducible=True),
        ServerStep("long queue", ((1, 600), (2, 40), (1, 300)) * 300, heads=(4, 4), sizes=(32, 32)),
    ],
    ids=str,
)
@on(OWN)
def test_step_that_is_split_or_queued(route, step):
    test_step(route, step)


# With no gradient, this route runs the same code as the blockwise one.
@pytest.mark.parametrize("step", STEPS[::6], ids=str)
@on(PLAIN)
def test_step_in_plain_jax(route, step):
    test_step(route, step)


@pytest.mark.parametrize("step", STEPS[2::5], ids=str)
@on(PORTABLE_STAND_IN, PORTABLE)
def test_step_on_the_portable_kernel(route, step):
    test_step(route, step)


@pytest.mark.parametrize("sizes", [(128, 128), (576, 512)], ids=str)
@pytest.mark.parametrize("reproducible", [False, True])
@on(OWN)
def test_logits_that_keep_growing_move_the_softmax(route, sizes, reproducible):
    step = ServerStep("growing", ((3, 3000), (40, 900)), sizes=sizes, reproducible=reproducible)
    drawn = step.draw()
    drawn["query"][..., 0] = 8
    drawn["key"][..., 0] = np.arange(drawn["key"].shape[1])[:, None] // 40 * 16
    # Naive bfloat16 logits of this size are far off, so twice their error would allow too much.
    exact = step.reference(drawn).compute(with_gradients=False)["out"]
    assert_close(step.results(drawn, route.implementation)["out"], exact)
    route.assert_ran("forward")


@pytest.mark.parametrize("stored", [E4M3, E5M2])
@on(BLOCKWISE, OWN)
def test_an_fp8_cache_keeps_the_small_terms_of_long_sums(route, stored):
    keys = 2**20 if route.needs_gpu else 2**14
    (query,) = normal((1, 1, 2, 64))
    key, value = normal(*[(1, keys, 1, 64)] * 2, dtype=np.float32, seed=1)
    key, value = key.astype(stored), (value + 1).astype(stored)  # So that the sum keeps growing.
    out = route.attention(query, key, value)
    weights = np.exp(np.float64(query[0, 0]) @ np.float64(key[0, :, 0]).T / 8)
    assert_close(out[0, 0], weights @ np.float64(value[0, :, 0]) / weights.sum(1, keepdims=True))
    route.assert_ran("forward")


@pytest.mark.parametrize("own", [(1, 5000), (4, 2500), (70, 1200)], ids=str)
@pytest.mark.parametrize("stored", [None, E4M3])
@primitive_routes
def test_a_reproducible_sequence_does_not_depend_on_its_batch(route, own, stored):
    others = ((1, 5000), (90, 300), *((1, 100 * n) for n in range(22 if route.needs_gpu else 2)))
    crowd = ServerStep("crowd", (*others, own), heads=(4, 2), stored=stored, reproducible=True)
    implementation = None if stored and not route.is_own else route.implementation
    if implementation is None and route.is_fused:
        pytest.skip("cuDNN reads no pages of FP8")
    drawn = crowd.draw()
    expected = crowd.results(drawn, implementation, unseen=0.0)
    alone = drawn | {name: drawn[name][-1:] for name in ("key", "value")}
    alone["query"] = drawn["query"][-1:, : own[0]]
    for form in ("flat", "padded"):
        step = dataclasses.replace(crowd, sequences=(own,), form=form)
        for name, x in step.results(alone, implementation, unseen=0.0).items():
            assert np.array_equal(x[0], expected[name][-1, : own[0]])
    route.assert_ran("forward")


@pytest.mark.parametrize("queries", [1, 4, 300])
@on(OWN)
def test_a_reproducible_row_of_a_dense_cache_does_not_depend_on_its_batch(route, queries):
    arrays = normal((24, queries, 8, 64), *[(24, 4096, 2, 64)] * 2)
    lengths = np.linspace(4000, 400, 24).astype(int)
    options = {"is_causal": True, "causal_alignment": "bottom_right", "reproducible": True}
    among, alone = (
        route.attention(*(x[:n] for x in arrays), key_value_seq_lengths=lengths[:n], **options)
        for n in (24, 1)
    )
    assert np.array_equal(among[:1], alone)
    route.assert_ran("forward")


@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_one_program_serves_every_step(route):
    query, pool = normal((12, 4, 64), (6, 16, 2, 64))
    table = np.arange(6).reshape(3, 2)

    @functools.partial(jax.jit, static_argnums=2)
    def attend(bounds, lengths, implementation):
        arrays = query, pool, pool, table, lengths
        return jax_fattn.paged_attention(
            *arrays, cu_seqlens_q=bounds, implementation=implementation
        )

    # The last bounds fall and overrun, which counts as the nearest that do not.
    steps = [([0, 12, 12, 12], [12, 0, 0]), ([0, 1, 2, 3], [32, 9, 1]), ([2, 7, 3, 99], [9, 9, 9])]
    for bounds, lengths in steps:
        arrays = np.int32(bounds), np.int32(lengths)
        assert_close(attend(*arrays, route.implementation), attend(*arrays, "xla"))
    assert attend._cache_size() == 2
    route.assert_ran("forward")


@pytest.mark.parametrize("pool_axis", [None, 0])
@primitive_routes
def test_vmap_of_flat_queries(route, pool_axis):
    query, pools, sinks = normal((3, 9, 4, 64), (3, 4, 16, 2, 64), (3, 4))
    tables = np.random.default_rng(0).integers(-1, 5, (3, 2, 2))
    bounds = np.array([[0, 1, 9], [0, 0, 3], [0, 5, 6]])

    def one(implementation, query, pool, table, bounds, sinks):
        options = {"cu_seqlens_q": bounds, "sinks": sinks, "implementation": implementation}
        return jax_fattn.paged_attention(query, pool, pool, table, [20, 32], **options)

    mapped = jax.vmap(functools.partial(one, route.implementation), (0, pool_axis, 0, 0, 0))
    out = mapped(query, pools if pool_axis == 0 else pools[0], tables, bounds, sinks)
    for i in range(3):
        pool = pools[i if pool_axis == 0 else 0]
        assert_close(out[i], one("xla", query[i], pool, tables[i].clip(0, 3), bounds[i], sinks[i]))
    route.assert_ran("forward")


@pytest.mark.parametrize("name", ["mixed", "FP8", "MLA"])
@on(OWN)
def test_the_pool_is_read_in_place_by_a_call_that_joins_cuda_graphs(route, name):
    (step,) = (step for step in STEPS if step.name == name)
    traced = step.arguments(step.draw())
    for pool in ("key_pages", "value_pages"):
        if (x := traced[pool]) is not None:
            traced[pool] = jax.ShapeDtypeStruct((2**16, *x.shape[1:]), x.dtype)
    lowered = jax.jit(step.attend, static_argnums=1).lower(traced, None)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 40 << 20
    assert lowered.as_text().count(f"@jax_fattn_recordable_{route.decoding_kernel}") == 1


def test_a_concrete_table_may_hold_anything_behind_the_window():
    query, pool = normal((1, 2, 2, 8), (2, 16, 2, 8))
    attend = functools.partial(jax_fattn.paged_attention, query, pool, pool)
    assert np.array_equal(
        attend([[-1, 0, 1]], [40], local_window_size=(22, 0)),
        attend([[0, 1]], [24], local_window_size=(22, 0)),
    )
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] is -1"):
        attend([[-1, 0, 1]], [40], local_window_size=(23, 0))


def test_a_concrete_table_may_hold_anything_for_a_sequence_with_no_query():
    query, pool = normal((2, 2, 8), (2, 16, 2, 8))
    attend = functools.partial(jax_fattn.paged_attention, query, pool, pool)
    assert np.array_equal(
        attend([[1], [-1]], [9, 9], cu_seqlens_q=[0, 2, 2]), attend([[1]], [9], cu_seqlens_q=[0, 2])
    )


@every_route
def test_the_factors_of_query_and_key_need_not_fit_float16_together(route):
    query, key = normal((1, 2, 2, 64), (1, 40, 2, 64), dtype=np.float32)
    query, key = (query / 1024).astype(np.float16), key.astype(E4M3)
    out = route.attention(query, key, key, descale=(1024, 128, 1), scale=2**-10)
    real = query * np.float16(1024), key.astype(np.float16), key.astype(np.float16)
    assert_close(out, jax_fattn.attention(*real, implementation="xla"))
    route.assert_ran("forward")


@pytest.mark.parametrize("reproducible", [False, True])
def test_flat_queries_export_with_symbolic_sizes(reproducible):
    def attend(query, table, lengths, bounds):
        options = {"cu_seqlens_q": bounds, "reproducible": reproducible}
        return jax_fattn.paged_attention(query, pool, pool, table, lengths, **options)

    query, pool = normal((21, 4, 16), (4, 16, 2, 16))
    arrays = query, np.int32([[3, 1], [0, 2]]), np.int32([30, 5]), np.int32([0, 18, 19])
    shapes = jax.export.symbolic_args_specs(arrays, ("t, _, _", "b, _", "b", "b + 1"))
    assert_close(jax.export.export(jax.jit(attend))(*shapes).call(*arrays), attend(*arrays))


def test_every_size_that_the_manual_names_has_a_tiling():
    sizes = itertools.product(range(16, 577, 16), (*range(16, 257, 16), 384, 512))
    for (size, value_size), is_fp8 in itertools.product(sizes, (False, True)):
        config = Config(
            "bfloat16", size, value_size, stored="float8_e5m2" if is_fp8 else "bfloat16"
        )
        assert hopper.tiling_for(config, 999).key_tile >= 32
        assert portable.tiling_for(config, 999, named_gpu("L4")).blocks > 0


FLAT = {"query": np.ones((5, 2, 16), jnp.bfloat16), "cu_seqlens_q": [0, 2, 5]}
FP8_POOLS = dict.fromkeys(("key_pages", "value_pages"), np.ones((3, 4, 2, 16), E4M3))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens_q": [0, 1, 2]}, ValueError, r"with cu_seqlens_q \[tokens, heads"),
        (FLAT | {"cu_seqlens_q": [0, 5]}, ValueError, r"cu_seqlens_q has shape \(2,\).*\(3,\)"),
        (FLAT | {"cu_seqlens_q": [0, 4, 3]}, ValueError, "cu_seqlens_q must start at 0"),
        (FLAT | {"cu_seqlens_q": [0, 4, 6]}, ValueError, "only 5 queries"),
        (FLAT | {"query_seq_lengths": [2, 3]}, ValueError, "leave query_seq_lengths out"),
        ({"value_pages": None}, ValueError, "None for it and value_head_size"),
        ({"value_head_size": 8}, ValueError, "Pass either value_pages"),
        ({"value_pages": None, "value_head_size": 17}, ValueError, "value_head_size is 17.*16"),
        ({"new_token_mask": np.ones((2, 3, 3))}, TypeError, "new_token_mask must be boolean"),
        ({"new_token_mask": np.ones((2, 4, 4), bool)}, ValueError, "new_token_mask has shape"),
        ({"descale": (1, 1, 1)}, ValueError, "descale is for FP8"),
        (FP8_POOLS | {"descale": (1, np.ones(3), 1)}, ValueError, r"may each be \[2\]"),
        (FP8_POOLS | {"query": np.ones((2, 3, 2, 16), np.float32)}, TypeError, "bfloat16 or f"),
        (FP8_POOLS | {"query": np.ones((2, 3, 2, 16), E4M3)}, TypeError, "takes no FP8 query"),
        (FP8_POOLS | {"descale": (1, 1j, 1)}, TypeError, "descale must hold real numbers"),
        ({"reproducible": "yes"}, TypeError, "reproducible must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    query, pool = normal((2, 3, 2, 16), (3, 4, 2, 16))
    given = {"query": query, "key_pages": pool, "value_pages": pool, "page_table": [[0], [1]]}
    with pytest.raises(error, match=message):
        jax_fattn.paged_attention(**given | changes, key_value_seq_lengths=[4, 3])


def test_flat_queries_of_no_sequence_give_zeros():
    query, pool = normal((3, 2, 16), (3, 4, 2, 16))
    out = jax_fattn.paged_attention(query, pool, pool, np.zeros((0, 2), int), [], cu_seqlens_q=[0])
    assert out.shape == query.shape and not out.any()
