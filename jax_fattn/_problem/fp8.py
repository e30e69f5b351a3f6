"""Runs an FP8 problem, or one with an FP8 cache, through a route that only knows wider types."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import Operands

Residual = TypeVar("Residual")


def widened(operands: Operands) -> Operands:
    """bfloat16 holds every FP8 value, so only the descaled query is rounded."""
    query = operands.query.astype(jnp.float32) * (_factor(operands, 0) * _factor(operands, 1))
    return operands._replace(
        query=query.astype(jnp.bfloat16),
        key=operands.key.astype(jnp.bfloat16),
        value=operands.value.astype(jnp.bfloat16),
        descale=None,
    )


def _factor(operands: Operands, index: int) -> Array:
    assert operands.descale is not None
    return operands.descale[..., index, None, None, None]


def narrowed(out: Array, operands: Operands) -> Array:
    """The output of the widened problem, as that of `operands`."""
    out = out.astype(jnp.float32) * _factor(operands, 2)
    dtype = operands.query.dtype
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(out, -largest, largest).astype(dtype)


def through_bfloat16(
    forward: Callable[[Operands], tuple[Array, Residual]], operands: Operands
) -> tuple[Array, Residual]:
    out, residual = forward(widened(operands))
    return narrowed(out, operands), residual


def restored(operands: Operands, key: Array, value: Array) -> tuple[Array, Array]:
    """The real values, in the query's dtype, of vectors [*B, s, K, .] from the cache."""
    if (factors := operands.cache_factors) is None:
        return key, value
    factors = factors.reshape(*factors.shape[:-2], 1, operands.kv_heads, -1)

    def real(x: Array, index: int) -> Array:
        return (x.astype(jnp.float32) * factors[..., index, None]).astype(operands.query.dtype)

    return real(key, 0), real(value, 1)
