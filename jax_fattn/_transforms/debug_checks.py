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

from jax_fattn._transforms.identity import identity_primitive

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


def _check_output(x: Array) -> Array:
    for kind, option, is_bad in (
        ("nan", jax.debug_nans, jnp.isnan),
        ("inf", jax.debug_infs, jnp.isinf),
    ):
        if option.value and is_bad(x).any():
            raise FloatingPointError(f"invalid value ({kind}) encountered in jax_fattn_forward")
    return x


# The identity. JAX does not check inside a `custom_jvp` when it looks for a bad value's origin.
checked_output_p = identity_primitive("jax_fattn_checked")
checked_output_p.def_impl(_check_output)


def to_bits(tree: Any) -> Any:
    """For what is saved for a backward, which leaves the `jit` unless the gradient is inside it."""
    return _as_kind("int", tree)


def from_bits(tree: Any) -> Any:
    return _as_kind("float", tree)


def _as_kind(kind: str, tree: Any) -> Any:
    """Bytes stay as they are."""

    def cast(x: Array) -> Array:
        return x if x.itemsize == 1 else lax.bitcast_convert_type(x, f"{kind}{8 * x.itemsize}")

    return jax.tree.map(cast, tree)
