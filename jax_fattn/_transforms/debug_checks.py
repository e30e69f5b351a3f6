"""Keeps our own infinities from `jax.debug_nans` and `jax.debug_infs`.

Both look at whatever leaves a `jit`. They cannot be paused: after `with jax.debug_nans(False)`,
JAX no longer applies the global setting to compiled functions.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Function = TypeVar("Function", bound=Callable[..., Any])


def checked_as_a_whole(jitted: Function) -> Function:
    """While values are checked, `jax.disable_jit` does not expose the steps of `jitted`."""

    @functools.wraps(jitted, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (jax.debug_nans.value or jax.debug_infs.value):
            return jitted(*args, **kwargs)
        with jax.disable_jit(False):
            return jitted(*args, **kwargs)

    return call  # type: ignore[return-value]


def to_bits(x: Array) -> Array:
    """For what is saved for a backward, which leaves the `jit` unless the gradient is inside it."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def from_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"float{8 * x.dtype.itemsize}"))
