"""The Hopper engine's answer to a request: see docs/hopper.md and docs/portable.md."""

from jax_fattn._engines.fp8 import with_wide_cache
from jax_fattn._engines.hopper import backward, forward, portable, serving
from jax_fattn._engines.hopper.terms import with_masks_for_terms
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request


def plan(request: Request) -> Answer:
    if finding := refusal_of_site(request):
        return Refusal((finding,))
    if request.is_backward:
        return _plan_dense(request)
    served = serving.plan(request)
    is_served = isinstance(served, Plan)
    if request.operands.page_table is not None or (is_served and serving.is_faster(request)):
        return served
    general = with_wide_cache(_plan_dense, request)
    return served if is_served and isinstance(general, Refusal) else general


def _plan_dense(request: Request) -> Answer:
    request = with_masks_for_terms(request)
    general = portable.plan(request)
    if _is_float32(request) or (isinstance(general, Plan) and portable.is_faster(request)):
        return general
    own = (backward if request.is_backward else forward).plan(request)
    if isinstance(own, Refusal):
        return own if isinstance(general, Refusal) and not request.options.dropout_rate else general
    if not request.options.dropout_rate:
        return own
    # No other engine draws our mask, so the kernels that treat both directions alike decide.
    return general if isinstance(general, Refusal) else own.replace(is_preferred=True)


def _is_float32(request: Request) -> bool:
    return request.operands.query.dtype.name == "float32"


def refusal_of_site(request: Request) -> Finding | None:
    """One that holds whatever the problem's shape is."""
    if (hardware := request.hardware) is None:
        return Finding("device", "it needs a CUDA device.")
    if request.site.is_export:
        return Finding("export", "exported programs do not hold the Hopper engine's calls.")
    # Whoever compiles for a GPU that is not there, and names this engine, knows that it will do.
    is_vouched_for = hardware.arch is None and request.options.implementation == "hopper"
    is_portable = _is_float32(request) and (hardware.arch or 0) >= 80
    if hardware.arch != 90 and not is_vouched_for and not is_portable:
        return Finding("architecture", "it needs a Hopper GPU (sm90), such as an H100.")
    return Finding("toolchain", hardware.fault) if hardware.fault else None
