"""A bias or mask that is the same for all keys of a query. It only shifts the residual."""

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import MASKING_BIAS, Operands, Results, accumulator_dtype


def take_row_terms(operands: Operands) -> tuple[Operands, Array | None]:
    """The problem without them, and their sum, which broadcasts to [*B, N, T]."""
    shift, wide = None, accumulator_dtype(operands.query.dtype)
    if operands.key_indices is not None:  # Its key weights must count them.
        return operands, None
    if (bias := operands.bias) is not None and bias.shape[-1] == 1:
        operands, shift = operands._replace(bias=None), bias[..., 0].astype(wide)
        if operands.score_mod is not None:  # It sees the bias, which then only masks.
            operands = operands._replace(
                score_mod=operands.score_mod.after_adding(shift[..., None])
            )
            shift = jnp.where(shift < MASKING_BIAS, -jnp.inf, jnp.zeros((), wide))
    if (mask := operands.mask) is not None and mask.shape[-1] == 1:
        kept = jnp.zeros((), wide) if shift is None else shift
        operands, shift = operands._replace(mask=None), jnp.where(mask[..., 0], kept, -jnp.inf)
    return operands, shift


def apply_row_terms(results: Results, shift: Array) -> Results:
    is_hidden = shift < MASKING_BIAS

    def shifted(x: Array | None, is_hidden: Array) -> Array | None:
        return None if x is None else jnp.where(is_hidden | (x == -jnp.inf), -jnp.inf, x + shift)

    return Results(
        jnp.where(is_hidden.swapaxes(-2, -1)[..., None], 0, results.out),
        shifted(results.residual, is_hidden),
        shifted(results.max_logits, shift == -jnp.inf),
    )
