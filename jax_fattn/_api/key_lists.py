"""Checks `key_indices`, and the arguments that go with it."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_fattn._api import arguments
from jax_fattn._problem import Operands, Options

_MOST_LISTED_KEYS = 2**28


def with_key_indices(
    operands: Operands,
    options: Options,
    query_rank: int,
    key_indices: Any,
    key_block_size: Any,
    return_key_weights: Any,
) -> tuple[Operands, Options, bool]:
    """`query_rank` is that of the user's query. Also says if the lists lack an axis of heads."""
    with_weights = arguments.flag("return_key_weights", return_key_weights)
    if (size := arguments.whole_number("key_block_size", key_block_size)) < 1:
        raise ValueError(f"key_block_size must be at least 1, but is {size}.")
    if key_indices is None:
        if with_weights or size != 1:
            name = "return_key_weights" if with_weights else "key_block_size"
            raise ValueError(f"{name} needs key_indices. Pass them, or leave it out.")
        return operands, options, False
    indices = arguments.integers("key_indices", key_indices)
    lacks_heads = indices.ndim == query_rank - 1
    tokens = operands.query.shape[:-2]
    own_tokens = tokens[len(tokens) + 2 - query_rank :]
    heads = [()] if lacks_heads else [(1,), (operands.kv_heads,)]
    if not indices.ndim or indices.shape[:-1] not in [(*own_tokens, *x) for x in heads]:
        leading = "".join(f"{n}, " for n in own_tokens)
        raise ValueError(
            f"key_indices has shape {indices.shape}, but must be [{leading}count] for one list of "
            f"each query, or [{leading}{operands.kv_heads}, count] for one of each key/value head."
        )
    count, kv_len = indices.shape[-1], operands.kv_len
    # A larger block names the same keys. Whole tiles suit every kernel.
    size = min(size, (kv_len // 64 + 1) * 64 if isinstance(kv_len, int) else 2**30)
    if isinstance(count, int) and count * size > _MOST_LISTED_KEYS:
        raise ValueError(
            f"key_indices names {count} blocks of {size} keys, but a list may name 2**28 keys. "
            "Pass shorter lists, or a smaller key_block_size."
        )
    is_constant, indices = not arguments.is_traced(indices), arguments.saturate_to_int32(indices)
    if is_constant:  # XLA would take minutes to sort them while it compiles.
        indices = lax.optimization_barrier(indices)
    indices = jnp.expand_dims(indices, -2) if lacks_heads else indices
    indices = jnp.expand_dims(indices, range(operands.query.ndim - indices.ndim))
    options = options.replace(key_block_size=size, return_key_weights=with_weights)
    return operands._replace(key_indices=indices), options, lacks_heads
