"""Takes remainders from wide results, and adds them back. docs/internals/gradients.md says why."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import Cotangents, Remainders, accumulator_dtype


def rounded(x: Array, dtype: Any) -> Array:
    """Rounds to the digits of `dtype`, but still wide. XLA may drop a cast and its inverse."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


def _bits_below_a_step(dtype: Any) -> int:
    return int(jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant - 8)


def split_output(wide: Array, dtype: Any) -> tuple[Array, Array | None]:
    if jnp.dtype(dtype).itemsize != 2:
        return wide, None
    if wide.dtype == dtype:  # Rounding it again would cost a pass.
        return wide, jnp.zeros_like(wide, jnp.int8)
    out, shift = rounded(wide, dtype).astype(dtype), _bits_below_a_step(dtype)
    apart = wide.view(jnp.int32) - out.astype(wide.dtype).view(jnp.int32)
    return out, ((apart + (1 << shift - 1)) >> shift).clip(-128, 127).astype(jnp.int8)


def joined_output(out: Array, next_bits: Array | None) -> Array:
    """It undoes `split_output`."""
    wide = out.astype(accumulator_dtype(out.dtype))
    if next_bits is None:
        return wide
    apart = next_bits.astype(jnp.int32) << _bits_below_a_step(out.dtype)
    return (wide.view(jnp.int32) + apart).view(wide.dtype)


def exact_output(out: Array, residual: Array, remainders: Remainders | None) -> Array:
    """It is wide, and a row of dS that is made from it sums to zero."""
    if remainders is None:
        return joined_output(out, None)
    wide = joined_output(out, remainders.out)
    return jnp.where(
        (residual == -jnp.inf).mT[..., None], 0, wide * remainders.factor.mT[..., None]
    )


def delta_of(cotangents: Cotangents) -> Array:
    """The dot product of out and dout, [*B, N, T]."""
    out, residual, dout, _, remainders, _ = cotangents
    wide = exact_output(out, residual, remainders)
    delta = (wide * dout.astype(wide.dtype)).sum(-1).mT
    return jnp.where(residual == -jnp.inf, 0, delta)  # Padding may hold NaN.


def less_dresidual(delta: Array, dresidual: Array | None) -> Array:
    return delta if dresidual is None else delta - dresidual


def sink_gradients(cotangents: Cotangents, delta: Array | None = None) -> Array | None:
    """Each query's term. A kernel may supply delta, less the residual's cotangent."""
    if (weights := cotangents.sink_weights) is None:
        return None
    if delta is None:
        delta = less_dresidual(delta_of(cotangents), cotangents.dresidual)
    return jnp.where(weights == 0, 0, -weights * delta)  # Padding may hold anything.


def sum_and_remainder(large: Array, small: Array) -> tuple[Array, Array]:
    total = large + small
    return total, jnp.where(jnp.isfinite(total), (large - total) + small, 0)
