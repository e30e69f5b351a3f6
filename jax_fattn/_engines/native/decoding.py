"""What the decoding kernels of both engines take, and their call."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax_fattn._engines.native import limits
from jax_fattn._engines.native.call import Call, rewrites, shape_of
from jax_fattn._engines.native.config import Config, aligned_sizes
from jax_fattn._engines.native.masks import differs_within_group
from jax_fattn._engines.native.request import NativeRequest, with_band_in_mask, with_one_mask
from jax_fattn._engines.plan import Answer, Engine, Finding, Plan, Refusal
from jax_fattn._ffi import native
from jax_fattn._ffi.hardware import Hardware
from jax_fattn._problem import Operands, Results

_ROWS = limits.ROWS | {"cache_factors", "score_mod"}
_PAGES = limits.ALWAYS | {"cache_factors", "page_table", "spans", "new_token_mask", "score_mod"}
_LEAST_COPY_BYTES = 4
# Of a dense cache it takes so many queries in float32, and so many with a mask or a bias.
_MOST_WIDE_QUERIES, _MOST_PAIRED_QUERIES = 16, 256
_MOST_LISTED_KEYS = 2**26
# A schedule seldom wants more split items than these for each block.
_SPLITS_OF_A_SEQUENCE, _MOST_SPLITS = 3, 16
_MOST_SLOT_BYTES = 32 << 20
_LEAST_SPLIT_KEYS = 256  # This is kLeastKeys in xla_ffi/kernels/decoding/schedule.cuh.


class Kernel(NamedTuple):
    engine: Engine
    target: str
    # It gets the config, and the most vectors that a sequence can have for a key/value head.
    tiling_for: Callable[[Config, float, Hardware], Any]


def plan(kernel: Kernel, request: NativeRequest) -> Answer:
    operands = request.operands
    findings = request.beyond(_ROWS if operands.page_table is None else _PAGES)
    findings += [Finding("backward", "it has no backward.")] * request.is_backward
    if (
        findings := findings
        or list(limits.type_limits(request, "float32"))
        or list(_limits(request))
    ):
        return Refusal(tuple(findings))
    texts = rewrites(request, pads_cache=not _is_read_in_place(operands), shares_pool=True)
    return Plan(kernel.engine, functools.partial(_run, kernel, request), texts)


def _is_read_in_place(operands: Operands) -> bool:
    return not any(x.shape[-1] * x.itemsize % _LEAST_COPY_BYTES for x in operands[1:3])


def _limits(request: NativeRequest) -> Iterator[Finding]:
    operands, is_paged = request.operands, request.operands.page_table is not None
    size, value_size = aligned_sizes(operands)
    sizes = f"these are {operands.key.shape[-1]} and {operands.value.shape[-1]}"
    if is_paged and not _is_read_in_place(operands):
        multiple = _LEAST_COPY_BYTES // operands.key.itemsize
        text = f"it reads a pool whose head sizes are multiples of {multiple}, and {sizes}"
        yield Finding("paged head size", f"{text}. Pad the heads of the pool when you make it.")
    elif request.is_wide and max(size, value_size) > 256:
        yield Finding("head size", f"it takes head sizes up to 256 in float32, and {sizes}.")
    elif (value_size > 256 and value_size not in (384, 512)) or size > 576:
        text = "it takes keys of up to 576 entries, and values of up to 256, or of 384 or 512"
        yield Finding("head size", f"{text}, and {sizes}.")
    has_pairs = request.is_masked or operands.bias is not None
    most = _MOST_WIDE_QUERIES if request.is_wide else _MOST_PAIRED_QUERIES
    if (has_pairs or request.is_wide) and not is_paged and operands.q_len > most:
        yield Finding("queries", f"it takes such a call with up to {most} queries.")
    yield from limits.batch_limits(request)
    yield from limits.mod_limits(request, reads_mask_mod=False)
    if has_pairs and operands.kv_len > _MOST_LISTED_KEYS:
        yield limits.TOO_LARGE
    vectors = max(math.prod(operands.query.shape[:-1]), math.prod(operands.key.shape[:-2]))
    if max(operands.q_len, operands.kv_len) > limits.MOST_TOKENS or vectors > limits.MOST_VECTORS:
        yield limits.TOO_LARGE


def _config(kernel: Kernel, call: Call) -> Config:
    request, operands, options = call.request, call.operands, call.request.options
    vectors = operands.q_len * operands.group
    config = Config.of(
        request,
        has_mask=False,
        asks_mask=request.is_masked,
        stored=operands.key.dtype.name,
        stored_head_size=operands.key.shape[-1],
        stored_value_size=operands.value.shape[-1],
        shares_pool=options.value_head_size is not None,
        has_few_vectors=vectors <= 8,
        ptx=request.ptx,
    )
    # The tiling decides the last bits, which must then not follow the longest query.
    most = math.inf if options.reproducible else vectors
    assert request.hardware is not None
    tiling = kernel.tiling_for(config, most, request.hardware)
    return config.replace(tiling=request.tuning.instead_of(tiling))


def _slots_of_a_row(call: Call, tiling: Any) -> int:
    """A slot holds the results of one vector in one split."""
    operands, layouts = call.operands, call.layouts
    per_item = min(operands.q_len * layouts.group, tiling.item_vectors)
    one_wave = call.request.multiprocessors * tiling.blocks * per_item
    waves = min(_SPLITS_OF_A_SEQUENCE * math.prod(operands.sequences), _MOST_SPLITS)
    copies = layouts.copies(layouts.kv_heads)
    shards = copies if layouts.is_paged else layouts.devices

    def share_of(slots: int) -> int:
        slots = min(slots, _MOST_SLOT_BYTES // (4 * call.value_size))
        return min(math.ceil(slots * shards / (math.prod(operands.batch) * copies)), slots)

    def for_splits_of(keys: int) -> int:
        return operands.q_len * operands.q_heads * math.ceil(operands.kv_len / keys)

    # Splits get shorter than the least only to fill one wave, and then a tile may have two.
    possible = max(for_splits_of(_LEAST_SPLIT_KEYS), share_of(one_wave))
    return min(share_of(waves * one_wave), possible, 2 * for_splits_of(tiling.key_tile))


def _is_key_mask(request: NativeRequest) -> bool:
    """Whether all the queries of a key/value head see the same keys."""
    operands = request.operands
    forms = (operands.mask, operands.block_mask, operands.key_ranges)
    has_lines = any(x is not None and x.shape[-2] > 1 for x in forms)
    has_lines |= any(
        x is not None for x in (operands.mask_bits, operands.segment_ids, operands.mask_mod)
    )
    return (operands.q_len == 1 or not has_lines) and not differs_within_group(operands)


def _run(kernel: Kernel, request: NativeRequest) -> Results:
    operands, options = request.operands, request.options
    # A bias is read in whole words, so a window must not decide where the tiles begin.
    has_window = options.left is not None or operands.window is not None
    if request.is_masked or (operands.bias is not None and has_window):
        request = with_band_in_mask(request)
    call = Call(
        with_one_mask(request),
        has_cells=False,
        pads_cache=not _is_read_in_place(operands),
        shares_pool=options.value_head_size is not None,
    )
    config = _config(kernel, call)
    row, is_fixed = shape_of(request, config, rows=1), options.reproducible
    slots = native.fixed_decode_slots(row) if is_fixed else _slots_of_a_row(call, config.tiling)
    attributes = {"has_fixed_split": is_fixed, "is_key_mask": _is_key_mask(request)}
    return call.forward(kernel.target, config, native.decode_bytes(row, slots), **attributes)
