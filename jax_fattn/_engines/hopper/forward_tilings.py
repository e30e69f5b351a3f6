"""How the Hopper forward cuts its work: the tilings that fit, and a model of their times."""

import dataclasses
import math
import statistics
from collections.abc import Iterator

from jax_fattn._engines.hopper.slices import workers
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.masks import differs_within_group
from jax_fattn._engines.native.request import NativeRequest

UNIT = 64  # The query vectors of one warpgroup.
EIGHT_BIT_KEYS = 128  # This is kBlockKeys in xla_ffi/kernels/sm90/eight_bits/params.h.
_PANEL_BYTES = 128
_TILE_BYTES = 226 << 10  # Shared memory, less the barriers and lists.
_STAGES = ((2, 4, 4), (2, 3, 3), (2, 2, 2), (1, 3, 3), (1, 2, 2))
# By warpgroups: (largest value size, keys in a tile) that the registers hold.
_KEYS = {
    4: ((64, 64),),
    3: ((64, 128), (80, 112), (112, 96), (128, 80)),
    2: ((128, 128), (192, 96), (256, 80)),
    1: ((128, 128), (256, 64)),
}
# These are in the time of one key, measured on an H100.
_STEP_OVERHEAD, _ITEM_OVERHEAD = 16, 64
_KEYS_OF_JOBS = 2200
_SHORT_ROW = 512
_USUAL_SEQUENCE = 2048  # A sequence is taken to be so long where only the device knows.
_SMALL_WAVES = 4  # A call of fewer units for each multiprocessor is not worth a kernel of its own.
_LEAST_KEYS_FOR_BLOCKS = 1024  # Shorter rows gain too little from a second kernel.
# Fewer warpgroups hide less of the softmax, which matters most to narrow heads.
_SLOWDOWNS = {4: 1.0, 3: 1.0, 2: 1.14, 1: 1.75}
_NARROW_SLOWDOWNS = _SLOWDOWNS | {2: 1.24}


@dataclasses.dataclass(frozen=True)
class Tiling:
    warpgroups: int
    key_tile: int
    query_stages: int
    key_stages: int
    value_stages: int
    holds_query: bool  # The query stays in registers.


def tilings(config: Config) -> Iterator[Tiling]:
    size, value_size = config.head_size, config.value_size
    if config.has_partner:
        yield from (_tiling_of_slices(config, warpgroups) for warpgroups in (2, 1))
        return
    if config.has_eight_bits:
        yield from _tilings_of_eight_bits(config)
        return
    widest = max(size, value_size)
    # A fourth warpgroup hides more waits, where a bias or a short row has no use for wide tiles.
    takes_four = widest <= 64 and not (config.has_slopes or config.has_dropout or config.has_mask)
    is_plain = not (config.constants or config.has_scales or config.has_ids or config.finds_max)
    most_warpgroups = 4 if takes_four and (config.bias or is_plain) else 3
    for warpgroups in range(most_warpgroups if widest <= 128 else 2, 0, -1):
        most = next(keys for limit, keys in _KEYS[warpgroups] if value_size <= limit)
        holds_query = widest <= {4: 0, 3: 0, 2: 80, 1: 128}[warpgroups]
        candidates = (
            Tiling(warpgroups, keys, *stages, holds_query)
            for keys in range(most, 0, -16)
            for stages in _STAGES
        )
        fitting = [x for x in candidates if _fits(config, x)]
        yield from fitting[:1]
        # Short sequences and small blocks waste less of a narrow tile.
        if (warpgroups == 3 or config.has_mask) and any(x.key_tile > 64 for x in fitting):
            yield next(x for x in fitting if x.key_tile == 64)


def _tilings_of_eight_bits(config: Config) -> Iterator[Tiling]:
    size, has_fp8_values = config.value_size, config.has_fp8_values
    keys = EIGHT_BIT_KEYS if has_fp8_values or size <= 128 else 64
    for warpgroups in range(3 if size <= (128 if has_fp8_values else 64) else 2, 0, -1):
        holds_query = not has_fp8_values and warpgroups < 3 and size <= 128
        candidates = (Tiling(warpgroups, keys, *x, holds_query) for x in _STAGES)
        yield next(x for x in candidates if _fits(config, x))


def _tiling_of_slices(config: Config, warpgroups: int) -> Tiling:
    """Shared memory bounds a product of under 64 keys, so the stages give way first."""
    stages = [(3, 3), (2, 2)] + [(2, 1), (1, 1)] * (not config.shares_pool)
    candidates = (
        Tiling(warpgroups, keys, 1, *own, holds_query=False) for keys in (64, 32) for own in stages
    )
    return next(x for x in candidates if _fits(config, x))


def _fits(config: Config, tiling: Tiling) -> bool:
    own = config.of_a_slice(1 + config.has_partner)
    size, value_size = own.head_size, own.value_size
    warpgroups, keys, stages = tiling.warpgroups, tiling.key_tile, tiling.key_stages
    vectors = UNIT * warpgroups * tiling.query_stages + keys * stages
    total = tile_bytes(size if config.has_eight_bits else 2 * size, vectors)
    values = (
        tile_bytes(keys, value_size + 8)
        if config.has_fp8_values
        else tile_bytes(2 * value_size, keys)
    )
    total += values * tiling.value_stages * (not config.shares_pool)
    total += config.has_eight_bits * _scale_bytes(keys, warpgroups, stages)
    total += config.has_mask * _mask_bytes(keys, warpgroups, stages)
    total += config.reads_score_arrays * warpgroups * _score_bytes(config, keys, stages)
    total += config.has_partner * 4 * UNIT * keys  # The partner's logits arrive there.
    return total <= _TILE_BYTES and _fills_panels(config, keys)


def tile_bytes(row_bytes: int, rows: int) -> int:
    """The bytes of rows in shared memory, where a row fills whole panels."""
    return math.ceil(row_bytes / _PANEL_BYTES) * _PANEL_BYTES * rows


def _mask_bytes(keys: int, warpgroups: int, stages: int) -> int:
    bits, units_under_way, list_of_steps = UNIT // 8 * 32 * math.ceil(keys / 32), 448, 640
    return warpgroups * (stages * bits + units_under_way) + list_of_steps


def _scale_bytes(keys: int, warpgroups: int, stages: int) -> int:
    of_queries, units_under_way, of_keys = 4 * 8 * UNIT, 512, 2 * 10 * keys
    return warpgroups * (of_queries + units_under_way) + stages * of_keys


def _score_bytes(config: Config, keys: int, stages: int) -> int:
    """One warpgroup needs so many."""
    bias = tile_bytes(config.bias_bytes * keys, UNIT if config.bias_has_lines else 8)
    kept_keys, prefetched = 2 * keys + 32, 256 * bool(config.score_mod)
    units_under_way = 256 + 64 * (config.has_scales or bool(config.score_mod or config.mask_mod))
    return stages * (bias + kept_keys) + units_under_way + prefetched


def _fills_panels(config: Config, keys: int) -> bool:
    """Else the TMA would read a part of the bias twice."""
    return not config.bias_has_lines or config.bias_bytes * keys % _PANEL_BYTES == 0


def share_filled(request: NativeRequest) -> float:
    """The call has so many units for each worker."""
    operands = request.operands
    units = request.rows_to_fill_with * operands.q_heads * math.ceil(operands.q_len / UNIT)
    return units / workers(request)


def keys_saved_by_splits(request: NativeRequest) -> float:
    """This is a time, in that of a lone warpgroup for a key of a head of 128."""
    operands, share = request.operands, share_filled(request)
    features = operands.features
    keys = _keys_seen(request, 0, operands.q_len, operands.q_len, operands.kv_len)
    return (share <= 1) * keys * (1 - 0.75 * share) * (features + 64) / 320


def needs_jobs(request: NativeRequest) -> bool:
    """Whether splits save more than the kernels that list and merge jobs cost."""
    return keys_saved_by_splits(request) >= _KEYS_OF_JOBS


def tilings_for(request: NativeRequest, config: Config) -> list[Tiling]:
    """One, or two for the device to choose from, once it has seen whether a mask is in blocks."""
    if given := request.tuning.of_type(Tiling):
        return given
    operands, candidates = request.operands, list(tilings(config))
    if operands.kv_len > _SHORT_ROW or operands.spans is not None:
        candidates = [x for x in candidates if x.warpgroups < 4 or config.bias]
    elif not _is_small(request) and not config.has_eight_bits:
        # Too few steps would use a query for its load to pay.
        candidates = [dataclasses.replace(x, holds_query=False) for x in candidates]
    fastest = min(
        (_evened(request, config, x) for x in candidates), key=lambda x: _time(request, x)
    )
    forms = (operands.mask, operands.mask_bits, operands.block_mask)
    may_be_blocks = any(x is not None and x.shape[-2] > 1 for x in forms) or operands.mask_mod
    if not may_be_blocks or operands.kv_len < _LEAST_KEYS_FOR_BLOCKS or _is_small(request):
        return [fastest]
    rows, columns = request.options.block_size or (128, 128)
    group = 1 if differs_within_group(operands) else operands.group
    # The units of an item should lie in one row of blocks, and its tiles in one column.
    warpgroups = 1 if rows % UNIT == 0 and rows // UNIT * group % 2 else 2
    widths = (64,) if columns % 128 == 64 and not config.has_eight_bits else (128, 64)
    aligned = (x for x in tilings(config) if x.warpgroups == warpgroups and x.key_tile in widths)
    return list(dict.fromkeys([fastest, next(aligned, fastest)]))


def _is_small(request: NativeRequest) -> bool:
    vectors = request.rows_on_a_device * request.operands.q_len * request.operands.q_heads
    return vectors < _SMALL_WAVES * workers(request) * UNIT


def _evened(request: NativeRequest, config: Config, tiling: Tiling) -> Tiling:
    """Takes the narrowest tiles that cover a row in as few steps: two of 112 for 197 keys."""
    if _is_small(request) or config.has_eight_bits:
        return tiling
    steps = math.ceil(request.operands.kv_len / tiling.key_tile)
    keys = 16 * math.ceil(request.operands.kv_len / steps / 16)
    # With one or two steps, the narrower tiles gain more than a part of a panel costs.
    is_worth_it = steps <= 2 or _fills_panels(config, keys)
    return dataclasses.replace(tiling, key_tile=keys) if is_worth_it else tiling


def _time(request: NativeRequest, tiling: Tiling) -> float:
    operands = request.operands
    group, q_len, kv_len = operands.group, operands.q_len, operands.kv_len
    heads = request.rows_on_a_device * operands.kv_heads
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
            max(math.ceil(keys / tiling.key_tile), 1) * (tiling.key_tile + _STEP_OVERHEAD)
            + _ITEM_OVERHEAD
        )

    samples = min(items, 31)
    times = [time_of((2 * i + 1) * items // (2 * samples)) for i in range(samples)]
    mean, waves = statistics.fmean(times), heads * items / workers(request)
    if operands.has_any_mask and needs_jobs(request):  # Its jobs are split.
        return waves * mean * _time_of_a_key(request, tiling)
    if mean > 0.8 * max(times):  # There are no short items to fill the last wave with.
        waves = math.ceil(waves)
    return max(waves * mean, *times) * _time_of_a_key(request, tiling)


def _time_of_a_key(request: NativeRequest, tiling: Tiling) -> float:
    is_narrow = request.operands.features <= 128
    return (_NARROW_SLOWDOWNS if is_narrow else _SLOWDOWNS)[tiling.warpgroups] * tiling.warpgroups


def step_time(request: NativeRequest, tiling: Tiling) -> int:
    return round((tiling.key_tile + _STEP_OVERHEAD) * _time_of_a_key(request, tiling))


def mean_keys_seen(request: NativeRequest) -> float:
    """The band shows a query so many."""
    q_len, kv_len, samples = request.operands.q_len, request.operands.kv_len, 16
    queries = ((2 * i + 1) * q_len // (2 * samples) for i in range(samples))
    return statistics.fmean(max(_keys_seen(request, i, i + 1, q_len, kv_len), 0) for i in queries)


def _keys_seen(request: NativeRequest, first: int, end: int, q_len: int, kv_len: int) -> int:
    options = request.options
    shift = kv_len - q_len if options.bottom_right else 0
    begin = 0 if options.left is None else max(first + shift - options.left, 0)
    return (kv_len if options.right is None else min(end + shift + options.right, kv_len)) - begin
