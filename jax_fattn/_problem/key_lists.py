"""The keys that `key_indices` names, and which of them a query sees."""

import functools

import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import index_along, masks_at
from jax_fattn._problem.visibility import visible_keys


def listed_keys(indices: Array, size: int, kv_len: int) -> Array:
    """Turns [..., count] into the keys of each entry, [..., count, size]. `kv_len` is no key."""
    first = jnp.where((indices >= 0) & (indices < -(-kv_len // size)), indices * size, kv_len)
    return jnp.minimum(first[..., None] + index_along(-1, size, indices.ndim + 1), kv_len)


def visible_listed_keys(operands: Operands, options: Options) -> Array:
    """As `listed_keys`, for [*B, K, T, count * size]. A key that is hidden is -1.

    The masks must be the same for all heads.
    """
    assert operands.key_indices is not None
    indices = operands.key_indices.swapaxes(-3, -2)
    key = listed_keys(indices, options.key_block_size, operands.kv_len)
    key = key.reshape(*indices.shape[:-1], -1)
    first, last = (x[..., None, :, None] for x in visible_keys(operands, options))
    forms = operands._replace(window=None, kv_segment_ids=operands.key_ids)
    masks = masks_at(forms, options, key, functools.partial(_looked_up, key))
    return jnp.where(
        functools.reduce(jnp.logical_and, masks, (first <= key) & (key <= last)), key, -1
    )


def _looked_up(key: Array, x: Array) -> Array:
    return jnp.take_along_axis(x, key, -1, mode="clip")
