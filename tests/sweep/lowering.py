"""What a traced program asks of cuDNN on a GPU: real routing, lowering, decoding and slicing."""

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_fattn import _native
from jax_fattn._engines.choose import choose
from jax_fattn._engines.plan import Refusal
from jax_fattn._ffi import custom_call, targets
from jax_fattn._transforms import primitives

_TARGETS = {targets.target_name(x, twin): (x, twin) for x in targets.STORED for twin in (0, 1)}


def problems_of(jaxpr, gpu, is_export=False):
    """Each problem as bytes, with its description. Those of every branch are among them."""
    site, problems = custom_call.Site(1, is_export), {}
    for attention in _equations(jaxpr, primitives.forward_p, primitives.backward_p):
        for call in _equations(_lowered(attention, gpu, site), custom_call._call_p):
            if call.params["target"] in _TARGETS:
                problems.update(_decoded(call))
    return problems


def _equations(jaxpr, *wanted):
    for equation in jaxpr.eqns:
        if equation.primitive in wanted:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, *wanted)


def _lowered(equation, gpu, site):
    def lower(*arrays):
        answer = choose(primitives.request_of(gpu, site, *arrays, **equation.params))
        is_fused = not isinstance(answer, Refusal) and answer.engine != "xla"
        return answer.run() if is_fused else None

    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    return jax.make_jaxpr(lower)(*shapes).jaxpr


def _decoded(call):
    target, workspaces = _TARGETS[call.params["target"]]
    operands, results = (
        [(x.aval.dtype.name, x.aval.shape) for x in variables]
        for variables in (call.invars, call.outvars[workspaces:])
    )
    attributes = {name: np.asarray(x).tolist() for name, x in call.params["attributes"]}
    return _native.problems_of(target, operands, results, attributes)
