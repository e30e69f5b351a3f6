"""What the Hopper forward and backward both ask of a problem."""

from jax_fattn._engines.native.limits import DENSE, dense_limits
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Finding
from jax_fattn._engines.portable import engine as portable
from jax_fattn._engines.structure import capacities


def findings_on(request: NativeRequest) -> list[Finding]:
    findings = request.beyond(DENSE) or list(dense_limits(request))
    # cuDNN draws another mask, so the kernels that treat both directions alike decide.
    return findings or list(portable.limits(request) if request.options.dropout_rate else ())


def spans_in_a_row(request: NativeRequest) -> int:
    """These are given, or else the kernels need room for so many runs of ids."""
    operands = request.operands
    if operands.segment_ids is not None and not operands.has_any_mask:
        return capacities(operands.q_len, request.options.max_segments)[-1]
    return 0 if operands.spans is None else operands.spans.shape[-2]
