"""The gradient rule over the two primitives. To the backward, sinks only raise the residual."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn._ffi.custom_call import register_lowering
from jax_fattn._problem import Cotangents, Gradients, Operands, Options, Results
from jax_fattn._problem.remainders import sum_and_remainder
from jax_fattn._problem.sinks import residual_with_sinks
from jax_fattn._transforms import primitives
from jax_fattn._transforms.debug_checks import from_bits, to_bits

CHECKPOINT_NAME = "jax_fattn_attention"
"""Saved by a `jax.checkpoint` policy, it keeps the backward from running the forward again."""


def differentiable(
    operands: Operands, sinks: Array | None, options: Options, with_residual: bool
) -> Results:
    trained = {name: getattr(operands, name) for name in Gradients._fields}
    trained, sinks = reverse_mode_only((trained, sinks), options)
    operands, bias = operands._replace(**trained), operands.bias
    options = options.traced_here()
    # JAX cannot differentiate what takes explicit axes off a primitive.
    if bias is not None and sinks is None and not jax.sharding.get_abstract_mesh().explicit_axes:
        return primitives.forward(operands, options, with_residual, primitive=primitives.mappable_p)
    return _attend(options, with_residual, 0, operands, sinks)


def _differentiate_mapped(
    arrays: Any,
    tangents: Any,
    *,
    tree: Any,
    options: Options,
    with_residual: bool,
    with_remainders: bool,
    mapped_dims: int,
) -> Any:
    places, _ = tree.unflatten(range(len(arrays)))
    trained = jax.tree.leaves([getattr(places, name) for name in Gradients._fields])
    moving = {i: tangents[i] for i in trained if not isinstance(tangents[i], ad.Zero)}

    def attend(moved: dict[int, Array]) -> list[Array]:
        operands, _ = tree.unflatten([moved.get(i, x) for i, x in enumerate(arrays)])
        return jax.tree.leaves(_attend(options, with_residual, mapped_dims, operands, None))

    return jax.jvp(attend, [{i: arrays[i] for i in moving}], [moving])


ad.primitive_jvps[primitives.mappable_p] = _differentiate_mapped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attend(
    options: Options, with_residual: bool, mapped_dims: int, operands: Operands, sinks: Array | None
) -> Results:
    results = primitives.forward(_with_sinks(operands, sinks), options, with_residual, mapped_dims)
    if results.residual is None:
        return results
    return results._replace(residual=residual_with_sinks(results.residual, sinks))


def _with_sinks(operands: Operands, sinks: Array | None) -> Operands:
    shape = (*operands.batch, operands.q_heads)
    return operands if sinks is None else operands._replace(sinks=jnp.broadcast_to(sinks, shape))


def _attend_forward(
    options: Options, with_residual: bool, mapped_dims: int, operands: Any, sinks: Any
) -> tuple[Results, Any]:
    # An empty tuple or None: the one way to pass a static flag to the backward.
    wants: list[Any] = [
        () if x is not None and x.perturbed else None for x in (operands.bias, operands.slopes)
    ]
    marked = operands.score_mod
    operands, sinks = custom_vjp_primal_tree_values((operands, sinks))
    floats = operands.score_mod.float_terms if marked else ()
    wants.append({i: () for i in floats if marked.terms[i].perturbed})
    out, keys_residual, max_logits, remainders = primitives.forward(
        _with_sinks(operands, sinks), options, True, mapped_dims, with_remainders=True
    )
    out, bits = checkpoint_name((out, to_bits((keys_residual, remainders))), CHECKPOINT_NAME)
    residual = residual_with_sinks(from_bits(bits[0]), sinks) if with_residual else None
    return Results(out, residual, max_logits), (operands, out, (*bits, to_bits(sinks)), wants)


def _attend_backward(
    options: Options, _: bool, mapped_dims: int, saved: Any, cotangents: Any
) -> tuple[Operands, Array | None]:
    operands, out, bits, wants = saved
    residual, remainders, sinks = from_bits(bits)
    dout, dresidual = (None if isinstance(x, SymbolicZero) else x for x in cotangents[:2])
    dout = jnp.zeros_like(out) if dout is None else dout
    cotangents = past_sinks(Cotangents(out, residual, dout, dresidual, remainders), sinks)
    options = options.replace(return_max_logits=False)
    with_dbias, with_dslopes = (x is not None for x in wants[:2])
    grads = primitives.backward(
        operands, cotangents, options, with_dbias, with_dslopes, mapped_dims, tuple(wants[2])
    )
    return Operands(**grads._replace(sinks=None)._asdict()), summed_for_sinks(grads.sinks, sinks)


def past_sinks(given: Cotangents, sinks: Array | None) -> Cotangents:
    """Makes what the backward needs of the cotangents with the keys' own residual."""
    _, residual, _, dresidual, remainders, _ = given
    is_dead = residual == -jnp.inf
    sink = None if sinks is None else sinks.reshape(*[1] * (residual.ndim - 2), -1, 1)
    is_inert = is_dead if sink is None else is_dead | (sink == jnp.inf)
    if dresidual is not None:
        dresidual = jnp.where(is_inert, 0, dresidual)  # Often NaN there, from arithmetic on inf.
    if sink is None:
        return given._replace(dresidual=dresidual)

    assert remainders is not None
    lead = sink.astype(residual.dtype) - residual
    weight = jnp.where(is_inert, 0, jax.nn.sigmoid(lead - remainders.residual))
    # This far above the keys' own, all their weights are zero, and no kernel meets infinity.
    rise = jnp.minimum(jnp.logaddexp(lead, remainders.residual), abs(residual) + 1e4)
    total, remainder = sum_and_remainder(residual, jnp.where(is_dead, 0, rise))
    remainders = remainders._replace(residual=remainder)
    return Cotangents(given.out, total, given.dout, dresidual, remainders, weight)


def summed_for_sinks(terms: Array | None, sinks: Array | None) -> Array | None:
    if terms is None or sinks is None:
        return None
    return terms.sum((*range(terms.ndim - 2), -1)).astype(sinks.dtype)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def reverse_mode_only(arrays: Any, options: Options) -> Any:
    """The identity. Under forward mode it raises our error before `custom_vjp` raises JAX's."""
    return jax.tree.map(functools.partial(_guard_p.bind, origin=options.origin), arrays)


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    return primitive


_guard_p = _identity("jax_fattn_guard")
_guard_p.def_impl(lambda x, **_: x)
register_lowering(_guard_p, lambda _site, x, **_: [x])
batching.defvectorized(_guard_p)
ad.defjvp(_guard_p, lambda tangent, _, origin: tangent_p.bind(tangent, origin=origin))

# Reverse mode transposes this primitive away; only forward mode ever runs it.
tangent_p: Primitive = _identity("jax_fattn_tangent")
tangent_p.def_impl(primitives.refuse_forward_mode)
register_lowering(tangent_p, primitives.refuse_forward_mode)
batching.primitive_batchers[tangent_p] = primitives.refuse_forward_mode
ad.deflinear2(tangent_p, lambda cotangent, _x, **_: [cotangent])


def without_gradient(arrays: Any, message: str) -> Any:
    """The identity, which raises `message` if it is differentiated."""

    @jax.custom_jvp
    def identity(arrays: Any) -> Any:
        return arrays

    @identity.defjvp
    def refuse(*_: Any) -> Any:
        raise TypeError(message)

    return identity(arrays)
