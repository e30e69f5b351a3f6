"""What the Hopper backward takes, and its call."""

import functools

from jax_fattn._engines.hopper.dbias import faster_kernel
from jax_fattn._engines.hopper.limits import findings_on, spans_in_a_row
from jax_fattn._engines.native.call import Call, rewrites, shape_of
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._engines.portable.passes import Passes
from jax_fattn._ffi import native
from jax_fattn._ffi.targets import HOPPER_BACKWARD
from jax_fattn._problem import Gradients, resize

_NO_ROOM = Finding(
    "size", "its queue has no room for so many sequences in one row. Split the call."
)


def plan(request: NativeRequest) -> Answer:
    if findings := findings_on(request) or [_NO_ROOM] * (workspace_bytes(request) is None):
        return Refusal(tuple(Finding(name, f"for gradients, {text}") for name, text in findings))
    return Plan("hopper", functools.partial(_run, request), rewrites(request.operands))


def workspace_bytes(request: NativeRequest) -> int | None:
    """Gives None if the kernel cannot take the call. If it can, it takes any shard too."""
    return native.backward_bytes(shape_of(request, _config(request), spans=spans_in_a_row(request)))


def _config(request: NativeRequest) -> Config:
    operands, bias = request.operands, request.operands.bias
    logits = (*operands.batch, operands.q_heads, operands.q_len, operands.kv_len)
    # The kernel has dS in the inputs' dtype, and past the score's derivative.
    is_ds = bias is not None and (bias.shape, bias.dtype) == (logits, operands.query.dtype)
    stores_dbias = request.with_dbias and is_ds and request.options.score.is_linear
    return Config.of(request, is_ordered=request.options.reproducible, stores_dbias=stores_dbias)


def _run(request: NativeRequest) -> Gradients:
    operands, config = request.operands, _config(request)
    assert request.cotangents is not None
    call = Call(request, key_tile=native.backward_key_tile(shape_of(request)))
    layouts = call.layouts
    results = dict(zip(("dquery", "dkey", "dvalue"), layouts.like_gradients(), strict=True))
    if config.stores_dbias:
        results["dbias"] = layouts.like_all_pairs()
    sums_dbias = request.with_dbias and not config.stores_dbias
    if sums_dbias or request.cotangents.sink_weights is not None:
        results["scalars"] = layouts.like_query_scalars()
    workspace = layouts.recordable_workspace(workspace_bytes(request))
    got = call.launch(
        HOPPER_BACKWARD, config, call.saved(), results, workspace, most_runs=spans_in_a_row(request)
    )

    grads = call.gradients(got)
    if config.stores_dbias:
        dbias = resize(got["dbias"], -1, operands.kv_len)
        grads = grads._replace(bias=dbias.reshape(*operands.batch, -1, *dbias.shape[-2:]))
    if not sums_dbias and not request.with_dslopes:
        return grads
    passes = Passes(request, faster_kernel)
    if request.with_dslopes or operands.has_wide_key_bias:
        # Both take a sum along each row, for which the main kernel has no registers.
        got = passes.query_gradient()
        grads = grads._replace(slopes=passes.slope_gradient(got["scalars"]))
    return grads._replace(bias=passes.bias_gradient(got["scalars"])) if sums_dbias else grads
