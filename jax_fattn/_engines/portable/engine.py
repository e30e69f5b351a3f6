"""What the portable kernels take, and their answer to a request. See docs/internals/portable.md."""

import math
from collections.abc import Iterator

from jax_fattn._engines.native import limits as shared
from jax_fattn._engines.native.call import rewrites
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._engines.portable.passes import (
    FasterDBias,
    Passes,
    config_of,
    has_one_pass,
    with_ids_as_mask,
)
from jax_fattn._engines.portable.tilings import tiling_for


def plan(request: NativeRequest, faster_dbias: FasterDBias) -> Answer:
    if findings := request.beyond(shared.DENSE) or list(limits(request)):
        return Refusal(tuple(findings))

    def run() -> object:
        passes = Passes(request, faster_dbias)
        return passes.backward() if request.is_backward else passes.attend()

    return Plan("portable", run, rewrites(request))


def limits(request: NativeRequest) -> Iterator[Finding]:
    operands, options = request.operands, request.options
    # With dropout both directions must get our kernels, and vmap may have mapped only one.
    mapped = request.mapped_dims if options.dropout_rate else 0
    if findings := list(shared.dense_limits(request, "float32", uncounted_dims=mapped)):
        yield from findings
        return
    vectors = max(operands.q_len * operands.q_heads, operands.kv_len * operands.kv_heads)
    vectors *= math.prod(operands.batch[mapped:])
    if max(operands.q_len, operands.kv_len) > shared.MOST_TOKENS or vectors > shared.MOST_VECTORS:
        yield shared.TOO_LARGE
    if not _fits_shared_memory(request):
        remedy = "Cast query, key and value to bfloat16" if request.is_wide else "Use smaller heads"
        text = "this GPU's shared memory holds no tile of these heads beside the bias"
        yield Finding("shared memory", f"{text}. {remedy}.")


def _fits_shared_memory(request: NativeRequest) -> bool:
    """Every pass counts in both directions, so that they draw one mask for dropout."""
    operands, hardware = request.operands, request.hardware
    assert hardware is not None
    passes = [
        "forward",
        "dquery",
        "dkeys",
        *["backward"] * has_one_pass(request),
        *["dbias"] * (operands.bias is not None),
    ]
    configs = (config_of(with_ids_as_mask(request), x) for x in passes)
    return all(
        tiling_for(x, operands.q_len, operands.kv_len, hardware.shared_bytes) for x in configs
    )
