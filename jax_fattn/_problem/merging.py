"""Joins the results of attention over disjoint sets of keys."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def merge_wide(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each part is a wide output, and a residual that ends in a dimension of 1."""
    peak = lax.stop_gradient(functools.reduce(jnp.maximum, (residual for _, residual in parts)))
    is_dead = peak == -jnp.inf
    shift = jnp.where(is_dead, 0, peak)
    # A part with an infinite sink takes all the weight.
    weights = [jnp.exp(jnp.where(x == jnp.inf, 0, x - shift)) for _, x in parts]
    total = jnp.where(is_dead, 1, sum(weights))
    terms = (out * (weight / total) for (out, _), weight in zip(parts, weights, strict=True))
    return functools.reduce(jnp.add, terms), jnp.where(is_dead, -jnp.inf, peak + jnp.log(total))
