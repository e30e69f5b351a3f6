"""How the Hopper forward cuts its work: the tilings that fit, and a model of their times."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from jax_fattn._engines.hopper.masks import differs_within_group
from jax_fattn._engines.hopper.terms import Kinds
from jax_fattn._engines.plan import Request

MULTIPROCESSORS = 132
LONG_CACHE = 2048  # From so many keys on, a few queries gain by splitting them.
UNIT = 64  # The query vectors of one warpgroup.
_PANEL_BYTES = 128
_TILE_BYTES = 226 << 10  # Shared memory, less the barriers and lists.
_SLOTS = ((2, 4, 4), (2, 3, 3), (2, 2, 2), (1, 3, 3), (1, 2, 2))
# By warpgroups: (largest value size, keys in a tile) that the registers hold.
_KEYS = {
    4: ((64, 64),),
    3: ((64, 128), (80, 112), (112, 96), (128, 80)),
    2: ((128, 128), (192, 96), (256, 80)),
    1: ((128, 128), (256, 64)),
}
# In the time of one key, measured on an H100.
_STEP_OVERHEAD, _ITEM_OVERHEAD = 16, 64
_USUAL_SEQUENCE = 2048  # Where only the device knows.
_USUAL_ROWS = 8


class Tiling(NamedTuple):
    """As in xla_ffi/kernels/sm90/forward/params.h."""

    warpgroups: int
    keys: int
    query_slots: int
    key_slots: int
    value_slots: int
    holds_query: bool


def tilings(
    size: int, value_size: int, has_mask: bool = False, terms: Kinds | None = None
) -> Iterator[Tiling]:
    widest, terms = max(size, value_size), terms or Kinds()
    # A bias leaves no room for wide tiles, so there a fourth warpgroup hides more of the waits.
    takes_four = widest <= 64 and not (terms.has_slopes or terms.has_dropout)
    most_warpgroups = 4 if takes_four and terms.bias_bytes and not has_mask else 3
    for warpgroups in range(most_warpgroups if widest <= 128 else 2, 0, -1):
        most = next(keys for limit, keys in _KEYS[warpgroups] if value_size <= limit)
        holds_query = widest <= {4: 0, 3: 0, 2: 80, 1: 128}[warpgroups]
        fitting = [
            Tiling(warpgroups, keys, *slots, holds_query)
            for keys in range(most, 0, -16)
            for slots in _SLOTS
            if tile_bytes(2 * size, UNIT * warpgroups * slots[0] + keys * slots[1])
            + tile_bytes(2 * value_size, keys * slots[2])
            + has_mask * _mask_bytes(keys, warpgroups, slots[1])
            + warpgroups * _term_bytes(terms, keys, slots[1])
            <= _TILE_BYTES
            and _fills_panels(terms, keys)
        ]
        yield from fitting[:1]
        # Short sequences and small blocks waste less of a narrow tile.
        if (warpgroups == 3 or has_mask) and any(x.keys > 64 for x in fitting):
            yield next(x for x in fitting if x.keys == 64)


def tile_bytes(row_bytes: int, rows: int) -> int:
    """In shared memory, where a row fills whole panels."""
    return math.ceil(row_bytes / _PANEL_BYTES) * _PANEL_BYTES * rows


def _mask_bytes(keys: int, warpgroups: int, slots: int) -> int:
    """Of each step's bits, of the units that are under way, and of the list of steps."""
    return warpgroups * (slots * UNIT // 8 * 32 * math.ceil(keys / 32) + 448) + 640


def _term_bytes(terms: Kinds, keys: int, slots: int) -> int:
    """For one warpgroup: of each step's bias and kept keys, and of the units that are under way."""
    bias = tile_bytes(terms.bias_bytes * keys, UNIT if terms.bias_has_lines else 8)
    return 0 if terms == Kinds() else slots * (bias + 2 * keys + 32) + 256 + 64 * terms.has_scales


def _fills_panels(terms: Kinds, keys: int) -> bool:
    """Else the TMA would read a part of the bias twice."""
    return not terms.bias_has_lines or terms.bias_bytes * keys % _PANEL_BYTES == 0


def _tilings_of(request: Request) -> Iterator[Tiling]:
    operands = request.operands
    return tilings(
        operands.query.shape[-1],
        operands.value.shape[-1],
        operands.has_any_mask,
        Kinds.of(operands),
    )


def fastest_tiling(request: Request) -> Tiling:
    candidates = (_evened(request, tiling) for tiling in _tilings_of(request))
    return min(candidates, key=lambda tiling: _time(request, tiling))


def tilings_for(request: Request) -> list[Tiling]:
    """One, or two for the device to choose from, once it has seen whether a mask is in blocks."""
    operands, fastest = request.operands, fastest_tiling(request)
    forms = (operands.mask, operands.mask_bits, operands.block_mask)
    may_be_blocks = any(x is not None and x.shape[-2] > 1 for x in forms)
    if not may_be_blocks or operands.kv_len < 1024 or _is_small(request):
        return [fastest]
    rows, columns = request.options.block_size or (128, 128)
    group = 1 if differs_within_group(operands) else operands.q_heads // operands.kv_heads
    # The units of an item should lie in one row of blocks, and its tiles in one column.
    warpgroups = 1 if rows % UNIT == 0 and rows // UNIT * group % 2 else 2
    widths = (64,) if columns % 128 == 64 else (128, 64)
    aligned = (x for x in _tilings_of(request) if x.warpgroups == warpgroups and x.keys in widths)
    return list(dict.fromkeys([fastest, next(aligned, fastest)]))


def _is_small(request: Request) -> bool:
    """Too short to be worth a kernel of its own."""
    operands = request.operands
    return (
        rows_on_a_device(request) * operands.q_len * operands.q_heads < 4 * MULTIPROCESSORS * UNIT
    )


def rows_on_a_device(request: Request) -> float:
    """A choice by them decides a row's last bits, which reproducible=True keeps alike."""
    if request.options.reproducible:
        return _USUAL_ROWS
    return math.prod(request.operands.batch) / request.site.devices


def _evened(request: Request, tiling: Tiling) -> Tiling:
    """With the narrowest tiles that cover a row in as few steps: two of 112 for 197 keys."""
    operands = request.operands
    if _is_small(request):
        return tiling
    steps = math.ceil(operands.kv_len / tiling.keys)
    keys = 16 * math.ceil(operands.kv_len / steps / 16)
    # With one or two steps, the narrower tiles gain more than a part of a panel costs.
    is_worth_it = steps <= 2 or _fills_panels(Kinds.of(operands), keys)
    return tiling._replace(keys=keys) if is_worth_it else tiling


def _time(request: Request, tiling: Tiling) -> float:
    operands = request.operands
    group, q_len, kv_len = operands.q_heads // operands.kv_heads, operands.q_len, operands.kv_len
    heads = rows_on_a_device(request) * operands.kv_heads
    if operands.spans is not None or operands.segment_ids is not None:
        sequences = math.ceil(q_len / _USUAL_SEQUENCE)
        heads, q_len, kv_len = heads * sequences, -(-q_len // sequences), -(-kv_len // sequences)
    units = math.ceil(q_len / UNIT) * group
    items = math.ceil(units / tiling.warpgroups)

    def time_of(item: int) -> int:
        end_unit = units - item * tiling.warpgroups
        first = max(end_unit - tiling.warpgroups, 0) // group * UNIT
        keys = _keys_seen(request, first, math.ceil(end_unit / group) * UNIT, q_len, kv_len)
        return (
            max(math.ceil(keys / tiling.keys), 1) * (tiling.keys + _STEP_OVERHEAD) + _ITEM_OVERHEAD
        )

    samples = min(items, 31)
    times = [time_of((2 * i + 1) * items // (2 * samples)) for i in range(samples)]
    mean, waves = statistics.fmean(times), heads * items / MULTIPROCESSORS
    if mean > 0.8 * max(times):  # There are no short items to fill the last wave with.
        waves = math.ceil(waves)
    return max(waves * mean, *times) * _time_of_a_key(request, tiling)


def _time_of_a_key(request: Request, tiling: Tiling) -> float:
    # Fewer warpgroups hide less of the softmax, which matters most to narrow heads.
    is_narrow = request.operands.query.shape[-1] + request.operands.value.shape[-1] <= 128
    factors = {4: 1.0, 3: 1.0, 2: 1.24 if is_narrow else 1.14, 1: 1.75}
    return factors[tiling.warpgroups] * tiling.warpgroups


def step_time(request: Request, tiling: Tiling) -> int:
    return round((tiling.keys + _STEP_OVERHEAD) * _time_of_a_key(request, tiling))


def _keys_seen(request: Request, first: int, end: int, q_len: int, kv_len: int) -> int:
    options = request.options
    shift = kv_len - q_len if options.bottom_right else 0
    begin = 0 if options.left is None else max(first + shift - options.left, 0)
    return (kv_len if options.right is None else min(end + shift + options.right, kv_len)) - begin
