"""What the serving kernel takes, where it is faster than the Hopper forward, and its call."""

import functools
import math
from collections.abc import Iterator

from jax_fattn._engines.hopper import serving_tilings
from jax_fattn._engines.hopper.common import (
    attributes,
    forward_attributes,
    forward_layouts,
    forward_results,
    type_limits,
)
from jax_fattn._engines.hopper.serving_tilings import Cache, Tiling
from jax_fattn._engines.hopper.tilings import LONG_CACHE, MULTIPROCESSORS, UNIT, rows_on_a_device
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._ffi import native
from jax_fattn._ffi.layouts import Layouts
from jax_fattn._ffi.targets import HOPPER_SERVING
from jax_fattn._problem import Results
from jax_fattn._problem.visibility import with_band_in_window

_SUPPORTED = {
    *("query", "key", "value", "q_lengths", "kv_lengths", "sinks", "cache_factors", "window"),
    *("scale", "left", "right", "bottom_right", "soft_cap", "reproducible", "precision"),
    *("slopes", "counts_from_end", "scales"),
}
_BESIDE_PAGES = {"page_table", "spans", "new_token_mask"}
_WORD_BYTES = 16
_SPLIT_ITEMS_OF_A_SEQUENCE, _MOST_SPLIT_ITEMS = 400, 2048  # More than a plan usually wants.
_MOST_PARTIAL_BYTES = 32 << 20


def plan(request: Request) -> Answer:
    is_paged = request.operands.page_table is not None
    supported = _SUPPORTED | _BESIDE_PAGES if is_paged else _SUPPORTED
    findings = request.beyond(supported) or list(type_limits(request)) or list(_limits(request))
    if findings:
        return Refusal(tuple(findings))
    return Plan("hopper", functools.partial(_run, request))


def _limits(request: Request) -> Iterator[Finding]:
    operands, cache = request.operands, _cache_of(request)
    sizes = f"these are {cache.head_size} and {cache.value_size}"
    multiple = _WORD_BYTES // operands.key.dtype.itemsize
    if cache.head_size % multiple or cache.value_size % multiple:
        text = f"it reads a cache whose head sizes are multiples of {multiple}, and {sizes}"
        yield Finding("paged head size", f"{text}. Pad the heads of the pool when you make it.")
    elif (cache.value_size > 256 and cache.value_size not in (384, 512)) or cache.head_size > 576:
        text = "it takes keys of up to 576 entries, and values of up to 256, or of 384 or 512"
        yield Finding("head size", f"{text}, and {sizes}.")
    # The kernels count tokens and vectors in 32 bits.
    counts = (math.prod(operands.query.shape[:-1]), math.prod(operands.key.shape[:-2]))
    if max(operands.q_len, operands.kv_len) > 2**28 or max(counts) > 2**30:
        yield Finding("size", "it takes up to 2**30 vectors, in rows of 2**28. Split the call.")


def is_faster(request: Request) -> bool:
    """Than the forward, which gives each head a tile of its own and splits no keys."""
    operands = request.operands
    if operands.cache_factors is not None:
        return True
    q_len, kv_len = operands.q_len, operands.kv_len
    if q_len <= 16:
        return kv_len >= (256 if operands.q_heads > operands.kv_heads else LONG_CACHE)
    units = rows_on_a_device(request) * operands.q_heads * math.ceil(q_len / UNIT)
    return kv_len >= LONG_CACHE and q_len <= 256 and units <= MULTIPROCESSORS


def _cache_of(request: Request) -> Cache:
    operands = request.operands
    return Cache(
        operands.key.shape[-1],
        operands.value.shape[-1],
        is_fp8=operands.cache_factors is not None,
        shares_pool=request.options.value_head_size is not None,
    )


def _tiling(request: Request) -> Tiling:
    operands = request.operands
    has_one_unit = operands.q_len * operands.q_heads <= UNIT * operands.kv_heads
    # The tiling decides the last bits, which must then not follow the longest query.
    has_one_unit &= not request.options.reproducible
    return serving_tilings.tiling_for(_cache_of(request), has_one_unit)


def _row_bytes(request: Request, layouts: Layouts) -> int:
    """Of the workspace."""
    operands = request.operands
    rows, value_size = math.prod(operands.batch), operands.value.shape[-1]
    sequences = math.prod(operands.sequences) // rows
    if request.options.reproducible:
        per_head = native.hopper_fixed_partials(operands.q_len, operands.kv_len)
        return native.hopper_serving_bytes(
            sequences, sequences * operands.q_heads * per_head, value_size
        )
    per_item = min(operands.q_len * layouts.group, 2 * UNIT)
    items = min(_SPLIT_ITEMS_OF_A_SEQUENCE * rows * sequences, _MOST_SPLIT_ITEMS)
    wanted = min(items * per_item, _MOST_PARTIAL_BYTES // (4 * value_size))
    copies = layouts.copies(layouts.kv_heads)
    shards = copies if layouts.is_paged else layouts.devices
    possible = operands.q_len * operands.q_heads * (operands.kv_len // UNIT)
    partials = min(math.ceil(wanted * shards / (rows * copies)), wanted, possible)
    return native.hopper_serving_bytes(sequences, partials, value_size)


def _run(request: Request) -> Results:
    given, options = with_band_in_window(request.operands, request.options)
    cache, tiling = _cache_of(request), _tiling(request)
    layouts = Layouts(given._replace(value=given.key) if cache.shares_pool else given, request.site)
    configuration = {
        "stored": given.key.dtype.name,
        "is_paged": layouts.is_paged,
        "shares_pool": cache.shares_pool,
        "reproducible": options.reproducible,
        "counts_from_end": options.counts_from_end,
        "has_few_vectors": given.q_len * layouts.group <= 8,
        "tiling": tuple(tiling),
        **forward_attributes(request),
    }
    returned = layouts.call(
        HOPPER_SERVING,
        [],
        layouts.row_values() + layouts.head_values(),
        forward_layouts(request, layouts, cache.value_size),
        attributes(given, options) | configuration,
        layouts.workspace_by_row(_row_bytes(request, layouts)),
    )
    return forward_results(request, returned)
