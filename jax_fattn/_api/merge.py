"""`merge`: joins attention over disjoint sets of keys."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_fattn._api import arguments
from jax_fattn._problem import accumulator_dtype
from jax_fattn._problem.merging import merge_wide
from jax_fattn._transforms.debug_checks import checked_as_a_whole


def merge(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[Array, Array]:
    """Attention over all keys, from `(output, residual)` pairs over disjoint sets of them.

    The pairs are what `attention(..., return_residual=True)` gives for the same queries. Give
    sinks to one of them only. The sum is taken in float32, and is differentiable.
    """
    if not parts or any(not isinstance(part, tuple | list) or len(part) != 2 for part in parts):
        raise TypeError(
            "merge takes one or more (output, residual) pairs, each as its own argument. "
            "Get them from attention(..., return_residual=True)."
        )
    outs = [jnp.asarray(arguments.as_array("output", part[0])) for part in parts]
    residuals = [jnp.asarray(arguments.as_array("residual", part[1])) for part in parts]
    shape, dtype = outs[0].shape, outs[0].dtype
    for index, (out, residual) in enumerate(zip(outs, residuals, strict=True)):
        if out.shape != shape or residual.shape != shape[:-1]:
            raise ValueError(
                f"Part {index} has output {out.shape} and residual {residual.shape}, but every "
                f"part needs {shape} and {shape[:-1]}."
            )
        if out.dtype != dtype or not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"Part {index} has a {out.dtype} output, but all need one floating-point dtype."
            )
    return _merge(outs, residuals)


@checked_as_a_whole
@jax.jit
def _merge(outs: list[Array], residuals: list[Array]) -> tuple[Array, Array]:
    dtype = outs[0].dtype
    wide = accumulator_dtype(dtype)
    out, residual = merge_wide(
        *((x.astype(wide), r.astype(wide)[..., None]) for x, r in zip(outs, residuals, strict=True))
    )
    return out.astype(dtype), residual[..., 0].astype(jnp.float32)
