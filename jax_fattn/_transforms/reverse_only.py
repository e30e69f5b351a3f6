"""Calls with fewer derivatives: cuDNN's have only reverse mode, and some have none."""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn._ffi.custom_call import register_lowering
from jax_fattn._problem import Operands, Options, Results
from jax_fattn._problem.tangents import Trained
from jax_fattn._transforms.derivatives import (
    Point,
    Rules,
    attend_with,
    named_for_checkpoints,
    trained_leaves,
    trained_structure,
)
from jax_fattn._transforms.identity import identity_primitive
from jax_fattn._transforms.primitives import refuse_forward_mode


def with_derivatives(rules: Rules, operands: Operands, options: Options) -> Results:
    """It has all that its implementation has."""
    return (_in_reverse if options.implementation == "cudnn" else attend_with)(rules, operands)


def guarded(operands: Operands, options: Options) -> Operands:
    """The identity. In forward mode, cuDNN raises our error before `custom_vjp` raises JAX's."""
    if options.implementation != "cudnn":
        return operands
    guard = functools.partial(_guard_p.bind, origin=options.origin)
    return jax.tree.map(guard, Trained.of(operands)).put_in(operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_reverse(rules: Rules, operands: Operands) -> Results:
    return rules.forward(operands)


def _forward(rules: Rules, marked: Any) -> tuple[Results, Any]:
    operands = custom_vjp_primal_tree_values(marked)
    results, saved = named_for_checkpoints(*rules.forward_and_saved(operands))
    # An empty tuple or None: the one way to pass a static flag to the backward.
    wanted = [() if x.perturbed else None for x in trained_leaves(operands, marked)]
    return results, (operands, saved, wanted)


def _backward(rules: Rules, kept: Any, cotangents: Any) -> tuple[Operands]:
    operands, saved, wanted = kept
    given = [None if isinstance(x, SymbolicZero) else x for x in cotangents[:2]]
    found = Point(rules, operands, saved).backward(given, tuple(x is not None for x in wanted))
    return (Operands(**trained_structure(operands).unflatten(found)._asdict()),)


_in_reverse.defvjp(_forward, _backward, symbolic_zeros=True)


_guard_p = identity_primitive("jax_fattn_guard")
ad.defjvp(_guard_p, lambda tangent, _, origin: refused_p.bind(tangent, origin=origin))

# Reverse mode transposes this primitive away; only forward mode ever runs it.
refused_p: Primitive = Primitive("jax_fattn_refused")
refused_p.def_abstract_eval(lambda aval, **_: aval)
refused_p.def_impl(refuse_forward_mode)
register_lowering(refused_p, refuse_forward_mode)
batching.primitive_batchers[refused_p] = refuse_forward_mode
ad.deflinear2(refused_p, lambda cotangent, _x, **_: [cotangent])


def without_gradient(arrays: Any, message: str) -> Any:
    """The identity, which raises `message` if it is differentiated."""

    @jax.custom_jvp
    def identity(arrays: Any) -> Any:
        return arrays

    @identity.defjvp
    def refuse(*_: Any) -> Any:
        raise TypeError(message)

    return identity(arrays)
