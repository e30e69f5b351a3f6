"""cuDNN's answer to a request."""

import functools

from jax_fattn._engines.branches import with_structure
from jax_fattn._engines.cudnn import rewrites
from jax_fattn._engines.cudnn.few_queries import packing_for
from jax_fattn._engines.cudnn.review import judge
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._problem.fp8 import narrowed, widened

# The table of limits says in which forms, and on which GPUs.
_SUPPORTED = {
    *("query", "key", "value", "bias", "mask", "q_lengths", "kv_lengths", "segment_ids", "spans"),
    *("seeds", "descale", "page_table", "scale", "left", "right", "bottom_right", "soft_cap"),
    *("dropout_rate", "shared_dropout", "reproducible", "precision"),
}


def plan(request: Request) -> Answer:
    if request.hardware is None:
        return Refusal((Finding("device", "cuDNN needs a CUDA device."),))
    if findings := request.beyond(_SUPPORTED):
        return Refusal(tuple(findings))
    operands, (facts, changes, refusals) = request.operands, judge(request)
    texts = tuple(text for _, text in changes)
    if operands.descale is not None and (refusals or facts.dtype.itemsize > 1):
        wide = _plan_part(request.replace(operands=widened(operands)))
        if isinstance(wide, Refusal):
            return wide
        return wide.then(lambda results: (narrowed(results[0], operands), results[1]), *texts)
    if refusals:
        return Refusal(refusals)
    if (packing := packing_for(request)) and (packed := packing.plan(request, _plan_part)):
        return packed
    run = rewrites.backward if request.is_backward else rewrites.forward
    return Plan("cudnn", functools.partial(run, request, facts), texts, wants_structure=True)


def _plan_part(request: Request) -> Answer:
    """A problem that a rewrite has made. It is no other engine's business."""
    return with_structure(request, plan)
