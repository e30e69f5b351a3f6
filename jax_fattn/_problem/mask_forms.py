"""The forms of a mask: as bits, and as the array of pairs that any of them stands for."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._problem import Operands, Options, resize

QUERIES_PER_WORD = 16
KEY_ALIGNMENT = 8  # Kernels copy 16 bytes at a time.


def index_along(axis: int, size: int, rank: int) -> Array:
    """int32, and of size 1 along every other axis."""
    shape = [1] * rank
    shape[axis] = size
    return lax.broadcasted_iota(jnp.int32, shape, axis % rank)


def powers_of_two(dtype: Any, axis: int, rank: int) -> np.ndarray:
    """All that the dtype holds, along a negative axis. A constant, since an iota costs a kernel."""
    bits = (1 << np.arange(np.iinfo(dtype).bits)).astype(dtype)
    return bits.reshape((1,) * (rank + axis) + (-1,) + (1,) * (-1 - axis))


def aligned_keys(keys: int) -> int:
    return keys + -keys % KEY_ALIGNMENT


def with_mask_as_bits(operands: Operands) -> Operands:
    """It is one fused pass, also over an expression of indices. A key mask gets one line."""
    if (mask := operands.mask) is None:
        return operands
    *leading, queries, keys = mask.shape
    mask = resize(mask, -1, aligned_keys(keys))
    if queries == 1:
        bits = jnp.where(mask, jnp.uint16(0xFFFF), jnp.uint16(0))
    else:
        # With wider words, or words along the keys, XLA's kernel is up to eight times as slow.
        mask = resize(mask, -2, queries + -queries % QUERIES_PER_WORD)
        mask = mask.reshape(*leading, -1, QUERIES_PER_WORD, mask.shape[-1])
        bits = jnp.where(mask, powers_of_two(np.uint16, -2, mask.ndim), 0).sum(-2, dtype=jnp.uint16)
    return operands._replace(mask=None, mask_bits=bits)


def unpacked(bits: Array, queries: int) -> Array:
    mask = bits[..., None, :] & powers_of_two(np.uint16, -2, bits.ndim + 1) != 0
    return mask.reshape(*bits.shape[:-2], -1, bits.shape[-1])[..., :queries, :]


def in_ranges(ranges: Array, key: Array) -> Array:
    """Tests indices [..., 1, s] against ranges [..., t, 2 ranges]."""
    bounds = [ranges[..., i : i + 1] for i in range(ranges.shape[-1])]
    inside = ((key >= start) & (key < end) for start, end in zip(bounds[::2], bounds[1::2]))  # noqa: B905
    return functools.reduce(jnp.logical_or, inside)


def ranges_within(ranges: Array | None, start: Array, end: Array) -> Array:
    """Cuts ranges [..., T, 2 ranges] to bounds [..., T, 1]. None stands for one with all keys."""
    if ranges is None:
        return jnp.concatenate(jnp.broadcast_arrays(start, end), -1)
    is_end = index_along(-1, ranges.shape[-1], ranges.ndim) % 2 == 1
    return jnp.where(is_end, jnp.minimum(ranges, end), jnp.maximum(ranges, start))


def in_blocks(blocks: Array, size: tuple[int, int], query: Array, key: Array) -> Array:
    """Looks up indices [t] and [..., 1, s]."""
    if blocks.shape[-2] != 1:
        blocks = jnp.take(blocks, query // size[0], -2, mode="clip")
    return jnp.take_along_axis(blocks, key // size[1], -1, mode="clip")


def masks_at(
    operands: Operands, options: Options, key: Array, at_keys: Callable[[Array], Array]
) -> list[Array]:
    """What each form says of the keys [*B, N, T, s]. `at_keys` picks those out of a last axis."""
    masks = [] if operands.mask is None else [at_keys(operands.mask)]
    if operands.key_ranges is not None:
        masks.append(in_ranges(operands.key_ranges, key))
    if (window := operands.window) is not None:
        ahead = key - index_along(-2, operands.q_len, key.ndim)
        masks.append((ahead >= -window[..., :1]) & (ahead <= window[..., 1:]))
    if operands.block_mask is not None and options.block_size is not None:
        query = jnp.arange(operands.q_len, dtype=jnp.int32)
        masks.append(in_blocks(operands.block_mask, options.block_size, query, key))
    if operands.mask_mod is not None:
        shown = operands.mask_mod.on_pairs(index_along(-2, operands.q_len, key.ndim), key)
        masks.append(jnp.broadcast_to(shown, (*shown.shape[:-1], key.shape[-1])))
    if operands.kv_segment_ids is not None and operands.segment_ids is not None:
        ids = operands.segment_ids[..., None, :, None]
        masks.append((ids == at_keys(operands.kv_segment_ids[..., None, None, :])) & (ids >= 0))
    return masks


def spelled_out(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """The same problem with no other form of mask than `mask`."""
    if (bits := operands.mask_bits) is not None:
        mask = unpacked(bits[..., : operands.kv_len], operands.q_len)
        mask = mask if operands.mask is None else mask & operands.mask
        operands = operands._replace(mask=mask, mask_bits=None)
    if not operands.needs_spelling_out:
        return operands, options
    key = index_along(-1, operands.kv_len, operands.query.ndim)
    masks = masks_at(operands, options, key, lambda x: x)
    if operands.kv_segment_ids is not None:
        operands = operands._replace(segment_ids=None, kv_segment_ids=None)
    mask = functools.reduce(jnp.logical_and, masks)
    operands = operands._replace(mask=mask, chunk_starts=None, mask_form=None, mask_mod=None)
    operands = operands._replace(key_ranges=None, block_mask=None, window=None)
    return operands, options.replace(block_size=None)
