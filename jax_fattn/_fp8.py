"""Runs an FP8 problem through a route that only knows wider types."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import Operands

Residual = TypeVar("Residual")


def through_bfloat16(
    forward: Callable[[Operands], tuple[Array, Residual]], operands: Operands
) -> tuple[Array, Residual]:
    """bfloat16 holds every FP8 value, so only the descaled query is rounded."""
    assert operands.descale is not None
    q_factor, k_factor, v_factor = (operands.descale[..., i, None, None, None] for i in range(3))
    query = operands.query.astype(jnp.float32) * (q_factor * k_factor)
    out, residual = forward(
        operands._replace(
            query=query.astype(jnp.bfloat16),
            key=operands.key.astype(jnp.bfloat16),
            value=operands.value.astype(jnp.bfloat16),
            descale=None,
        )
    )
    dtype = operands.query.dtype
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(out.astype(jnp.float32) * v_factor, -largest, largest).astype(dtype), residual
