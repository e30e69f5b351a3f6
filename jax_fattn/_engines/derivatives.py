"""The choice of an engine for a tangent or a second derivative. cuDNN has neither."""

from jax_fattn._engines.native.limits import refusal_of_site
from jax_fattn._engines.native.request import for_our_kernels, has_wgmma
from jax_fattn._engines.plan import OWN_ENGINES, Answer, Finding, Plan, Planner, Refusal, Request
from jax_fattn._engines.portable import tangents as own
from jax_fattn._engines.xla import tangents as xla
from jax_fattn._problem.tangents import sink_gradient_tangents

NO_FORWARD_MODE = (
    'implementation="cudnn" has first derivatives in reverse mode only. For jax.jvp, jax.jacfwd or '
    "second derivatives, leave implementation out."
)
_CUDNN_DROPOUT = "a tangent or a second derivative cannot draw the dropout that cuDNN draws for it."
_NO_LISTS = Finding(
    "key_indices", "a tangent or a second derivative is not fused with key_indices."
)
_NO_TANGENT = Finding(
    "score_mod",
    "a tangent or a second derivative needs the tangent of a jax.custom_vjp function in score_mod. "
    'Make that a jax.custom_jvp function. A gradient of a gradient may pass implementation="xla".',
)


def plan(request: Request, plan_forward: Planner) -> Answer:
    moves, cotangents = request.moves, request.cotangents
    if request.operands.seeds is not None:
        forward = plan_forward(request.as_forward())
        if isinstance(forward, Plan) and "cudnn" in (forward.engine, *forward.other_engines):
            remedy = f'Pass implementation="{"xla" if request.site.is_export else "portable"}".'
            return Refusal((Finding("dropout", f"{_CUDNN_DROPOUT} {remedy}"),))
    if (mod := request.operands.score_mod) and any(x.op == "custom_vjp_call" for x in mod.nodes):
        return Refusal((_NO_TANGENT,))
    answer = _fused(request)
    if isinstance(answer, Refusal) and request.options.implementation not in OWN_ENGINES:
        refusals, answer = answer.findings, xla.plan(request)
        answer = answer.replace(refusals=refusals) if isinstance(answer, Plan) else answer
    if isinstance(answer, Refusal) or moves is None or moves.results is None or cotangents is None:
        return answer
    return answer.then(lambda x: x._replace(sinks=sink_gradient_tangents(cotangents, moves)))


def _fused(request: Request) -> Answer:
    named = request.options.implementation
    if finding := refusal_of_site(request, "hopper" if named == "hopper" else "portable"):
        return Refusal((finding,))
    if request.operands.key_indices is not None:
        return Refusal((_NO_LISTS,))
    ours = for_our_kernels(request)
    if has_wgmma(request) and isinstance(answer := own.plan(ours, "hopper"), Plan):
        return answer
    return own.plan(ours, "portable")
