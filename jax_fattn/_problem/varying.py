"""Inside a `shard_map`, the arrays of one primitive must vary along the same axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def varying_axes(*arrays: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of the arrays differs."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def vary_alike(tree: Any) -> Any:
    """Makes all arrays vary alike. Transposed, this sums the gradients of shared ones."""
    axes = varying_axes(tree)

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        if not missing:
            return x
        # XLA's CPU compiler aborts on a 16-bit sum over some of a mesh's axes.
        is_narrow = (
            x.dtype.itemsize == 2 and not jax.sharding.get_abstract_mesh().are_all_axes_manual
        )
        wide = x.astype(jnp.float32) if is_narrow else x
        return lax.pcast(wide, missing, to="varying").astype(x.dtype)

    return jax.tree.map(cast, tree)
