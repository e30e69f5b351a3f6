"""Paged caches, and FP8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._check.reference import Reference
from jax_fattn._check.serving import DESCALE, fp8_error, into_pages
from tests.support.helpers import assert_close, normal
from tests.support.problems import Case
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    OWN,
    PLAIN,
    STAND_IN,
    cudnn_routes,
    fused_routes,
    on,
)

CACHE = {"batch": (3,), "heads": (8, 2), "causal": True, "bottom_right": True}
CACHE |= {"kv_lengths": [384, 0, 77]}
LONG_CACHE = CACHE | {"kv_lengths": [8192, 0, 18]}
PAGED = [
    (16, Case("one token", **CACHE, lengths=(1, 384), sizes=(128, 128))),
    (128, Case("one token, sinks", **CACHE, lengths=(1, 384), sinks=True)),
    (1, Case("one token, cap", **CACHE, lengths=(1, 384), cap=2.0, window=(50, 0))),
    (48, Case("chunk", **CACHE, lengths=(5, 384), sizes=(64, 128), dtype=jnp.float16)),
    (32, Case("chunk, window", **CACHE, lengths=(150, 384), q_lengths=[150, 9, 2], window=(70, 0))),
    (64, Case("chunk, cap", **CACHE, lengths=(9, 384), q_lengths=[4, 9, 0], cap=2.0, sinks=True)),
    (16, Case("not causal", **CACHE | {"causal": False}, lengths=(7, 384))),
    (16, Case("one key head", **CACHE | {"heads": (32, 1)}, lengths=(1, 384))),
    (16, Case("draft tokens", **LONG_CACHE, lengths=(5, 8192), forward_kernel="queries=1")),
    (
        64,
        Case(
            "draft tokens, short rows",
            **LONG_CACHE,
            lengths=(32, 8192),
            q_lengths=[9, 0, 32],
            sinks=True,
            forward_kernel="queries=1",
        ),
    ),
    (
        16,
        Case(
            "draft tokens, cap",
            **LONG_CACHE | {"heads": (48, 2)},
            lengths=(3, 8192),
            cap=2.0,
            forward_kernel="queries=72",
        ),
    ),
]


@pytest.mark.parametrize(("page_size", "case"), PAGED, ids=str)
@on(BLOCKWISE, STAND_IN, CUDNN)
def test_paged(route, page_size, case):
    arrays, data, (dout, _) = case.inputs()
    pages = into_pages(arrays["key"], arrays["value"], data["key_value_seq_lengths"], page_size)
    route.poison()
    out, residual = jax_fattn.paged_attention(
        arrays["query"],
        *pages,
        **data,
        is_causal=case.causal,
        local_window_size=case.window,
        logits_soft_cap=case.cap,
        sinks=arrays.get("sinks"),
        implementation=route.implementation,
        return_residual=True,
    )
    reference = Reference(**arrays, dout=dout, visible=case.visible(data), soft_cap=case.cap)
    assert reference.mismatches({"out": out, "residual": residual}, case.dtype) == []
    route.assert_ran("forward")
    paged = [plan for plan in route.plans() if "pages=" in plan]
    assert len(paged) == route.is_fused and all(f"{case.forward_kernel} " in p for p in paged)


@on(PLAIN)
def test_paged_in_plain_jax(route):
    test_paged(route, *PAGED[4])


@fused_routes
def test_page_ids_outside_the_pool(route):
    query, pool = normal((2, 1, 2, 64), (4, 16, 2, 64))
    attend = functools.partial(
        jax_fattn.paged_attention, query, pool, pool, implementation=route.implementation
    )
    table, lengths = np.array([[-7, 2], [1, 10**9]]), np.array([32, 999])
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] is -7.*4 pages"):
        attend(table, lengths)
    assert_close(
        jax.jit(attend)(table, lengths), attend(table.clip(0, 3), [32, 32], implementation="xla")
    )
    route.assert_ran("forward")


@pytest.mark.parametrize("pool_axis", [None, 0])
@cudnn_routes
def test_vmap_of_paged_attention(route, pool_axis):
    query, pools = normal((3, 2, 1, 2, 64), (3, 4, 16, 2, 64))
    tables = np.random.default_rng(0).integers(0, 4, (3, 2, 2))

    def mapped(implementation):
        def one(query, pool, table):
            arrays = query, pool, pool, table, [20, 32]
            return jax_fattn.paged_attention(*arrays, implementation=implementation)

        return jax.vmap(one, (0, pool_axis, 0))(
            query, pools if pool_axis == 0 else pools[0], tables
        )

    assert_close(mapped("cudnn"), mapped("xla"))
    assert route.launches() == 1


@pytest.mark.large
@on(CUDNN, OWN)
def test_a_pool_of_more_than_two_billion_elements_is_not_copied(route):
    pool = jax.random.normal(jax.random.key(0), (2**17 + 64, 16, 8, 128), jnp.bfloat16)
    table = (len(pool) - 1 - 2 * np.arange(64)).reshape(2, 32)
    wide_table = np.pad(table, [(0, 0), (0, 480)])  # Room enough for four queries to be packed.
    for tokens in (1, 4):
        (query,) = normal((2, tokens, 32, 128))
        attend = jax.jit(
            lambda q, pool: jax_fattn.paged_attention(
                q, pool, pool, wide_table, [512, 300], implementation=route.implementation
            )
        )
        assert attend.lower(query, pool).compile().memory_analysis().temp_size_in_bytes < 8 << 20
        dense = jnp.stack([pool[page] for page in table.ravel()]).reshape(2, 512, 8, 128)
        options = {"is_causal": True, "causal_alignment": "bottom_right", "implementation": "xla"}
        expected = jax_fattn.attention(
            query, dense, dense, key_value_seq_lengths=[512, 300], **options
        )
        assert_close(attend(query, pool), expected)
    route.assert_ran("forward")


def test_paged_attention_has_no_gradient():
    query, pool = normal((1, 1, 2, 8), (1, 4, 2, 8))
    with pytest.raises(TypeError, match="paged_attention has no gradient"):
        jax.grad(lambda q: jax_fattn.paged_attention(q, pool, pool, [[0]], [4]).sum())(query)


FP8 = [jnp.float8_e4m3fn, jnp.float8_e5m2]


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(
    "case",
    [
        Case("plain", lengths=(200, 300)),
        Case("causal", lengths=(1024, 1024), heads=(8, 2), sizes=(128, 128), causal=True),
        Case("causal, more queries", lengths=(300, 100), causal=True),
        Case("no keys", lengths=(256, 256), kv_lengths=[0, 200], sinks=True),
        Case("queries before the keys", lengths=(384, 64), causal=True, bottom_right=True),
        Case("window", lengths=(512, 128), window=(10, 0), cap=3.0),
        Case("one query", lengths=(1, 300), bias=(2, 1, 300)),
    ],
    ids=str,
)
@on(BLOCKWISE, CUDNN, OWN)
def test_fp8(route, case, dtype):
    arrays, data, _ = case.inputs()
    stored = {name: arrays.pop(name).astype(dtype) for name in ("query", "key", "value")}
    out, _ = case.attend(stored | arrays, data | {"descale": DESCALE}, route.implementation)
    assert out.dtype == dtype
    # Rounding the exact output alone costs a fifth of a step, and the weights are rounded too.
    assert fp8_error(out, **stored, **arrays, visible=case.visible(data), soft_cap=case.cap) < 0.4
    route.assert_ran("forward")
    assert not any("float8" in plan for plan in route.plans())


@pytest.mark.parametrize(("tokens", "is_causal"), [(8192, False), (262144, True)])
@on(OWN)
@pytest.mark.slow
def test_fp8_keeps_the_small_terms_of_long_sums(route, tokens, is_causal):
    query, key, value = normal((tokens, 2, 128), *[(tokens, 1, 128)] * 2, dtype=FP8[0])
    value = (value.astype(np.float32) + 1).astype(FP8[0])  # So that the sum keeps growing.
    # On a Hopper this is also the default's test. Elsewhere, cuDNN has the default.
    attend = jax_fattn.attention if route.is_hopper else route.attention
    out = attend(query, key, value, is_causal=is_causal, descale=DESCALE)
    rows = np.array([0, 1000, tokens // 2, tokens - 1])
    visible = np.arange(tokens) <= rows[:, None] if is_causal else True
    assert fp8_error(out[rows], query[rows], key, value, visible=visible) < 0.4
    route.assert_ran("forward")


@on(PLAIN, BLOCKWISE, CUDNN)
def test_fp8_saturates(route):
    x = np.full((1, 128, 1, 64), 2, FP8[0])
    out = jax_fattn.attention(x, x, x, descale=(1, 1, 1000), implementation=route.implementation)
    assert np.all(np.asarray(out).astype(np.float32) == 448)


def test_fp8_has_no_gradient():
    (x,) = normal((8, 1, 64), dtype=FP8[0])
    with pytest.raises(TypeError, match=r"FP8 attention has no gradient.*bfloat16"):
        jax.grad(lambda x: jax_fattn.attention(x, x, x).astype(jnp.float32).sum())(x)
