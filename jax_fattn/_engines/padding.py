"""Zeroes what lies past the lengths, for an engine that would multiply it by zero."""

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import Cotangents, Operands
from jax_fattn._problem.mask_forms import index_along


def with_zero_padding(
    operands: Operands, cotangents: Cotangents | None
) -> tuple[Operands, Cotangents | None]:
    """The problem must have no pages."""
    queries, keys = operands.q_lengths, operands.kv_lengths
    if (spans := operands.spans) is not None:
        queries, keys = ((spans[..., i] + spans[..., i + 1]).max(-1, initial=0) for i in (0, 2))

    def cut(x: Array, length: Array | None) -> Array:
        if length is None:
            return x
        return jnp.where(index_along(-3, x.shape[-3], x.ndim) < length[..., None, None, None], x, 0)

    query, key, value = map(cut, operands[:3], (queries, keys, keys))
    if cotangents is not None:
        cotangents = cotangents._replace(dout=cut(cotangents.dout, queries))
    return operands._replace(query=query, key=key, value=value), cotangents
