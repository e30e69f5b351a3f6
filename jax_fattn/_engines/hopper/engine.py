"""The Hopper engine's answer to a request: see docs/hopper.md."""

from jax_fattn._engines.hopper import backward, forward, serving
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._engines.wide_cache import with_wide_cache


def plan(request: Request) -> Answer:
    if finding := _refusal_of_site(request):
        return Refusal((finding,))
    if request.is_backward:
        return backward.plan(request)
    served = serving.plan(request)
    is_served = isinstance(served, Plan)
    if request.operands.page_table is not None or (is_served and serving.is_faster(request)):
        return served
    general = with_wide_cache(forward.plan, request)
    return served if is_served and isinstance(general, Refusal) else general


def _refusal_of_site(request: Request) -> Finding | None:
    """One that holds whatever the problem is."""
    if (hardware := request.hardware) is None:
        return Finding("device", "it needs a CUDA device.")
    if request.site.is_export:
        return Finding("export", "exported programs do not hold the Hopper engine's calls.")
    # Whoever compiles for a GPU that is not there, and names this engine, knows that it will do.
    is_vouched_for = hardware.arch is None and request.options.implementation == "hopper"
    if hardware.arch != 90 and not is_vouched_for:
        return Finding("architecture", "it needs a Hopper GPU (sm90), such as an H100.")
    if not hardware.has_nvrtc:
        return Finding("NVRTC", "it needs NVRTC. Install it: pip install nvidia-cuda-nvrtc.")
    return None
