"""The keys that each query sees, going by lengths, spans and the band."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import FAR, Operands, Options


def clamped_lengths(operands: Operands) -> tuple[Array, Array]:
    """Query and key lengths, int32 [*B, 1]. Absent ones are full, and shared by all rows."""

    def clamp(lengths: Array | None, size: int) -> Array:
        if lengths is None:
            return jnp.full((1,) * (len(operands.batch) + 1), size, jnp.int32)
        return jnp.clip(lengths, 0, size)[..., None]

    return clamp(operands.q_lengths, operands.q_len), clamp(operands.kv_lengths, operands.kv_len)


def visible_keys(
    operands: Operands, options: Options, queries: Array | None = None
) -> tuple[Array, Array]:
    """The first and last key of each query, int32 [*B, T]. With no key, last is less than first.

    `queries` [t] are the indices of those to ask about, if not all.
    """
    position = jnp.arange(operands.q_len, dtype=jnp.int32) if queries is None else queries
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
    if (window := operands.window) is not None:
        first = jnp.maximum(first, position - window[..., 0, 0, :1])
        last = jnp.minimum(last, position + window[..., 0, 0, 1:])
    last = jnp.where((position >= 0) & (position < q_length), last, -1)
    first, last = jnp.broadcast_arrays(k_start + first, k_start + last)
    return first, last


def own_keys(operands: Operands, options: Options) -> Array:
    """The index of the key at each query's position, as ALiBi counts it: int32 [*B, T]."""
    position = jnp.arange(operands.q_len, dtype=jnp.int32)
    position = position.reshape((1,) * len(operands.batch) + position.shape)
    if operands.spans is None:
        q_length, kv_length = clamped_lengths(operands)
    else:
        q_start, q_length, k_start, kv_length = _span_of_each_query(operands.spans, position)
        position = position - q_start + k_start
    if operands.position_offsets is not None:
        position = position + operands.position_offsets[..., None]
    return position + kv_length - q_length if options.counts_from_end else position


def seen_keys(operands: Operands, options: Options) -> tuple[Array, Array]:
    """The start and the end of those that any query of a row sees, int32 [*B, 1]."""
    if all(x is None for x in (operands.spans, operands.window)):
        return _seen_in_band(operands, options)
    first, last = visible_keys(operands, options)
    is_live = first <= last
    begin = jnp.where(is_live, first, operands.kv_len).min(-1, keepdims=True)
    return begin, jnp.where(is_live, last + 1, 0).max(-1, keepdims=True)


def _seen_in_band(operands: Operands, options: Options) -> tuple[Array, Array]:
    """Finds them with no pass over the queries."""
    q_length, kv_length = clamped_lengths(operands)
    shift = kv_length - q_length if options.bottom_right else jnp.zeros_like(q_length)
    left, right = (2 * FAR if x is None else x for x in (options.left, options.right))
    sees_any = (q_length > 0) & (left + right >= 0)
    end = jnp.where(sees_any, jnp.minimum(shift + q_length + right, kv_length), 0)
    return jnp.maximum(shift - left, 0), end


def aligned_window(operands: Operands, left: Any, right: Any, is_bottom_right: bool) -> Array:
    """Makes `Operands.window` of int32 sides that broadcast to [*B, 1]. None is open."""
    q_length, kv_length = clamped_lengths(operands)
    shift = kv_length - q_length if is_bottom_right else jnp.zeros((1,) * q_length.ndim, jnp.int32)

    def side(reach: Any, shift: Array, tokens: int) -> Array:
        reach = jnp.clip(2 * FAR if reach is None else reach, -2 * FAR, 2 * FAR) + shift
        return jnp.where(reach >= tokens - 1, FAR, jnp.maximum(reach, -FAR))

    sides = side(left, -shift, operands.q_len), side(right, shift, operands.kv_len)
    return jnp.concatenate(jnp.broadcast_arrays(*sides), -1).astype(jnp.int32)[..., None, None, :]


def with_band_in_window(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """An equal problem that has either a traced window or a static band."""
    if operands.window is None or not options.has_band:
        return operands, options
    band = aligned_window(operands, options.left, options.right, options.bottom_right)
    options = options.replace(left=None, right=None, bottom_right=False)
    return operands._replace(window=jnp.minimum(operands.window, band)), options


def search_rows(ascending: Array, values: Array, side: str) -> Array:
    # The default method, a loop, breaks inside a partial shard_map before JAX 0.12.
    search = functools.partial(jnp.searchsorted, side=side, method="sort")
    if not all(isinstance(x.shape[-1], int) for x in (ascending, values)):
        is_before = jnp.less_equal if side == "right" else jnp.less
        return is_before(ascending[..., None, :], values[..., None]).sum(-1, dtype=jnp.int32)
    return jnp.vectorize(search, signature="(r),(t)->(t)")(ascending, values).astype(jnp.int32)


def sequence_of_each(starts: Array, tokens: Array) -> Array:
    """Padding counts to the sequence before it."""
    return jnp.maximum(search_rows(starts, tokens, "right") - 1, 0)


def _span_of_each_query(spans: Array, position: Array) -> tuple[Array, ...]:
    index = sequence_of_each(spans[..., 0], position)
    return tuple(jnp.take_along_axis(spans[..., field], index, axis=-1) for field in range(4))


def is_banded(operands: Operands, options: Options) -> bool:
    """Whether the call is causal or has a window, static or traced."""
    return options.has_band or operands.window is not None
