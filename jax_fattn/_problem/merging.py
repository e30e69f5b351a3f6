"""Joins the results of attention over disjoint sets of keys."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem.remainders import sum_and_remainder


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


def merge_with_remainders(*parts: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    """Each part also has its residual's remainder, which counts logits that tie at a huge value."""
    peak = functools.reduce(jnp.maximum, (residual for _, residual, _ in parts))
    out, above_peak = merge_wide(
        *((out, jnp.where(x == -jnp.inf, x, x - peak + rest)) for out, x, rest in parts)
    )
    return out, *sum_and_remainder(peak, above_peak)
