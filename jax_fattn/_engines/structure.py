"""Finds structure in masks and segment ids on the device, so that a kernel can skip hidden tiles.

Each finding is a `Variant`: a cheaper problem, and an exact test that it equals the given one.
All the work is elementwise, along a row or a reduction, so it shards with no gather.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines import tuning
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import QUERIES_PER_WORD, unpacked
from jax_fattn._problem.visibility import clamped_lengths, visible_keys


class Variant(NamedTuple):
    is_equal: Array  # A bool scalar.
    operands: Operands
    options: Options


def cheaper_variants(operands: Operands, options: Options) -> list[Variant]:
    """The variants, cheapest first. A mask is an array or its bits."""
    if not isinstance(operands.q_len, int) or not isinstance(operands.kv_len, int):
        return []
    if options.counts_from_end:  # Other lengths would move ALiBi's positions.
        return []
    if operands.has_any_mask and operands.mask_form is None:
        may_be_ragged = _may_be_ragged(operands, options) and operands.segment_ids is None
        return _mask_variants(operands, options, may_be_ragged)
    if _may_be_segments(operands, options):
        return _segment_variants(operands, options)
    return []


def _may_be_ragged(operands: Operands, options: Options) -> bool:
    """Ragged kernels take no bias, and their reproducible workspace grows with every sequence."""
    has_addend = operands.bias is not None or operands.slopes is not None
    return not has_addend and not options.reproducible and operands.q_len > 1


def _may_be_segments(operands: Operands, options: Options) -> bool:
    # A bottom-right diagonal is shifted by the row's lengths, not by each segment's.
    has_ids_only = operands.segment_ids is not None and not operands.has_any_mask
    return has_ids_only and _may_be_ragged(operands, options) and not options.bottom_right


def capacities(q_len: int, max_segments: int | None) -> list[int]:
    """How many sequences a row is declared to have: two tiers, since spare ones cost time."""
    if max_segments is not None:
        return [min(max_segments, q_len)]
    tiers = (min(max(q_len // 256, 16), 512), min(max(q_len // 16, 64), 4096))
    return sorted({min(tier, q_len) for tier in tiers})


def _shift(x: Array, by: int, fill: int | bool) -> Array:
    """x[..., t - by], or `fill` outside the row."""
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])


def _position(x: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)


class _Runs:
    """Numbers the runs of live tokens in each row, and picks values at their two ends."""

    def __init__(self, is_live: Array, label: Array, capacity: int):
        self.is_start = is_live & (~_shift(is_live, 1, False) | (label != _shift(label, 1, 0)))
        self.is_end = is_live & (~_shift(is_live, -1, False) | _shift(self.is_start, -1, False))
        self.count = self.is_start.sum(-1)
        self._number = jnp.cumsum(self.is_start, -1, dtype=jnp.int32) - 1
        self._capacity = capacity

    def at_start(self, x: Array, spare: int) -> Array:
        return self._pick(self.is_start, x, spare)

    def extents(self, first: Array, last: Array, size: int) -> tuple[Array, Array]:
        """The start and length of what each run covers. Spare runs are empty, at the row's end."""
        start = self.at_start(first, size)
        return start, jnp.maximum(self._pick(self.is_end, last, -1) + 1 - start, 0)

    def _pick(self, is_picked: Array, x: Array, spare: int) -> Array:
        def of_row(slots: Array, x: Array) -> Array:
            return jnp.full_like(x, spare, shape=self._capacity).at[slots].set(x, mode="drop")

        slots = jnp.where(is_picked, self._number, self._capacity)
        return jnp.vectorize(of_row, signature="(t),(t)->(r)")(slots, x)


def _as_ragged(operands: Operands, fields: tuple[Array, ...]) -> Operands:
    spans = jnp.stack(jnp.broadcast_arrays(*fields), -1)
    spans = jnp.broadcast_to(spans, operands.batch + spans.shape[-2:])
    hiding: dict[str, Any] = dict.fromkeys(
        ("mask", "mask_bits", "mask_form", "q_lengths", "kv_lengths", "segment_ids")
    )
    return operands._replace(spans=spans, **hiding)


class _Segments:
    """The runs of equal ids in each row, as many as the largest capacity holds."""

    def __init__(self, operands: Operands, options: Options):
        ids = operands.segment_ids
        assert ids is not None
        self.capacities = capacities(operands.q_len, options.max_segments)
        runs = _Runs(ids >= 0, ids, self.capacities[-1])
        self.count = runs.count
        self.start, self.length = runs.extents(_position(ids), _position(ids), operands.q_len)
        run_ids = runs.at_start(ids, -1)
        twins = (run_ids[..., :, None] == run_ids[..., None, :]).sum(-1)
        self.are_distinct = jnp.all((twins == 1) | (run_ids < 0), -1)


def _cut_at_lengths(operands: Operands, start: Array, length: Array) -> Operands:
    q_length, kv_length = (jnp.clip(n - start, 0, length) for n in clamped_lengths(operands))
    return _as_ragged(operands, (start, q_length, start, kv_length))


def _segment_variants(operands: Operands, options: Options) -> list[Variant]:
    segments = _Segments(operands, options)
    return [
        Variant(
            jnp.all(segments.are_distinct & (segments.count <= n)),
            _cut_at_lengths(operands, segments.start[..., :n], segments.length[..., :n]),
            options,
        )
        for n in segments.capacities
    ]


def _intervals(mask: Array) -> tuple[Array, Array, Array]:
    """One pass finds each query's first and last key, and whether its heads see all between."""
    heads, kv_len = mask.shape[-3], mask.shape[-1]
    position = _position(mask)
    first, last, count = lax.reduce(
        (jnp.where(mask, position, kv_len), jnp.where(mask, position, -1), mask.astype(jnp.int32)),
        (jnp.int32(kv_len), jnp.int32(-1), jnp.int32(0)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2]),
        (mask.ndim - 3, mask.ndim - 1),
    )
    return first, last, count == heads * jnp.maximum(last - first + 1, 0)


def _mask_intervals(operands: Operands) -> tuple[Array, ...]:
    # The barrier keeps XLA from folding a constant mask's reductions, which takes it minutes.
    mask, bits = lax.optimization_barrier((operands.mask, operands.mask_bits))
    if bits is None:
        return _intervals(mask)
    bits = bits[..., : operands.kv_len]
    pairs_of_a_line = bits.size // bits.shape[-2] * QUERIES_PER_WORD
    most = tuning.current().most_pairs  # XLA stores the unpacked bits as bytes.
    if pairs_of_a_line * bits.shape[-2] <= most:
        return _intervals(unpacked(bits, operands.q_len))
    by_line = lax.map(
        lambda line: _intervals(unpacked(line[..., None, :], QUERIES_PER_WORD)),
        jnp.moveaxis(bits, -2, 0),
        batch_size=max(most // pairs_of_a_line, 1),
    )
    return tuple(lax.collapse(jnp.moveaxis(x, 0, -2), -2)[..., : operands.q_len] for x in by_line)


def _mask_variants(operands: Operands, options: Options, may_be_ragged: bool) -> list[Variant]:
    mask_first, mask_last, are_solid = _mask_intervals(operands)
    is_solid, is_key_mask = jnp.all(are_solid), mask_first.shape[-1] == 1
    first, last = visible_keys(operands, options)
    first, last = jnp.maximum(first, mask_first), jnp.minimum(last, mask_last)
    is_live = first <= last
    unmasked = operands._replace(mask=None, mask_bits=None)

    def dense(candidate: Operands, band: Options) -> Variant:
        its_first, its_last = visible_keys(candidate, band)
        same = jnp.where(is_live, (its_first == first) & (its_last == last), its_first > its_last)
        return Variant(is_solid & jnp.all(same), candidate, band)

    q_lengths, kv_lengths = (
        jnp.broadcast_to(jnp.where(is_live, x + 1, 0).max(-1), operands.batch)
        for x in (_position(first), last)
    )
    shortened = unmasked._replace(q_lengths=q_lengths, kv_lengths=kv_lengths)
    causal = options.replace(right=0)
    may_turn_causal = not is_key_mask and options.right != 0
    variants = [dense(unmasked, causal)] if may_turn_causal else []

    is_plain_or_causal = options.left is None and not options.right and not options.bottom_right
    if not (may_be_ragged and is_plain_or_causal):
        bands = [options, causal] if may_turn_causal else [options]
        return variants + [dense(shortened, band) for band in bands]
    if not may_turn_causal:
        variants.append(dense(shortened, options))

    capacity = 1 if is_key_mask else options.max_segments or min(max(operands.q_len // 64, 8), 1024)
    runs = _Runs(is_live, first, min(capacity, operands.q_len))
    position, axis = _position(first), first.ndim - 1
    run_start = lax.cummax(jnp.where(runs.is_start, position, 0), axis)
    run_last = lax.cummin(jnp.where(runs.is_end, last, operands.kv_len), axis, reverse=True)
    last_before = _shift(lax.cummax(jnp.where(is_live, last, -1), axis), 1, -1)
    share_no_key = jnp.all(~runs.is_start | (first > last_before), -1, keepdims=True)
    are_blocks = is_solid & jnp.all(runs.count <= capacity) & jnp.all(share_no_key)
    key_start, key_length = runs.extents(first, last, operands.kv_len)
    # The rows that pad an uneven shard escape that test, and a kernel relies on disjoint spans.
    key_spans = key_start, jnp.where(share_no_key, key_length, 0)
    ragged = _as_ragged(operands, runs.extents(position, position, operands.q_len) + key_spans)
    if may_turn_causal or options.right == 0:
        expected = jnp.minimum(run_last, first + position - run_start)
        variants.append(
            Variant(are_blocks & jnp.all(~is_live | (last == expected)), ragged, causal)
        )
    if options.right is None:
        variants.append(
            Variant(are_blocks & jnp.all(~is_live | (last == run_last)), ragged, options)
        )
    return variants
