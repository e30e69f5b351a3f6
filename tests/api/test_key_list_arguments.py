"""The shapes and the errors of `key_indices`, and what `explain` says of them."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import assert_close, normal
from tests.support.routes import HOPPER_STAND_IN, PORTABLE_STAND_IN, on

QUERY, KEY = normal((2, 3, 4, 8), (2, 6, 2, 8), dtype=jnp.float32)
LISTS = np.zeros((2, 3, 5), np.int32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_indices": LISTS * 1.0}, TypeError, "key_indices must hold integers"),
        ({"key_indices": LISTS[0]}, ValueError, r"must be \[2, 3, count\] .* \[2, 3, 2, count\]"),
        ({"key_indices": np.zeros((2, 3, 4, 5), int)}, ValueError, "each key/value head"),
        ({"key_indices": 3}, ValueError, r"key_indices has shape \(\)"),
        ({"key_indices": LISTS, "key_block_size": 0}, ValueError, "at least 1"),
        ({"key_indices": LISTS, "key_block_size": 1.5}, TypeError, "must be an integer"),
        ({"key_block_size": 4}, ValueError, "key_block_size needs key_indices"),
        ({"return_key_weights": True}, ValueError, "return_key_weights needs key_indices"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jax_fattn.attention(QUERY, KEY, KEY, **options)


def test_a_query_without_an_axis_of_tokens_has_lists_without_one():
    results = jax_fattn.attention(
        QUERY[0, 0],
        KEY[0],
        KEY[0],
        key_indices=[4, 2**32 + 1, 4],
        return_residual=True,
        return_max_logits=True,
        return_key_weights=True,
    )
    assert [x.shape for x in results] == [(4, 8), (4,), (4,), (3,)]
    assert_close((results[0], results[3]), (KEY[0, 4].repeat(2, 0), np.float32([2, 0, 2])))


def test_empty_lists_name_nothing_and_a_huge_block_names_all():
    options = {"key_indices": LISTS[..., :0], "return_key_weights": True}
    out, weights = jax_fattn.attention(QUERY, KEY, KEY, **options)
    assert not out.any() and weights.shape == (2, 3, 0)
    whole = jax_fattn.attention(QUERY, KEY, KEY, key_indices=LISTS[..., :1], key_block_size=10**12)
    assert_close(whole, jax_fattn.attention(QUERY, KEY, KEY))


def explained(size=128, dtype=jnp.bfloat16, count=8, **options):
    query, key = (jax.ShapeDtypeStruct((1, 4096, n, size), dtype) for n in (32, 1))
    options = {"value": key, "device": "H100", "key_block_size": 64} | options
    indices = jax.ShapeDtypeStruct((1, 4096, count), jnp.int32)
    return jax_fattn.explain(query, key, key_indices=indices, **options)


@pytest.mark.parametrize(
    ("options", "engines", "reason"),
    [
        ({"size": 576, "key_block_size": 1}, "xla xla", "value=None, value_head_size=512"),
        ({"key_block_size": 1}, "hopper xla", "a divisor from 4 to 64"),
        ({"alibi_slopes": np.ones(32)}, "xla xla", "it does not take alibi_slopes"),
        ({"mask": np.eye(32, 4096, dtype=bool)[:, None]}, "xla xla", "that all heads share"),
        ({"dtype": jnp.float32}, "xla xla", "Cast query, key and value to bfloat16"),
        ({"count": 2**20}, "hopper xla", "too long for its workspace"),
        ({"device": "A100"}, "portable xla", "have no backward"),
    ],
)
def test_explain_says_why_lists_are_left_to_xla(options, engines, reason):
    found = explained(**options)
    assert f"{found.forward_engine} {found.backward_engine}" == engines
    assert reason in " ".join(found.reasons)


def test_the_xla_route_gathers_in_memory_that_follows_the_inputs():
    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 1, 64), jnp.bfloat16)

        def loss(query, key, indices):
            return jax_fattn.attention(query, key, key, key_indices=indices).sum()

        indices = jax.ShapeDtypeStruct((1, tokens, 256), jnp.int32)
        step = jax.jit(jax.grad(loss, (0, 1))).lower(x, x, indices).compile()
        return step.memory_analysis().temp_size_in_bytes

    # A token's inputs have 1,280 bytes, and its gathered keys 32,768.
    assert temporary_bytes(2**18) - temporary_bytes(2**17) < 4 * 1280 * 2**17


@pytest.mark.parametrize(
    ("block", "keys", "size"), [(128, 77, 256), (256, 201, 128), (65, 999, 256)]
)
def test_odd_blocks_and_odd_rows_are_fused(block, keys, size):
    x, indices = (
        jax.ShapeDtypeStruct((1, keys, *own), t)
        for own, t in (((1, size), "bfloat16"), ((2,), "int32"))
    )
    found = jax_fattn.explain(x, x, x, key_indices=indices, key_block_size=block, device="H100")
    assert (found.forward_engine, found.backward_engine) == ("hopper", "hopper")


def lowered_shapes(function, *shapes):
    """Those of the operands and results of our custom calls."""
    text = jax.jit(function).lower(*shapes).as_text()
    calls = "".join(re.findall(r"custom_call @jax_fattn.*", text))
    return [list(map(int, x[:-1].split("x"))) for x in re.findall(r"tensor<((?:\d+x)+)", calls)]


@on(PORTABLE_STAND_IN)
def test_the_decoding_kernels_table_is_bounded(route):
    x, indices = (
        jax.ShapeDtypeStruct((1, 2**16, 4, 64), "bfloat16"),
        np.zeros((1, 2**16, 4, 8), int),
    )

    def attend(x, indices):
        return jax_fattn.attention(x, x, x, key_indices=indices, key_block_size=512)

    assert max(map(math.prod, lowered_shapes(attend, x, indices))) < 2**28


@on(HOPPER_STAND_IN)
def test_short_lists_of_a_latent_keep_an_ordered_workspace_bounded(route):
    query, key = (jax.ShapeDtypeStruct((1, 2**16, n, 576), "bfloat16") for n in (128, 1))
    options = {"value_head_size": 512, "reproducible": True}

    def loss(query, key, indices):
        return jax_fattn.attention(query, key, None, key_indices=indices, **options).sum()

    shapes = lowered_shapes(jax.grad(loss, 1), query, key, np.zeros((1, 2**16, 1), int))
    assert max(math.prod(x) for x in shapes if 2**16 not in x) < 2**30


def test_lists_have_no_tiles_to_show():
    with pytest.raises(ValueError, match="Leave it out of mask_tiles"):
        jax_fattn.mask_tiles(QUERY, KEY, KEY, key_indices=LISTS)
