"""What the Hopper engine takes, and where it is the fastest: see docs/hopper-backward.md."""

import functools
import math
from collections.abc import Iterator

from jax_fattn._engines.hopper.backward import HEAD_SIZES, backward, kernel_size, workspace_bytes
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request

_SUPPORTED = {
    *("query", "key", "value", "q_lengths", "kv_lengths", "segment_ids", "spans"),
    *("scale", "left", "right", "bottom_right", "precision"),
}
_DTYPES = ("bfloat16", "float16")
_KEY_TILE = 128


def plan(request: Request) -> Answer:
    findings = refusals_of_site(request) or request.beyond(_SUPPORTED) or list(_limits(request))
    if findings:
        return Refusal(tuple(findings))
    operands, run = request.operands, functools.partial(backward, request)
    sizes, padded = (operands.query.shape[-1], operands.value.shape[-1]), kernel_size(operands)
    if sizes == (padded, padded):
        return Plan("hopper", run, is_preferred=_is_faster(request))
    rewrite = f"head sizes {sizes[0]} and {sizes[1]} are padded to {padded}"
    return Plan("hopper", run, (rewrite,), is_preferred=False)


def refusals_of_site(request: Request) -> list[Finding]:
    """Those that hold whatever the problem is."""
    if (hardware := request.hardware) is None:
        return [Finding("device", "it needs a CUDA device.")]
    if request.site.is_export:
        return [Finding("export", "exported programs do not hold the Hopper engine's calls.")]
    # Whoever compiles for a GPU that is not there, and names this engine, knows that it will do.
    is_vouched_for = hardware.arch is None and request.options.implementation == "hopper"
    if hardware.arch != 90 and not is_vouched_for:
        return [Finding("architecture", "it needs a Hopper GPU (sm90), such as an H100.")]
    if not hardware.has_nvrtc:
        return [Finding("NVRTC", "it needs NVRTC. Install it: pip install nvidia-cuda-nvrtc.")]
    return []


def _limits(request: Request) -> Iterator[Finding]:
    operands, options = request.operands, request.options
    if not request.is_backward:
        yield Finding("forward", "it has no forward.")
    if (dtype := operands.query.dtype).name not in _DTYPES:
        yield Finding("dtype", f"it takes no {dtype}. Cast query, key and value to bfloat16.")
    if min(options.left or 0, options.right or 0) < 0:
        yield Finding("window", "its local_window_size must contain the diagonal.")
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    if not operands.is_static:
        yield Finding("symbolic", "it takes no symbolic shapes.")
    elif max(sizes) > HEAD_SIZES[-1]:
        text = (
            f"it takes head sizes up to {HEAD_SIZES[-1]}, and these are {sizes[0]} and {sizes[1]}."
        )
        yield Finding("head size", text)
    elif workspace_bytes(operands, options) is None:
        yield Finding(
            "size", "its queue has no room for so many sequences in one row. Split the call."
        )


def _is_faster(request: Request) -> bool:
    """Than cuDNN. Each multiprocessor needs a few items: tiles of keys, or parts of long ones."""
    operands = request.operands
    heads = math.prod(operands.batch) * operands.kv_heads / request.site.devices
    parts = min(max(operands.q_len // 1024, 1), operands.q_heads // operands.kv_heads)
    items = heads * operands.kv_len / _KEY_TILE * parts
    return operands.q_len == operands.kv_len >= _KEY_TILE and items >= 256
