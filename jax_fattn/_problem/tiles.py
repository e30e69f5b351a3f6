"""Sorts tiles of queries by keys into empty, partial and full, without visiting every pair.

Each option is judged alone and from a summary, so an empty or a full tile may pass for a partial
one, but never the reverse. The work is along tokens only, so it shards with no gather.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import QUERIES_PER_WORD, index_along, with_mask_as_bits
from jax_fattn._problem.mods.intervals import over_tiles
from jax_fattn._problem.visibility import visible_keys

_INT32_MAX = 2**31 - 1


class Tiles(NamedTuple):
    """Both are bool [*B, N, T / rows, S / columns], and may share the batch and the heads."""

    some: Array  # It may have a visible pair.
    full: Array  # It has no hidden one.


def classify_tiles(operands: Operands, options: Options, rows: int, columns: int) -> Tiles:
    """`rows` is a multiple of 16."""
    counts = -(-operands.q_len // rows), -(-operands.kv_len // columns)
    whole = jnp.ones((1,) * (operands.query.ndim - 2) + counts, bool)
    some, full = whole, whole
    for tiles in _by_each_option(operands, options, rows, columns):
        some, full = some & tiles.some, full & tiles.full
    return Tiles(some, some & full)


def seen_keys(operands: Operands, options: Options) -> Array | None:
    """[*B, S], false for a key that masks other than ids hide from every query of every head."""
    operands = operands._replace(segment_ids=None, kv_segment_ids=None)
    if not operands.has_any_mask:
        return None
    some = classify_tiles(operands, options, -(-operands.q_len // 16) * 16, 1).some
    return jnp.broadcast_to(some.any((-3, -2)), (*operands.batch, operands.kv_len))


def _by_each_option(
    operands: Operands, options: Options, rows: int, columns: int
) -> Iterator[Tiles]:
    has_extents = operands.has_lengths or operands.spans is not None or operands.window is not None
    if has_extents or options.has_band or operands.key_ranges is not None:
        yield _by_intervals(operands, options, rows, columns)
    if (bits := with_mask_as_bits(operands).mask_bits) is not None:
        yield _by_bits(bits, operands, rows, columns)
    if operands.block_mask is not None and options.block_size is not None:
        tiles = Tiles(operands.block_mask, operands.block_mask)
        tiles = _resampled(tiles, -2, options.block_size[0], rows, operands.q_len)
        yield _resampled(tiles, -1, options.block_size[1], columns, operands.kv_len)
    if operands.segment_ids is not None and operands.key_ids is not None:
        yield _by_ids(operands.segment_ids, operands.key_ids, rows, columns)
    if operands.mask_mod is not None:
        lengths = operands.q_len, operands.kv_len
        surely, maybe = over_tiles(operands.mask_mod, operands.query.ndim, lengths, (rows, columns))
        yield Tiles(maybe, surely)


def _in_groups(x: Array, size: int, axis: int, neutral: int) -> Array:
    """Splits an axis into groups, and fills up the last."""
    axis %= x.ndim
    widths = [(0, -n % size if i == axis else 0, 0) for i, n in enumerate(x.shape)]
    x = lax.pad(x, jnp.asarray(neutral, x.dtype), widths)
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _least(x: Array, size: int) -> Array:
    return _in_groups(x, size, -1, _INT32_MAX).min(-1)


def _greatest(x: Array, size: int) -> Array:
    return _in_groups(x, size, -1, -_INT32_MAX).max(-1)


def _union(x: Array, axes: tuple[int, ...]) -> Array:
    return lax.reduce(x, x.dtype.type(0), lax.bitwise_or, [axis % x.ndim for axis in axes])


def _by_intervals(operands: Operands, options: Options, rows: int, columns: int) -> Tiles:
    first, last = (x[..., None, None, :] for x in visible_keys(operands, options))
    starts, ends = first, last + 1  # [*B, 1, ranges, T]
    if operands.key_ranges is not None:
        ranges = operands.key_ranges.mT
        starts, ends = (
            jnp.maximum(starts, ranges[..., ::2, :]),
            jnp.minimum(ends, ranges[..., 1::2, :]),
        )
    is_live = starts < ends
    # What any query of a tile sees, and what all do. Stacked, they take one kernel.
    bounds = jnp.stack(
        [jnp.where(is_live, starts, _INT32_MAX), jnp.where(is_live, -ends, 0), -starts, ends]
    )
    any_start, less_any_end, less_all_start, all_end = _least(bounds, rows)[..., None]

    begin = index_along(-1, -(-operands.kv_len // columns), any_start.ndim) * columns
    end = jnp.minimum(begin + columns, operands.kv_len)
    some = (any_start < end) & (-less_any_end > begin)
    full = (-less_all_start <= begin) & (all_end >= end)
    return Tiles(*(functools.reduce(jnp.logical_or, jnp.unstack(x, axis=-3)) for x in (some, full)))


def _by_bits(bits: Array, operands: Operands, rows: int, columns: int) -> Tiles:
    hidden = ~bits
    # Padding is not hidden.
    if operands.q_len % QUERIES_PER_WORD:
        queries = operands.q_len - QUERIES_PER_WORD * index_along(-2, bits.shape[-2], bits.ndim)
        hidden &= ((1 << jnp.minimum(queries, QUERIES_PER_WORD)) - 1).astype(bits.dtype)
    if bits.shape[-1] != operands.kv_len:
        hidden = jnp.where(index_along(-1, bits.shape[-1], bits.ndim) < operands.kv_len, hidden, 0)
    has_visible, has_hidden = 1, 2
    found = jnp.where(bits != 0, has_visible, 0) | jnp.where(hidden != 0, has_hidden, 0)
    found = _in_groups(found.astype(jnp.uint8), columns, -1, 0)
    found = _in_groups(found, min(rows // QUERIES_PER_WORD, bits.shape[-2]), -3, 0)
    found = _union(found, (-3, -1))[..., : -(-operands.kv_len // columns)]
    return Tiles(found & has_visible != 0, found & has_hidden == 0)


def _resampled(tiles: Tiles, axis: int, block: int, tile: int, length: int) -> Tiles:
    """Resamples from blocks of one size along an axis to tiles of another."""
    if tiles.some.shape[axis] == 1 or block == tile:
        return tiles
    starts = np.arange(0, length, tile)
    first, last = starts // block, (np.minimum(starts + tile, length) - 1) // block
    covered = np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None])
    some, full = (jnp.take(x, covered.astype(np.int32), axis, mode="clip") for x in tiles)
    return Tiles(some.any(axis), full.all(axis))


def _by_ids(query_ids: Array, key_ids: Array, rows: int, columns: int) -> Tiles:
    def summary(ids: Array, size: int) -> tuple[Array, ...]:
        # A bit for each id tells apart most tiles whose ids do not ascend.
        bit = jnp.uint32(1) << (ids.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) >> 27)
        bits = _union(_in_groups(jnp.where(ids < 0, 0, bit), size, -1, 0), (-1,))
        low, high = _least(jnp.where(ids < 0, _INT32_MAX, ids), size), _greatest(ids, size)
        return low, high, bits, _least(ids, size) == high

    q_low, q_high, q_bits, q_is_one = (x[..., None, :, None] for x in summary(query_ids, rows))
    k_low, k_high, k_bits, k_is_one = (x[..., None, None, :] for x in summary(key_ids, columns))
    some = (q_low <= k_high) & (k_low <= q_high) & (q_bits & k_bits != 0)
    return Tiles(some, some & q_is_one & k_is_one)
