"""Ring attention's gradient rule, and what one block of it computes in each direction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_fattn._engines.xla.engine import plain_forward
from jax_fattn._problem import Cotangents, Operands, Options, Unknown, accumulator_dtype
from jax_fattn._problem.merging import merge_wide
from jax_fattn._transforms import primitives
from jax_fattn._transforms.gradients import CHECKPOINT_NAME, reverse_mode_only
from jax_fattn._transforms.meshes import vary_alike
from jax_fattn._transforms.ring_schedules import Pass, sweep


def ring_attention(query: Array, key: Array, value: Array, options: Options, axis: Any) -> Array:
    """The band in `options` is over the whole sequence."""
    if options.implementation == "xla":
        return _forward(options, axis, query, key, value)[0]
    return _ring(options.traced_here(), axis, *reverse_mode_only((query, key, value)))


def _operands(query: Array, keys: Any, kv_length: Array | None) -> Operands:
    lengths = None if kv_length is None else jnp.broadcast_to(kv_length, query.shape[:-3])
    return vary_alike(Operands(query, keys[0], keys[1], kv_lengths=lengths))


def _widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(accumulator_dtype(x.dtype)), tree)


# The schedules slice and move whole pytrees, so residuals travel as [*B, T, N, 1].
def _forward_block(query: Array, keys: Any, options: Options, kv_length: Array | None) -> Any:
    operands = _operands(query, keys, kv_length)
    if options.implementation == "xla":
        out, residual = plain_forward(operands, options)
    else:
        out, residual, _ = primitives.forward(operands, options, with_residual=True)  # type: ignore[assignment]
    return (_widen(out), residual.swapaxes(-2, -1)[..., None]), None


def _backward_block(queries: Any, keys: Any, options: Options, kv_length: Array | None) -> Any:
    query, out, residual, dout = queries
    cotangents = Cotangents(out, residual[..., 0].swapaxes(-2, -1), dout, share=Unknown())
    grads = primitives.backward(_operands(query, keys, kv_length), cotangents, options, False)
    return _widen((grads.query, (grads.key, grads.value)))


def _forward(options: Options, axis: Any, query: Array, key: Array, value: Array) -> Any:
    direction = Pass(_forward_block, merge_wide)
    (out, residual), _ = sweep(direction, query, (key, value), options, axis)
    out, residual = checkpoint_name((out.astype(query.dtype), residual), CHECKPOINT_NAME)
    return out, (query, key, value, out, residual)


def _backward(options: Options, axis: Any, saved: Any, dout: Array) -> tuple[Array, ...]:
    query, key, value, out, residual = saved
    direction = Pass(_backward_block, jnp.add)
    dquery, dkeys = sweep(direction, (query, out, residual, dout), (key, value), options, axis)
    return tuple(x.astype(query.dtype) for x in (dquery, *dkeys))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _ring(options: Options, axis: Any, query: Array, key: Array, value: Array) -> Array:
    return _forward(options, axis, query, key, value)[0]


def _forward_and_pullback(options: Options, axis: Any, *arrays: Array) -> Any:
    out, saved = _forward(options, axis, *arrays)
    # Traced now: by the time of the backward, the name of a vmap's axis is no longer bound.
    pullback, constants = jax.closure_convert(
        functools.partial(_backward, options, axis), saved, out
    )
    return out, (jax.tree_util.Partial(pullback), saved, constants)


def _pull_back(_: Options, __: Any, kept: Any, dout: Array) -> tuple[Array, ...]:
    pullback, saved, constants = kept
    return pullback(saved, dout, *constants)


_ring.defvjp(_forward_and_pullback, _pull_back)
