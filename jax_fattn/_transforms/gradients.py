"""The gradient rule over the two primitives. Sinks live here: they only rescale the results."""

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
from jax_fattn._problem import Cotangents, Operands, Options
from jax_fattn._transforms import primitives
from jax_fattn._transforms.debug_checks import from_bits, to_bits

CHECKPOINT_NAME = "jax_fattn_attention"
"""Saved by a `jax.checkpoint` policy, it keeps the backward from running the forward again."""

Results = tuple[Array, Array | None]


def add_sinks(out: Array, residual: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Joins one more logit for each head, [N], to the softmax of `residual` [*B, N, T]."""
    if sinks is None:
        return out, residual
    share, total = _share_of_keys(residual, sinks)
    return (out.astype(share.dtype) * share.swapaxes(-2, -1)[..., None]).astype(out.dtype), total


def _share_of_keys(residual: Array, sinks: Array) -> tuple[Array, Array]:
    """The weight that is left to the keys, and the residual with the sink.

    A row with no key stays inert, and so does one whose sink is infinite and takes all the weight.
    """
    sinks = jnp.expand_dims(sinks, (*range(residual.ndim - 2), -1)).astype(residual.dtype)
    is_inert = (residual == -jnp.inf) | (sinks == jnp.inf)
    alive = jnp.where(is_inert, 0, residual)
    total = jnp.logaddexp(alive, jnp.where(is_inert, 0, sinks))
    share = jnp.where(is_inert, 0, jnp.exp(alive - total))
    return share, jnp.where(is_inert, jax.lax.stop_gradient(sinks), total)


def differentiable(
    operands: Operands, sinks: Array | None, options: Options, with_residual: bool
) -> Results:
    query, key, value, bias, sinks = reverse_mode_only((*operands[:4], sinks))
    operands = operands._replace(query=query, key=key, value=value, bias=bias)
    return _attend(options.traced_here(), with_residual, operands, sinks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    options: Options, with_residual: bool, operands: Operands, sinks: Array | None
) -> Results:
    out, residual = primitives.forward(operands, options, with_residual or sinks is not None)
    if residual is not None:
        out, residual = add_sinks(out, residual, sinks)
    return out, residual if with_residual else None


def _attend_forward(
    options: Options, with_residual: bool, operands: Any, sinks: Any
) -> tuple[Results, Any]:
    # An empty tuple or None: the one way to pass a static flag to the backward.
    wants_dbias = () if operands.bias is not None and operands.bias.perturbed else None
    operands, sinks = custom_vjp_primal_tree_values((operands, sinks))
    out, keys_residual = primitives.forward(operands, options, with_residual=True)
    assert keys_residual is not None
    residual_bits = checkpoint_name(to_bits(keys_residual), CHECKPOINT_NAME)
    out, residual = add_sinks(out, from_bits(residual_bits), sinks)
    out = checkpoint_name(out, CHECKPOINT_NAME)
    saved = (operands, out, (residual_bits, jax.tree.map(to_bits, sinks)), wants_dbias)
    return (out, residual if with_residual else None), saved


def _attend_backward(
    options: Options, _: bool, saved: Any, cotangents: Any
) -> tuple[Operands, Array | None]:
    operands, out, bits, wants_dbias = saved
    residual, sinks = jax.tree.map(from_bits, bits)
    dout, dresidual = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    dout = jnp.zeros_like(out) if dout is None else dout
    total = residual if sinks is None else _share_of_keys(residual, sinks)[1]
    is_dead = residual == -jnp.inf
    is_inert = is_dead if sinks is None else is_dead | (total == jnp.inf)
    if dresidual is not None:
        dresidual = jnp.where(is_inert, 0, dresidual)  # Often NaN there, from arithmetic on inf.

    dsinks = None
    if sinks is not None:
        weight = jnp.where(
            is_inert, 0, jnp.exp(sinks.reshape(*[1] * (total.ndim - 2), -1, 1) - total)
        )
        dtotal = -(out.astype(total.dtype) * dout.astype(total.dtype)).sum(-1).swapaxes(-2, -1)
        dtotal = dtotal if dresidual is None else dtotal + dresidual
        dsinks = (weight * dtotal).sum((*range(total.ndim - 2), -1)).astype(sinks.dtype)
        # This far above the keys' own, all their weights are zero, and no kernel meets infinity.
        residual = jnp.where(is_dead, residual, jnp.minimum(total, 2 * abs(residual) + 1e4))

    grads = primitives.backward(
        operands, Cotangents(out, residual, dout, dresidual), options, wants_dbias is not None
    )
    return Operands(*grads), dsinks


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def reverse_mode_only(arrays: Any) -> Any:
    """The identity. Under forward mode it raises our error before `custom_vjp` raises JAX's."""
    return jax.tree.map(_guard_p.bind, arrays)


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda aval: aval)
    return primitive


_guard_p = _identity("jax_fattn_guard")
_guard_p.def_impl(lambda x: x)
register_lowering(_guard_p, lambda _, x: [x])
batching.defvectorized(_guard_p)
ad.defjvp(_guard_p, lambda tangent, _: _tangent_p.bind(tangent))

# Reverse mode transposes this primitive away; only forward mode ever runs it.
_tangent_p: Primitive = _identity("jax_fattn_tangent")
_tangent_p.def_impl(primitives.refuse_forward_mode)
register_lowering(_tangent_p, primitives.refuse_forward_mode)
batching.primitive_batchers[_tangent_p] = primitives.refuse_forward_mode
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])


def without_gradient(arrays: Any, message: str) -> Any:
    """The identity, which raises `message` if it is differentiated."""

    @jax.custom_jvp
    def identity(arrays: Any) -> Any:
        return arrays

    @identity.defjvp
    def refuse(*_: Any) -> Any:
        raise TypeError(message)

    return identity(arrays)
