"""Runs a canonical problem: the one way down that every front end takes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_fattn._engines.xla.engine import plain_forward
from jax_fattn._problem import Operands, Options, accumulator_dtype
from jax_fattn._problem.fp8 import through_bfloat16
from jax_fattn._problem.row_terms import apply_row_terms, take_row_terms
from jax_fattn._transforms.debug_checks import checked_as_a_whole
from jax_fattn._transforms.gradients import CHECKPOINT_NAME, add_sinks, differentiable
from jax_fattn._transforms.marks import marked
from jax_fattn._transforms.meshes import on_shards


def attend(
    operands: Operands, sinks: Array | None, options: Options, return_residual: bool
) -> Array | tuple[Array, Array]:
    """The output [*B, T, N, Dv], and if asked for the float32 residual [*B, T, N]."""
    return _attend(*marked(operands, sinks, options), return_residual)


@checked_as_a_whole
@functools.partial(jax.jit, static_argnames=("options", "return_residual"))
def _attend(
    operands: Operands, sinks: Array | None, options: Options, return_residual: bool
) -> Array | tuple[Array, Array]:
    local = functools.partial(attend_locally, options=options, with_residual=return_residual)
    out, residual = on_shards(local, operands, sinks, return_residual)
    return out if residual is None else (out, residual.swapaxes(-2, -1).astype(jnp.float32))


def attend_locally(
    operands: Operands, sinks: Array | None, options: Options, with_residual: bool
) -> tuple[Array, Array | None]:
    if operands.descale is not None and sinks is not None:
        # Sinks rescale the output, which must not be rounded to FP8 twice.
        return through_bfloat16(
            lambda x: attend_locally(x, sinks, options, with_residual), operands
        )
    operands, shift = take_row_terms(operands)
    residual: Array | None
    if operands.is_empty:
        out, residual = _nothing_attended(operands)
    elif options.implementation == "xla":
        out, residual = checkpoint_name(plain_forward(operands, options), CHECKPOINT_NAME)
    elif shift is None:
        return differentiable(operands, sinks, options, with_residual)
    else:
        out, residual = differentiable(operands, None, options, with_residual or sinks is not None)
    if shift is not None:
        out, residual = apply_row_terms(out, residual, shift)
    if residual is not None:
        out, residual = add_sinks(out, residual, sinks)
    return out, residual if with_residual else None


def _nothing_attended(operands: Operands) -> tuple[Array, Array]:
    query = operands.query
    out = jnp.zeros_like(query, shape=(*query.shape[:-1], operands.value.shape[-1]))
    shape = (*operands.batch, operands.q_heads, operands.q_len)
    return out, jnp.full_like(query, -jnp.inf, accumulator_dtype(query.dtype), shape)
