"""`explain`: which route a call would take, and why."""

import dataclasses
import functools
import inspect
from typing import Any, Literal

import jax

from jax_fattn import _hardware
from jax_fattn._attention import Prepared, attention, prepare
from jax_fattn._few_queries import packing_for
from jax_fattn._fp8 import widened
from jax_fattn._hardware import Hardware
from jax_fattn._problem import Implementation
from jax_fattn._routing import Verdict, for_any_ids, fused_variants, judge
from jax_fattn._row_terms import take_row_terms


@dataclasses.dataclass(frozen=True)
class Explanation:
    """An implementation of `None` means that the call would raise."""

    implementation: Implementation
    backward_implementation: Literal["cudnn", "hopper", "xla"] | None  # "hopper" is our own kernel.
    reasons: tuple[str, ...]  # Why either direction does not take the fused path.
    rewrites: tuple[str, ...]  # What is changed in the problem so that cuDNN is right or fast.
    device: str

    def __str__(self) -> str:
        routes = (self.implementation or "an error", self.backward_implementation or "an error")
        lines = [f"forward: {routes[0]}, backward: {routes[1]}, on {self.device}"]
        lines += [f"  reason: {reason}" for reason in self.reasons]
        return "\n".join(lines + [f"  rewrite: {rewrite}" for rewrite in self.rewrites])


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """Says which route `attention` would take with these arguments, and runs nothing.

    A `jax.ShapeDtypeStruct` may stand for any array.
    """
    arguments = inspect.signature(attention).bind(*args, **kwargs).arguments
    query = arguments["query"]
    if isinstance(query, jax.Array) and not isinstance(query, jax.core.Tracer):
        platform = next(iter(query.devices())).platform
    else:
        default = jax.default_device.value or jax.default_backend()
        platform = default if isinstance(default, str) else default.platform
    return explain_on(None if platform == "cpu" else _hardware.local_gpu(), arguments)


def explain_on(gpu: Hardware | None, arguments: dict[str, Any]) -> Explanation:
    def is_abstract(x: Any) -> bool:
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))

    found = []
    abstract = {name: x for name, x in arguments.items() if is_abstract(x)}
    jax.eval_shape(lambda x: found.append(_judge_call(prepare(**arguments | x), gpu)), abstract)
    return found[0]


def _judge_call(call: Prepared, gpu: Hardware | None) -> Explanation:
    operands, options = take_row_terms(call.operands)[0], call.options
    device = "a device that is no CUDA GPU" if gpu is None else str(gpu)
    fallback: Implementation = None if options.implementation == "cudnn" else "xla"
    is_fp8 = operands.descale is not None

    def unfused(route: Implementation, reason: str) -> Explanation:
        return Explanation(route, None if is_fp8 else route, (reason,), (), device)

    if options.implementation == "xla":
        return unfused("xla", 'implementation="xla" was asked for.')
    if operands.is_empty:
        return unfused("xla", "The call is empty, so no kernel runs.")
    if gpu is None:
        return unfused(fallback, "cuDNN needs a CUDA device.")

    if is_fp8 and call.sinks is not None:
        operands = widened(operands)

    packings = []

    def likely_verdict(backward: bool) -> Verdict:
        """Masks and ids are taken to have structure. Only the device can tell whether they do."""
        with_dbias = backward and operands.bias is not None
        verdict_on = functools.partial(
            judge, hardware=gpu, backward=backward, with_dbias=with_dbias
        )
        problem = operands, options
        if packing := packing_for(*problem, gpu, backward):
            problem = packing.problem(*problem)
            packings.append(str(packing))
        if backward and (both := for_any_ids(*problem, gpu, verdict_on)):
            return verdict_on(both, problem[1])
        verdict, variants = verdict_on(*problem), fused_variants(*problem, verdict_on)
        return (
            verdict_on(*variants[0][1:])
            if variants and (fallback or not verdict.refusals)
            else verdict
        )

    verdicts = [likely_verdict(backward) for backward in ((False,) if is_fp8 else (False, True))]
    routes: list[Implementation] = [fallback if v.refusals else "cudnn" for v in verdicts]
    reasons = [text for verdict in verdicts for _, text in verdict.refusals]
    rewrites = packings + [text for v in verdicts if not v.refusals for _, text in v.rewrites]
    is_hopper = not is_fp8 and verdicts[1].facts.prefers_hopper and not verdicts[1].refusals
    return Explanation(
        implementation=routes[0],
        backward_implementation="hopper" if is_hopper else None if is_fp8 else routes[1],
        reasons=tuple(dict.fromkeys(reasons)),
        rewrites=tuple(dict.fromkeys(rewrites)),
        device=device,
    )
