"""What the Hopper forward takes, where it is the fastest, and its call."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jax_fattn._engines.hopper.common import (
    SUPPORTED_FORWARD,
    aligned,
    attributes,
    forward_attributes,
    forward_layouts,
    forward_results,
    limits,
    rewrites,
)
from jax_fattn._engines.hopper.masks import differs_within_group, mask_arguments
from jax_fattn._engines.hopper.terms import term_arguments
from jax_fattn._engines.hopper.tilings import (
    LONG_CACHE,
    MULTIPROCESSORS,
    Tiling,
    step_time,
    tilings_for,
)
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._engines.structure import capacities
from jax_fattn._ffi import native
from jax_fattn._ffi.layouts import Layouts
from jax_fattn._ffi.targets import HOPPER_FORWARD
from jax_fattn._problem import Results
from jax_fattn._problem.visibility import with_band_in_window

_SPLIT_FROM_KEYS = 1536  # As in xla_ffi/launch/forward.cc.


def plan(request: Request) -> Answer:
    if findings := request.beyond(SUPPORTED_FORWARD) or list(_own_limits(request)):
        return Refusal(tuple(findings))
    run = functools.partial(_run, request)
    return Plan("hopper", run, rewrites(request.operands), is_preferred=_is_faster(request))


def _own_limits(request: Request) -> Iterator[Finding]:
    yield from limits(request)
    operands = request.operands
    if not operands.is_static:
        return
    # The kernels count tokens, vectors and spans in 32 bits.
    rows, longest = math.prod(operands.batch), max(operands.q_len, operands.kv_len)
    counts = (operands.q_len * operands.q_heads, operands.kv_len, _sequences(request))
    # So many wide vectors fit no device, so they are sure to be spread.
    shards = request.site.devices if operands.query.shape[-1] >= 64 else 1
    if longest > 2**28 or rows * max(counts) > 2**30 * shards:
        yield Finding("size", "it takes up to 2**30 vectors, in rows of 2**28. Split the call.")


def _is_faster(request: Request) -> bool:
    """Than cuDNN, which spreads a single query's keys over the GPU, also under a mask."""
    operands = request.operands
    if operands.slopes is not None or operands.has_lengths:  # cuDNN would get a bias, or a copy.
        return True
    if operands.scales is not None:  # It would round the query again.
        return True
    if operands.segment_ids is not None or request.options.return_max_logits:
        return True
    is_short = operands.kv_len < LONG_CACHE and not operands.has_any_mask
    return operands.q_len > 1 or is_short or operands.needs_spelling_out


def _sequences(request: Request) -> int:
    """In a row, of those whose lengths only the device knows."""
    operands = request.operands
    if operands.has_any_mask:
        return 0
    if operands.segment_ids is not None:
        return capacities(operands.q_len, request.options.max_segments)[-1]
    return int(operands.has_lengths) if operands.spans is None else operands.spans.shape[-2]


def _row_bytes(request: Request, layouts: Layouts, tilings: list[Tiling]) -> int:
    """Of the workspace."""
    operands = layouts.operands
    if not operands.has_any_mask:
        return native.hopper_forward_row_bytes(
            _sequences(request), operands.segment_ids is not None
        )
    # Room for two parts of split jobs on each multiprocessor, if there can be so many.
    shares = math.prod(operands.batch) * layouts.copies(layouts.kv_heads)
    wanted = math.ceil(2 * MULTIPROCESSORS * request.site.devices / shares)
    possible = math.ceil(operands.q_len / 64) * operands.q_heads * (operands.kv_len // 512)
    return native.hopper_masked_row_bytes(
        operands.q_len,
        layouts.kv_heads,
        layouts.group,
        differs_within_group(operands),
        operands.value.shape[-1],
        tilings,
        min(wanted, possible, 2 * MULTIPROCESSORS) if operands.kv_len >= _SPLIT_FROM_KEYS else 0,
    )


def _run(request: Request) -> Results:
    given, options = with_band_in_window(request.operands, request.options)
    layouts = Layouts(aligned(given), request.site)
    value, terms = layouts.operands.value, term_arguments(layouts, options)
    has_ids = given.segment_ids is not None
    mask, tilings = mask_arguments(layouts, options), tilings_for(request)
    named = layouts.row_values(ids_by_side=given.has_any_mask) + mask.named + terms.named
    results = forward_layouts(request, layouts, value.shape[-1])
    configuration = {
        "capacity": np.int64(_sequences(request) if has_ids else 0),
        "ways": tuple(int(n) for x in tilings for n in (*x, step_time(request, x))),
        **forward_attributes(request),
        **mask.attributes,
        **terms.attributes,
    }
    workspace = layouts.workspace_by_row(_row_bytes(request, layouts, tilings))
    returned = layouts.call(
        HOPPER_FORWARD,
        [],
        named,
        results,
        attributes(layouts.operands, options) | configuration,
        workspace,
    )
    return forward_results(request, returned)
