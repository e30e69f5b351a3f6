"""Replaces a mask that is known while tracing by the options that mean the same."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._api.arguments import is_readable, is_traced
from jax_fattn._api.canonical import simplify_band
from jax_fattn._problem import Operands, Options, Unstructured


def absorb_mask(operands: Operands, options: Options, mask: Any) -> tuple[Operands, Options]:
    """Adds `mask` to a problem: as a band with lengths if it is one, else as an array."""
    as_given = operands._replace(mask=jnp.asarray(mask))
    if operands.is_empty or not isinstance(operands.q_len, int):
        return as_given, options
    if not _is_worth_reading(mask) or mask.shape[-1] != operands.kv_len:
        return as_given, options
    mask, unstructured = np.asarray(mask), as_given._replace(mask_form=Unstructured())
    seen = mask.any(-3)
    is_live = seen.any(-1)
    first, last = seen.argmax(-1), operands.kv_len - 1 - seen[..., ::-1].argmax(-1)
    if np.any(np.count_nonzero(mask, -1) != np.where(is_live, last - first + 1, 0)[..., None, :]):
        return unstructured, options
    if options.bottom_right or options.counts_from_end:
        return as_given, options  # That diagonal may move with the lengths.

    query = np.arange(operands.q_len)
    first = np.maximum(first, 0 * query if options.left is None else query - options.left)
    last = last + 0 * query if options.right is None else np.minimum(last, query + options.right)
    is_live = is_live & (first <= last)
    q_lengths, kv_lengths = (np.where(is_live, x + 1, 0).max(-1) for x in (query, last))
    left = int((query - first).max(where=is_live, initial=0))
    right = int((last - query).max(where=is_live, initial=0))
    band_first = np.maximum(query - left, 0)
    band_last = np.minimum(query + right, kv_lengths[..., None] - 1)
    band_is_live = (band_first <= band_last) & (query < q_lengths[..., None])
    if np.any(np.where(is_live, (band_first != first) | (band_last != last), band_is_live)):
        # The device makes sequences of blocks, and would find nothing in any other mask.
        return as_given if _are_blocks(is_live, first, last) else unstructured, options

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


def _are_blocks(is_live: np.ndarray, first: np.ndarray, last: np.ndarray) -> bool:
    """Whether runs of queries have keys of their own, and see them all or causally."""

    def before(x: np.ndarray, fill: int) -> np.ndarray:
        return np.concatenate([np.full_like(x[..., :1], fill), x[..., :-1]], -1)

    goes_on = is_live & before(is_live, False) & (first == before(first, -1))
    starts, step = is_live & ~goes_on, (last - before(last, -1))[goes_on]
    seen_so_far = before(np.maximum.accumulate(np.where(is_live, last, -1), -1), -1)
    is_causal = np.all((last == first)[starts]) and np.all((step == 0) | (step == 1))
    return bool(np.all((first > seen_so_far)[starts]) and (is_causal or np.all(step == 0)))


def _is_worth_reading(mask: Any) -> bool:
    """Only while a program is being staged: an eager call would read the mask every time."""
    return is_readable(mask) and is_traced(jax.lax.iota(np.int32, 0))
