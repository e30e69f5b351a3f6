"""cuDNN's answer to a request."""

import functools
from typing import Any

from jax import Array

from jax_fattn._engines.branches import with_structure
from jax_fattn._engines.cudnn import alibi, chunks, rewrites
from jax_fattn._engines.cudnn.few_queries import packing_for
from jax_fattn._engines.cudnn.review import judge
from jax_fattn._engines.fp8 import with_wide_cache
from jax_fattn._engines.padding import with_zero_padding
from jax_fattn._engines.pairs import TOO_MANY_PAIRS, is_affordable_as_pairs
from jax_fattn._engines.plain_pages import PlainPages
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._problem import Operands
from jax_fattn._problem.mask_forms import spelled_out

# The table of limits says in which forms, and on which GPUs.
_SUPPORTED = {
    *("query", "key", "value", "bias", "mask", "q_lengths", "kv_lengths", "segment_ids", "spans"),
    *("seeds", "page_table", "scale", "left", "right", "bottom_right", "logits_soft_cap"),
    *("dropout_rate", "shared_dropout", "reproducible", "precision"),
}
_TOO_MANY_PAIRS = Finding(
    TOO_MANY_PAIRS,
    "cuDNN takes a mask, key_ranges, block_mask, mask_mod, kv_segment_ids and a traced window only "
    "as a bias of all pairs, which would take over 2 GiB. Use is_causal, a static window, lengths "
    "or segment_ids, or shorter rows.",
)
_BESIDE_PAGES = Finding(
    "pages",
    "cuDNN reads no pages of FP8, and none under new_token_mask, a traced window, or for flat or "
    "reproducible calls a window that is not causal. Do without those, or use a dense cache.",
)
_WIDEST_BACKWARD = 256
_LESS_TRUE = Finding(
    "gradients",
    "cuDNN's gradients are less true than the others', so on a Hopper, and at head sizes above "
    f'{_WIDEST_BACKWARD}, it trains only if it is named. Pass implementation="cudnn" for that.',
)


def plan(request: Request) -> Answer:
    if request.hardware is None:
        return Refusal((Finding("device", "cuDNN needs a CUDA device."),))
    if request.hardware.fault:
        return Refusal((Finding("toolchain", request.hardware.fault),))
    given, cotangents = request.operands, request.cotangents
    operands = given._replace(query=_scaled(given.query, given), scales=None)
    # In a decoding step, the copy would take longer than the call.
    is_default = request.is_default_on_a_known_gpu
    may_copy = (request.is_trained or is_default) and operands.page_table is None
    if may_copy and not request.has_finite_padding:
        operands, cotangents = with_zero_padding(operands, cotangents)
    answer = _plan_any(request.replace(operands=operands, cotangents=cotangents))
    # Dropout must draw the same mask with and without a gradient.
    is_for_training = request.is_trained or request.options.dropout_rate
    is_needless = request.is_on_hopper or max(x.shape[-1] for x in given[:3]) > _WIDEST_BACKWARD
    if is_for_training and is_default and is_needless and isinstance(answer, Plan):
        return Refusal((_LESS_TRUE,))
    if isinstance(answer, Refusal) or not request.is_backward:
        return answer
    return answer.then(lambda grads: grads._replace(query=_scaled(grads.query, given)))


def _scaled(x: Array, operands: Operands) -> Array:
    """The query or its gradient, rounded again: cuDNN's backward takes no scale from the device."""
    if (scales := operands.scales) is None:
        return x
    if operands.page_table is not None:  # A row's sequences have one scale.
        scales = scales[:: operands.sequences[0] // operands.batch[0]]
    return (x.astype(scales.dtype) * scales).astype(x.dtype)


def _plan_any(request: Request) -> Answer:
    if request.operands.chunk_starts is not None:
        return chunks.plan_by_chunk(_plan_any, request)
    if request.operands.slopes is not None:
        return alibi.plan_as_bias(_plan_any, request)
    if request.operands.page_table is not None:
        return _plan_paged(request)
    return with_wide_cache(_plan_plain, request)


def _plan_paged(request: Request) -> Answer:
    pages = PlainPages(request.operands, request.options)
    if pages.operands.has_mask_or_window or pages.operands.cache_factors is not None:
        return Refusal((_BESIDE_PAGES,))

    def plan_of(operands: Operands) -> Any:
        return _plan_plain(request.replace(operands=operands, options=pages.options))

    if isinstance(answer := plan_of(pages.of_one_call()), Refusal):
        return answer
    copies = ("the values are copied out of the pool",) * bool(request.options.value_head_size)
    return answer.replace(
        run=lambda: pages.attend(lambda operands: plan_of(operands).run()),
        rewrites=(*pages.rewrites, *copies, *answer.rewrites),
        wants_structure=False,
    )


def _plan_plain(request: Request) -> Answer:
    is_affordable = is_affordable_as_pairs(
        request.operands, request.mapped_dims, request.site.devices
    )
    if not is_affordable and request.options.implementation != "cudnn":
        return Refusal((_TOO_MANY_PAIRS,))
    if request.operands.needs_spelling_out or request.operands.mask_bits is not None:
        return _plan_as_mask(request)
    if findings := request.beyond(_SUPPORTED, "cuDNN"):
        return Refusal(tuple(findings))
    facts, changes, refusals = judge(request)
    texts = tuple(text for _, text in changes)
    if refusals:
        return Refusal(refusals)
    if (packing := packing_for(request)) and (packed := packing.plan(request, _plan_part)):
        return packed
    run = rewrites.backward if request.is_backward else rewrites.forward
    return Plan("cudnn", functools.partial(run, request, facts), texts, wants_structure=True)


def _plan_as_mask(request: Request) -> Answer:
    given = request.operands
    operands, options = spelled_out(given, request.options)
    answer = _plan_plain(request.replace(operands=operands, options=options))
    if isinstance(answer, Refusal) or not given.needs_spelling_out:
        return answer
    text = "cuDNN gets a mask of all pairs, which lasts only for the call"
    return answer.replace(rewrites=(text, *answer.rewrites))


def _plan_part(request: Request) -> Answer:
    """A problem that a rewrite has made. It is no other engine's business."""
    return with_structure(request, _plan_plain)
