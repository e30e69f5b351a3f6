"""The keys that each query sees, going by lengths, spans and the band."""

import functools

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import Operands, Options


def clamped_lengths(operands: Operands) -> tuple[Array, Array]:
    """Query and key lengths, int32 [*B, 1]. Absent ones are full, and shared by all rows."""

    def clamp(lengths: Array | None, size: int) -> Array:
        if lengths is None:
            return jnp.full((1,) * (len(operands.batch) + 1), size, jnp.int32)
        return jnp.clip(lengths, 0, size)[..., None]

    return clamp(operands.q_lengths, operands.q_len), clamp(operands.kv_lengths, operands.kv_len)


def visible_keys(operands: Operands, options: Options) -> tuple[Array, Array]:
    """The first and last key of each query, int32 [*B, T]. With no key, last is less than first."""
    position = jnp.arange(operands.q_len, dtype=jnp.int32)
    position = position.reshape((1,) * len(operands.batch) + position.shape)
    if operands.spans is None:
        q_length, kv_length = clamped_lengths(operands)
        k_start = jnp.zeros_like(position)
    else:
        q_start, q_length, k_start, kv_length = _span_of_each_query(operands.spans, position)
        position = position - q_start

    diagonal = position + kv_length - q_length if options.bottom_right else position
    first, last = jnp.zeros_like(position), kv_length - 1
    if options.left is not None:
        first = jnp.maximum(first, diagonal - options.left)
    if options.right is not None:
        last = jnp.minimum(last, diagonal + options.right)
    last = jnp.where((position >= 0) & (position < q_length), last, -1)
    first, last = jnp.broadcast_arrays(k_start + first, k_start + last)
    return first, last


def search_rows(ascending: Array, values: Array, side: str) -> Array:
    # The default method, a loop, breaks inside a partial shard_map before JAX 0.12.
    search = functools.partial(jnp.searchsorted, side=side, method="sort")
    return jnp.vectorize(search, signature="(r),(t)->(t)")(ascending, values).astype(jnp.int32)


def _span_of_each_query(spans: Array, position: Array) -> tuple[Array, ...]:
    index = jnp.maximum(search_rows(spans[..., 0], position, "right") - 1, 0)
    return tuple(jnp.take_along_axis(spans[..., field], index, axis=-1) for field in range(4))
