"""Replaces a mask that is known while tracing by the options that mean the same."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._arguments import is_readable, is_traced
from jax_fattn._canonical import simplify_band
from jax_fattn._problem import Operands, Options


def absorb_mask(operands: Operands, options: Options, mask: Any) -> tuple[Operands, Options]:
    """Adds `mask` to a problem: as a band with lengths if it is one, else as an array."""
    as_given = operands._replace(mask=jnp.asarray(mask))
    if operands.is_empty or not isinstance(operands.q_len, int):
        return as_given, options
    if not _is_worth_reading(mask) or options.bottom_right or mask.shape[-1] != operands.kv_len:
        return as_given, options
    mask = np.asarray(mask)
    seen = mask.any(-3)
    is_live = seen.any(-1)
    first, last = seen.argmax(-1), operands.kv_len - 1 - seen[..., ::-1].argmax(-1)
    if np.any(np.count_nonzero(mask, -1) != np.where(is_live, last - first + 1, 0)[..., None, :]):
        return as_given, options.replace(mask_is_general=True)

    shape = (*is_live.shape[:-1], operands.q_len)
    is_live, first, last = (np.broadcast_to(x, shape) for x in (is_live, first, last))
    query = np.arange(operands.q_len)
    q_lengths, kv_lengths = (np.where(is_live, x + 1, 0).max(-1) for x in (query, last))
    left = int((query - first).max(where=is_live, initial=0))
    right = int((last - query).max(where=is_live, initial=0))
    band_first = np.maximum(query - left, 0)
    band_last = np.minimum(query + right, kv_lengths[..., None] - 1)
    band_is_live = (band_first <= band_last) & (query < q_lengths[..., None])
    if np.any(np.where(is_live, (band_first != first) | (band_last != last), band_is_live)):
        return as_given, options  # The check on the device knows more shapes, such as packing.

    def shorten(given: jax.Array | None, found: np.ndarray, size: int) -> jax.Array | None:
        if np.all(found == size):
            return given
        lengths = jnp.broadcast_to(found.astype(np.int32), operands.batch)
        return lengths if given is None else jnp.minimum(given, lengths)

    operands = operands._replace(
        q_lengths=shorten(operands.q_lengths, q_lengths, operands.q_len),
        kv_lengths=shorten(operands.kv_lengths, kv_lengths, operands.kv_len),
    )
    if np.any(is_live & (first > 0)):
        options = options.replace(left=left if options.left is None else min(left, options.left))
    if np.any(is_live & (last < kv_lengths[..., None] - 1)):
        options = options.replace(
            right=right if options.right is None else min(right, options.right)
        )
    return operands, simplify_band(operands, options)


def _is_worth_reading(mask: Any) -> bool:
    """Only while a program is being staged: an eager call would read the mask every time."""
    return is_readable(mask) and is_traced(jax.lax.iota(np.int32, 0))
