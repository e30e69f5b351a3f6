"""`explain` and `explain_calls`: which engines a call would get, and why."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, get_args

import jax
import numpy as np

from jax_fattn._api.arguments import flag
from jax_fattn._api.attention import attention, prepare, run, why_no_gradient
from jax_fattn._engines.plan import Answer, Engine, Plan
from jax_fattn._ffi import hardware
from jax_fattn._transforms.found_calls import FoundCall, find_calls

_XLA_IS_SLOW = (
    "Where a fused engine takes the call, XLA takes several times as long. Leave implementation "
    "out."
)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What a call would run. Printing it shows all of this.

    Attributes:
      forward_engine: `"hopper"`, `"portable"`, `"cudnn"` or `"xla"`. It is `None` if the one
        asked for refuses.
      backward_engine: likewise, and `None` too if there is no backward.
      reasons: why a direction is not fused, each with its remedy.
      advice: what else makes the call several times slower, and the argument that avoids it.
      rewrites: what is changed in the problem, so that an engine is right or fast.
      device: the GPU and its cuDNN.
      file: from `explain_calls`, that of the nearest caller outside jax_fattn, JAX and flax.
      line: that caller's line.
      tangent_engine: from `explain_calls`, that of forward mode, if the function uses it.
      second_engine: likewise, that of its second derivatives.
    """

    forward_engine: Engine | None
    backward_engine: Engine | None
    reasons: tuple[str, ...]
    rewrites: tuple[str, ...]
    device: str
    # Equal calls from two places have equal explanations.
    file: str | None = dataclasses.field(default=None, compare=False)
    line: int | None = dataclasses.field(default=None, compare=False)
    advice: tuple[str, ...] = ()
    tangent_engine: Engine | None = None
    second_engine: Engine | None = None
    _derivatives: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # It takes these.
    _has_backward: bool = dataclasses.field(default=True, repr=False)

    def __str__(self) -> str:
        forward = self.forward_engine or "an error"
        backward = self.backward_engine or ("an error" if self._has_backward else "none")
        place = "" if self.file is None else f"{self.file}:{self.line}: "
        later = {"tangent": self.tangent_engine, "second": self.second_engine}
        others = "".join(f"{name}: {later[name] or 'an error'}, " for name in self._derivatives)
        lines = [f"{place}forward: {forward}, backward: {backward}, {others}on {self.device}"]
        lines += [f"  reason: {reason}" for reason in self.reasons]
        lines += [f"  advice: {advice}" for advice in self.advice]
        return "\n".join(lines + [f"  rewrite: {rewrite}" for rewrite in self.rewrites])


def explain(
    *args: Any, device: str | None = None, bias_gradient: bool = True, **kwargs: Any
) -> Explanation:
    """Says which engines `attention` would get in training with these arguments, and runs nothing.

    A `jax.ShapeDtypeStruct` may stand for any array, and its sharding counts. A concrete mask is
    taken to be a constant of the program.

    Args:
      device: a GPU that need not be here, with the newest tested cuDNN: `"A100"`, `"A10G"`,
        `"L4"`, `"L40S"`, `"RTX 4090"`, `"H100"`, `"H200"`, `"GH200"`, `"B200"`, `"GB200"`,
        `"B300"`, `"RTX 5090"`, or an architecture such as `"sm120"`.
      bias_gradient: whether `bias` is trained. `explain_calls` sees that for itself.
    """
    arguments = inspect.signature(attention).bind(*args, **kwargs).arguments
    names = ("query", "bias") if flag("bias_gradient", bias_gradient) else ("query",)

    def train(abstract: dict[str, Any]) -> Any:
        call = prepare(**arguments | abstract)._replace(return_residual=False)
        if why_no_gradient(call.operands, call.options):
            return run(call)
        out, pullback = jax.vjp(
            lambda trained: run(call._replace(operands=call.operands._replace(**trained))),
            {name: getattr(call.operands, name) for name in names},
        )
        return pullback(out)

    def is_abstract(x: Any) -> bool:
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))

    abstract = {name: x for name, x in arguments.items() if is_abstract(x)}
    if isinstance(query := arguments["query"], jax.Array | np.ndarray) and query.dtype.kind in "fV":
        abstract["query"] = query  # Else `jax.ensure_compile_time_eval` would run the call.
    arrays = [x for x in arguments.values() if _is_array(x)]
    gpu = _gpu_for(device, arrays)
    (call,) = find_calls(train, abstract, arrays, gpu)
    return dataclasses.replace(_explanation(call, gpu), file=None, line=None)


def explain_calls(
    function: Callable[..., Any], /, *args: Any, device: str | None = None, **kwargs: Any
) -> list[Explanation]:
    """Explains each attention call of `function(*args, **kwargs)`, in order, and runs nothing.

    The function is traced as `jax.jit` would trace it. Arrays among its arguments are traced, and
    may be `jax.ShapeDtypeStruct`; other arguments are static. A call has a backward only if the
    function differentiates it, and one in the body of a loop such as `scan` is listed once.

    Args:
      device: as for `explain`.
    """
    if not callable(function):
        raise TypeError(
            f"function must be callable, but is {type(function).__name__}. For the arguments of "
            "one attention call, use explain."
        )
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {index: x for index, x in enumerate(leaves) if _is_array(x)}

    def call(traced: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        function(*args, **kwargs)

    gpu = _gpu_for(device, list(arrays.values()))
    return [_explanation(x, gpu) for x in find_calls(call, arrays, list(arrays.values()), gpu)]


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _gpu_for(device: str | None, arrays: list[Any]) -> hardware.Hardware | None:
    if device is not None:
        return hardware.named_gpu(device)
    placed = [x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    if placed:
        where = next(iter(max(placed, key=lambda x: x.committed).devices()))
    else:
        where = jax.default_device.value or jax.default_backend()
    if isinstance(where, str):
        return None if where == "cpu" else hardware.local_gpu()
    return None if where.platform == "cpu" else hardware.local_gpu(where.device_kind)


def _explanation(call: FoundCall, gpu: hardware.Hardware | None) -> Explanation:
    forward, backward = _slowest(call.forward), _slowest(call.backward)
    reasons, rewrites, advice = [], [], list(call.advice)
    for direction in ("forward", "backward", "tangent", "second"):
        for answer in getattr(call, direction):
            findings = answer.refusals if isinstance(answer, Plan) else answer.findings
            reasons += [text for _, text in findings]
            rewrites += _rewrites(direction, answer) if isinstance(answer, Plan) else []
    if not call.forward:
        forward, backward = "xla", "xla" if call.is_differentiated else None
        is_asked_for = call.options.implementation == "xla"
        reasons = [
            'implementation="xla" was asked for.'
            if is_asked_for
            else "The call is empty, so no kernel runs."
        ]
        advice += [_XLA_IS_SLOW] * (is_asked_for and gpu is not None)
    return Explanation(
        reasons=tuple(dict.fromkeys(reasons)),
        rewrites=tuple(dict.fromkeys(rewrites)),
        device="a device that is no CUDA GPU" if gpu is None else str(gpu),
        forward_engine=forward,
        backward_engine=backward,
        file=call.origin.file,
        line=call.origin.line,
        advice=tuple(dict.fromkeys(advice)),
        tangent_engine=_slowest(call.tangent),
        second_engine=_slowest(call.second),
        _derivatives=tuple(x for x in ("tangent", "second") if getattr(call, x)),
        _has_backward=bool(call.backward),
    )


def _slowest(answers: list[Answer]) -> Engine | None:
    engines = [answer.engine for answer in answers if isinstance(answer, Plan)]
    if len(engines) < len(answers):
        return None
    return max(engines, key=get_args(Engine).index, default=None)


def _rewrites(direction: str, plan: Plan) -> list[str]:
    if not plan.other_engines:
        return list(plan.rewrites)
    found = "if it finds enough" if plan.engine == "xla" else "for some that have too little"
    return [
        *plan.rewrites,
        f"the device looks for structure in the mask or the segment ids, and {found}, the "
        f"{direction} is {' or '.join(plan.other_engines)}",
    ]
