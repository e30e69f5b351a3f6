"""What masks cost in memory, in passes and in work."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._api.attention import prepare
from jax_fattn._engines.xla.backward import backward
from jax_fattn._engines.xla.block_loop import BlockLoop
from jax_fattn._engines.xla.forward import forward
from jax_fattn._ffi.hardware import named_gpu
from jax_fattn._problem import Cotangents
from tests.support import stand_in
from tests.support.helpers import abstract, assert_close, count_ops, normal, with_gradients
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, OWN, STAND_IN, on, tuned


def shapes(rows, tokens, heads=1, size=64):
    return abstract(rows, tokens, heads, size).values()


@on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN)
def test_a_scan_over_windows_keeps_no_mask(route):
    tokens, layers = 32768, 26

    def saved(x, windows):
        def layer(x, window):
            return route.attention(x, x, x, local_window_size=(window, 0)), None

        return jax.vjp(lambda x: jax.lax.scan(layer, x, windows)[0], x)[1]

    x, *_ = shapes(1, tokens)
    kept = jax.tree.leaves(jax.eval_shape(saved, x, jnp.zeros(layers, int)))
    # Query, key, value and output, and a little more.
    assert sum(y.size * y.dtype.itemsize for y in kept) < 5 * layers * 2 * x.size


@on(BLOCKWISE, HOPPER_STAND_IN)
@pytest.mark.parametrize("shape", [(2, 4, 512, 512), (1, 1, 512, 512), (2, 1, 512, 512)])
def test_the_backward_keeps_a_bit_for_each_entry_of_a_mask(route, shape):
    def saved(x, mask):
        return jax.vjp(lambda x: route.attention(x, x, x, mask=mask), x)[1]

    x, *_ = shapes(2, 512, 4, 8)
    kept = jax.tree.leaves(jax.eval_shape(saved, x, jax.ShapeDtypeStruct(shape, bool)))
    of_mask = [y for y in kept if y.shape[3:] == (512,)]
    assert sum(y.size * y.dtype.itemsize for y in of_mask) == np.prod(shape) // 8


def layers_under_one_mask(route, count, tokens):
    def model(x, ids):
        query, key = jnp.ix_(jnp.arange(tokens), jnp.arange(tokens))
        mask = (key <= query) & (key > query - 1000) | (ids[:, None] == ids[None])
        for _ in range(count):
            x = route.attention(x, x, x, mask=mask)
        return x.sum(dtype=jnp.float32)

    x, *_ = shapes(1, tokens)
    return jax.jit(jax.grad(model)).lower(x, jnp.zeros(tokens, int)).compile()


@on(OWN)
def test_layers_share_one_pass_that_never_stores_an_expression(route):
    tokens = 16384
    compiled = layers_under_one_mask(route, 4, tokens)
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 2
    assert count_ops(compiled, "conditional") == {"conditional": 0}
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert (
        len(re.findall(rf"= \(?[^=]*u16\[[\d,]*{tokens // 16},{tokens}\][^=]* fusion", entry)) == 1
    )
    assert len(re.findall(rf'target="jax_fattn_\w*{route.implementation}', entry)) == 2 * 4


def test_another_gpu_spells_out_no_mask_of_many_gibibytes():
    def explained(tokens):
        options = {"key_ranges": [(0, np.arange(tokens))], "device": "B200"}
        return jax_fattn.explain(*shapes(1, tokens), **options)

    assert explained(8192).forward_engine == explained(8192).backward_engine == "cudnn"
    assert explained(65536).forward_engine == explained(65536).backward_engine == "portable"


def under_a_prefix(x, **options):
    i = jnp.arange(x.shape[1])
    return jax_fattn.attention(x, x, x, mask=(i[None] <= i[:, None]) | (i[None] < 9), **options)


def test_nor_does_it_make_such_a_bias_of_a_mask():
    with stand_in.active(named_gpu("B200")):
        text = jax.jit(under_a_prefix).lower(abstract(1, 262144)["query"]).as_text()
    assert "forward_v" in text and "portable" in text
    assert "262144x262144xbf16" not in text

    keys = jax.ShapeDtypeStruct((2, 1, 1, 262144), bool)
    assert jax_fattn.explain(*shapes(2, 262144), mask=keys, device="B200").forward_engine == "cudnn"


@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
def test_past_that_limit_a_causal_mask_still_gets_cudnn():
    (x,), causal = normal((1, 88, 2, 16)), np.tri(88, dtype=bool)

    def train(implementation, mask):
        attend = functools.partial(jax_fattn.attention, mask=mask, implementation=implementation)
        return with_gradients(attend)(x, x, x)

    for mask, plans in ((causal, 2), (causal | causal[::-1], 0)):
        with stand_in.active(named_gpu("B200")), tuned(most_pairs=88 * 64):
            assert_close(jax.jit(train, static_argnums=0)(None, mask), train("xla", mask))
            assert len(stand_in.plans()) == plans


_ROW = np.arange(4096)


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (4096, {"local_window_size": (128, 0)}),
        (4096, {"segment_ids": _ROW // 256}),
        (4096, {"key_ranges": [(0, 9), (_ROW - 99, _ROW)]}),
        (4096, {"block_mask": np.eye(32, dtype=bool)[::-1]}),
        (4096, {"mask": (_ROW[:, None] + _ROW) % 4096 < 100}),
        (1, {"key_value_seq_lengths": [500]}),
    ],
)
def test_the_work_of_the_xla_route_follows_the_visible_tiles(queries, options, monkeypatch):
    counts, logits = [], BlockLoop.logits

    def counting(loop, block, keys):
        found = logits(loop, block, keys)
        jax.debug.callback(lambda: counts.append(found.masked.size))
        return found

    @jax.jit
    def train(query, key):
        operands, _, static, *_ = prepare(query, key, key, **options)
        out, residual = forward(operands, static)
        return backward(operands, Cotangents(out, residual, out, None), static, with_dbias=False)

    monkeypatch.setattr(BlockLoop, "logits", counting)
    jax.block_until_ready(train(*normal((1, queries, 1, 8), (1, 4096, 1, 8), dtype=np.float32)))
    jax.effects_barrier()
    assert 0 < sum(counts) <= 2 * queries * 4096 / 7


def test_rows_share_the_mask_that_cudnn_gets_for_one_traced_window():
    options = {"local_window_size": (jax.ShapeDtypeStruct((), jnp.int32), 0), "device": "B200"}
    found = jax_fattn.explain(*shapes(64, 8192), **options)
    assert found.forward_engine == found.backward_engine == "cudnn"


def test_the_xla_route_stores_no_expression_of_indices():
    def attend(x):
        query, key = jnp.ix_(jnp.arange(16384), jnp.arange(16384))
        return jax_fattn.attention(x, x, x, mask=query % 7 > key % 5)

    compiled = jax.jit(attend).lower(jax.ShapeDtypeStruct((1, 16384, 1, 8), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2 / 2
