"""Finds the calls in a traced program, and asks the engines about each as lowering would."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jax_fattn._engines.advice import Usage, advice_on
from jax_fattn._engines.choose import choose
from jax_fattn._engines.derivatives import NO_FORWARD_MODE
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._ffi.custom_call import Site
from jax_fattn._ffi.hardware import Hardware
from jax_fattn._problem import Options
from jax_fattn._problem.origin import Origin
from jax_fattn._transforms.marks import mark_p, marking
from jax_fattn._transforms.primitives import FORWARDS, backward_p, request_of, tangent_p
from jax_fattn._transforms.reverse_only import refused_p

_FORWARD_MODE = Refusal((Finding("forward mode", NO_FORWARD_MODE),))


@dataclasses.dataclass
class FoundCall:
    """A call has several answers on a ring, and none if it bypasses the primitives."""

    options: Options
    is_differentiated: bool
    forward: list[Answer]
    backward: list[Answer]
    advice: list[str]  # What makes it several times slower, and what to do instead.
    usage: Usage
    tangent: list[Answer] = dataclasses.field(default_factory=list)
    second: list[Answer] = dataclasses.field(default_factory=list)

    @property
    def origin(self) -> Origin:
        assert self.options.origin is not None
        return self.options.origin


def find_calls(
    function: Callable[[Any], Any], abstract: Any, arrays: list[Any], gpu: Hardware | None
) -> list[FoundCall]:
    """The calls of `function(abstract)`, in order. `arrays` are inputs whose shardings count."""
    with marking(object()):
        jaxpr = jax.make_jaxpr(lambda x: function(x))(abstract).jaxpr
    equations = list(_walk(jaxpr))
    devices = _count_devices([equation for equation, _ in equations], arrays)
    split_sizes = _split_sizes([equation for equation, _ in equations], arrays)
    derivatives = collections.defaultdict(list)
    for equation, _ in equations:
        if equation.primitive in (backward_p, tangent_p):
            answer, _ = _answer(equation, gpu, devices)
            derivatives[equation.params["options"].origin].append((equation, answer))

    calls: list[FoundCall] = []
    latest: dict[Origin, FoundCall] = {}
    for equation, is_recomputed in equations:
        if equation.primitive is mark_p:
            options, is_differentiated = (
                equation.params[x] for x in ("options", "is_differentiated")
            )
            usage = equation.params["usage"]._replace(is_trained=is_differentiated)
            advice = list(_gathers(equation, split_sizes))
            call = FoundCall(options, is_differentiated, [], [], advice, usage)
            if not (is_recomputed and call.origin in latest):
                calls.append(call)
            latest[call.origin] = call
        elif equation.primitive in FORWARDS:
            call = latest[equation.params["options"].origin]
            answer, advice = _answer(equation, gpu, devices, call.usage)
            call.forward.append(answer)
            call.advice += advice
            for later, answer in derivatives[call.origin] * call.is_differentiated:
                if _is_of(later, equation):
                    getattr(call, _kind(later)).append(answer)
        elif equation.primitive is refused_p:
            latest[equation.params["origin"]].forward.append(_FORWARD_MODE)
    return _as_written(calls)


def _is_of(derivative: Any, forward: Any) -> bool:
    """A jit that is called twice has one origin. A Jacobian maps the derivative alone."""
    own, theirs = (x.invars[0].aval.shape for x in (derivative, forward))
    added = derivative.params["mapped_dims"] - forward.params["mapped_dims"]
    return own[max(added, 0) :] == theirs


def _kind(derivative: Any) -> str:
    _, _, moves = derivative.params["tree"].unflatten(derivative.invars)
    if derivative.primitive is tangent_p:
        return "tangent" if moves.outer is None else "second"
    return "backward" if moves is None else "second"


def _as_written(calls: list[FoundCall]) -> list[FoundCall]:
    """JAX reorders branches, and hoists from loops. A repeat of a jit keeps its place."""
    places: dict[Origin, int] = {}
    for place, call in enumerate(calls):
        places.setdefault(call.origin, place)
    ordered = list(calls)
    for place, origin in zip(places.values(), sorted(places, key=lambda x: x.serial), strict=True):
        ordered[place] = calls[places[origin]]
    return ordered


def _walk(jaxpr: Any, is_recomputed: bool = False) -> Iterator[tuple[Any, bool]]:
    """Every equation, and whether it is in the backward of a `jax.checkpoint`."""
    for equation in jaxpr.eqns:
        yield equation, is_recomputed
        for inner in jaxprs_in_params(equation.params):
            yield from _walk(inner, is_recomputed or bool(equation.params.get("differentiated")))


def _meshes(equation: Any) -> list[AbstractMesh]:
    avals = (variable.aval for variable in equation.invars)
    return [aval.sharding.mesh for aval in avals if hasattr(aval, "sharding")]


def _count_devices(equations: list[Any], arrays: list[Any]) -> int:
    """A program spans the devices of whatever is placed in it."""
    placed: list[Any] = [jax.sharding.get_abstract_mesh()]
    placed += [getattr(x, "sharding", None) for x in arrays if not isinstance(x, jax.core.Tracer)]
    for equation in equations:
        placed += _meshes(equation) + jax.tree.leaves(equation.params)
    sizes = [x.size for x in placed if isinstance(x, Mesh | AbstractMesh)]
    return max(1, *sizes, *(x.num_devices for x in placed if isinstance(x, Sharding)))


def _split_sizes(equations: list[Any], arrays: list[Any]) -> set[int]:
    """The sizes of the dimensions that an input or a constraint splits over an automatic axis."""
    placed = [
        (x.shape, getattr(x, "sharding", None))
        for x in arrays
        if not isinstance(x, jax.core.Tracer)
    ]
    for equation in equations:
        shardings = equation.params.get("in_shardings", [equation.params.get("sharding")])
        placed += zip(
            (getattr(x.aval, "shape", ()) for x in equation.invars), shardings, strict=False
        )
    return {
        size
        for shape, sharding in placed
        if isinstance(sharding, NamedSharding)
        for size, entry in zip(shape, sharding.spec, strict=False)
        for name in jax.tree.leaves(entry)
        if name in sharding.mesh.auto_axes and sharding.mesh.shape[name] > 1
    }


def _gathers(mark: Any, split_sizes: set[int]) -> Iterator[str]:
    query, key = (x.aval for x in mark.invars[:2])
    remedy = "Call context_parallel_attention inside jax.shard_map"
    if reason := mark.params["obstacle"]:
        yield f"Query, key and value are gathered over their tokens, because of {reason}. {remedy}."
    elif {query.shape[-3], key.shape[-3]} & split_sizes and not query.sharding.mesh.manual_axes:
        yield (
            "The tokens seem to be split over an automatic mesh axis, so XLA gathers query, key "
            f"and value, and each device attends all of them. {remedy}, or make that axis explicit."
        )


def _answer(
    equation: Any, gpu: Hardware | None, devices: int, usage: Usage | None = None
) -> tuple[Answer, list[str]]:
    if manual := next((mesh for mesh in _meshes(equation) if mesh.manual_axes), None):
        devices = math.prod(n for name, n in manual.shape.items() if name not in manual.manual_axes)
    site, found = Site(devices, is_export=False), []
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]

    def ask(*arrays: jax.Array) -> None:
        request = request_of(gpu, site, *arrays, **equation.params)
        answer = choose(request)
        advice = [] if usage is None else advice_on(request, answer, usage)
        # Without what it would run, which holds tracers.
        found.append((answer.replace(run=None) if isinstance(answer, Plan) else answer, advice))

    jax.eval_shape(ask, *shapes)
    return found[0]
