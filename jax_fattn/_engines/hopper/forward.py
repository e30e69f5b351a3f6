"""What the Hopper forward takes, and its call."""

import functools
import math
from typing import Any

import jax.numpy as jnp

from jax_fattn._engines.hopper.forward_tilings import (
    EIGHT_BIT_KEYS,
    UNIT,
    needs_jobs,
    step_time,
    tilings_for,
)
from jax_fattn._engines.hopper.limits import findings_on, spans_in_a_row
from jax_fattn._engines.hopper.slices import sliced_config, workers
from jax_fattn._engines.native.call import Call, rewrites, shape_of
from jax_fattn._engines.native.config import aligned_sizes
from jax_fattn._engines.native.limits import MOST_MASKED_DIMS, MOST_TOKENS, MOST_VECTORS, TOO_LARGE
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._ffi import native
from jax_fattn._ffi.targets import HOPPER_FORWARD
from jax_fattn._problem import Results
from jax_fattn._problem.tiles import seen_keys

_LEAST_SPLIT_KEYS = 512  # This is kLeastSplitKeys in xla_ffi/launch/forward.cc.


def plan(request: NativeRequest) -> Answer:
    if findings := findings_on(request) or size_limits(request):
        return Refusal(tuple(findings))
    texts = rewrites(request, shares_pool=sliced_config(request).shares_pool)
    return Plan("hopper", functools.partial(run, request), texts)


def size_limits(request: NativeRequest) -> list[Finding]:
    operands = request.operands
    counts = (operands.q_len * operands.q_heads, operands.kv_len, spans_in_a_row(request))
    # So many wide vectors fit no device, so they are sure to be spread.
    shards = request.site.devices if operands.query.shape[-1] >= 64 else 1
    is_too_long = max(operands.q_len, operands.kv_len) > MOST_TOKENS
    has_too_many = math.prod(operands.batch) * max(counts) > MOST_VECTORS * shards
    return [TOO_LARGE] * (is_too_long or has_too_many)


def _slots_of_a_row(call: Call) -> int:
    """Split jobs get two for each worker, if there can be so many."""
    operands, most = call.operands, 2 * workers(call.request)
    if not operands.has_any_mask or (splits := operands.kv_len // _LEAST_SPLIT_KEYS) < 3:
        return 0
    shares = math.prod(operands.batch) * call.layouts.copies(operands.kv_heads)
    possible = math.ceil(operands.q_len / UNIT) * operands.q_heads * splits
    return min(math.ceil(most * call.request.site.devices / shares), possible, most)


def can_split(request: NativeRequest) -> bool:
    """Only the jobs of a mask are split, so it must have one or be able to take one.

    Where those splits fall depends on the batch. And a mask's tiles may begin before a window,
    where a cache may hold NaN.
    """
    operands, options = request.operands, request.options
    has_window = options.left is not None or operands.window is not None
    is_bound = operands.spans is not None or options.reproducible or has_window
    return operands.has_any_mask or not (is_bound or len(operands.batch) > MOST_MASKED_DIMS)


def _with_jobs(request: NativeRequest) -> NativeRequest:
    """A call that needs splits gets a mask that hides nothing."""
    operands, options = request.operands, request.options
    wants_jobs = needs_jobs(request) and "jobs without a mask" not in request.tuning.without
    if operands.has_any_mask or not (can_split(request) and wants_jobs):
        return request
    if operands.segment_ids is not None:
        return request.replace(operands=operands._replace(kv_segment_ids=operands.segment_ids))
    return request.replace(
        operands=operands._replace(block_mask=jnp.ones((1,) * operands.query.ndim, bool)),
        options=options.replace(block_size=(operands.q_len, operands.kv_len)),
    )


def run(request: NativeRequest) -> Results:
    quantization = request.options.quantization
    seen = seen_keys(request.operands, request.options) if quantization else None
    request = _with_jobs(request)
    operands, spans = request.operands, spans_in_a_row(request)
    has_ids = operands.segment_ids is not None and not operands.has_any_mask
    untiled = sliced_config(request).replace(
        has_ids=has_ids,
        has_int8_logits=quantization is not None,
        has_fp8_values=quantization == "int8_fp8" or operands.descale is not None,
        sums_exactly=operands.descale is not None
        and (request.with_residual or operands.sinks is not None),
    )
    if not untiled.has_partner:  # Sizes that are multiplied alike then share a kernel.
        size, value_size = aligned_sizes(operands, 16)
        untiled = untiled.replace(head_size=size, value_size=value_size)
    call = Call(
        request,
        ids_by_side=operands.has_any_mask,
        shares_pool=untiled.shares_pool,
        least_cell=EIGHT_BIT_KEYS if untiled.has_eight_bits else 1,
    )
    if operands.score_mod is not None:
        untiled = untiled.replace(has_aligned_keys=not spans)
    config, *others = configs = [untiled.replace(tiling=x) for x in tilings_for(request, untiled)]
    attributes: dict[str, Any] = {"most_runs": spans}
    for other in others:
        attributes["other_config"] = other.source()
        attributes["step_time"] = step_time(request, config.tiling)
        attributes["other_step_time"] = step_time(request, other.tiling)
    row = shape_of(request, *configs, rows=1, spans=spans)
    row_bytes = native.forward_bytes(row, _slots_of_a_row(call))
    results, workspace = call.like_results(config), call.layouts.workspace_by_row(row_bytes)
    if config.has_eight_bits:
        head_bytes = native.eight_bit_bytes(shape_of(request, config, rows=1, kv_heads=1))
        results["eight_bits"] = call.layouts.workspace_by_head(head_bytes)
    named = {} if seen is None else {"seen_keys": call.layouts.per_row(seen.astype(jnp.int32))}
    got = call.launch(HOPPER_FORWARD, config, named, results, workspace, **attributes)
    return call.results(config, got)
