"""A bias or mask that is the same for all keys of a query. It only shifts the residual."""

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import MASKED_RESIDUAL, Operands, accumulator_dtype


def take_row_terms(operands: Operands) -> tuple[Operands, Array | None]:
    """The problem without them, and their sum, which broadcasts to [*B, N, T]."""
    shift, wide = None, accumulator_dtype(operands.query.dtype)
    if (bias := operands.bias) is not None and bias.shape[-1] == 1:
        operands, shift = operands._replace(bias=None), bias[..., 0].astype(wide)
    if (mask := operands.mask) is not None and mask.shape[-1] == 1:
        kept = jnp.zeros((), wide) if shift is None else shift
        operands, shift = operands._replace(mask=None), jnp.where(mask[..., 0], kept, -jnp.inf)
    return operands, shift


def apply_row_terms(out: Array, residual: Array | None, shift: Array) -> tuple[Array, Array | None]:
    is_hidden = shift < MASKED_RESIDUAL
    out = jnp.where(is_hidden.swapaxes(-2, -1)[..., None], 0, out)
    if residual is None:
        return out, None
    return out, jnp.where(is_hidden | (residual == -jnp.inf), -jnp.inf, residual + shift)
