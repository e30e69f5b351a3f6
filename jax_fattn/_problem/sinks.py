"""Sinks: one more logit for each head, [N] or [*B, N], which only rescales a forward's results."""

import jax.numpy as jnp
from jax import Array, lax


def scaled_for_sinks(out: Array, residual: Array, sinks: Array) -> Array:
    share, _ = _share_of_keys(residual, sinks)
    return (out.astype(share.dtype) * share.swapaxes(-2, -1)[..., None]).astype(out.dtype)


def residual_with_sinks(residual: Array, sinks: Array | None) -> Array:
    return residual if sinks is None else _share_of_keys(residual, sinks)[1]


def results_with_sinks(out: Array, residual: Array, sinks: Array | None) -> tuple[Array, Array]:
    if sinks is None:
        return out, residual
    return scaled_for_sinks(out, residual, sinks), residual_with_sinks(residual, sinks)


def _share_of_keys(residual: Array, sinks: Array) -> tuple[Array, Array]:
    """The weight that is left to the keys, and the residual [*B, N, T] with the sink.

    A row with no key stays inert, and so does one whose sink is infinite and takes all the weight.
    """
    missing = range(residual.ndim - sinks.ndim - 1)
    sinks = jnp.expand_dims(sinks, (*missing, -1)).astype(residual.dtype)
    is_inert = (residual == -jnp.inf) | (sinks == jnp.inf)
    alive = jnp.where(is_inert, 0, residual)
    total = jnp.logaddexp(alive, jnp.where(is_inert, 0, sinks))
    share = jnp.where(is_inert, 0, jnp.exp(alive - total))
    return share, jnp.where(is_inert, lax.stop_gradient(sinks), total)
