"""What our kernels take beside `key_indices`. XLA applies every mask to the lists beforehand."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._engines.native import limits
from jax_fattn._engines.plan import Finding, Request
from jax_fattn._problem import Operands, Options, resize
from jax_fattn._problem.key_lists import visible_listed_keys
from jax_fattn._problem.mask_forms import index_along, powers_of_two
from jax_fattn._problem.visibility import sequence_of_each

_MASKS = ("mask", "segment_ids", "kv_segment_ids", "key_ranges", "block_mask", "mask_mod", "window")
_TAKEN = {
    *(limits.ALWAYS - {"slopes", "counts_from_end"}),
    *_MASKS,
    *("block_size", "spans", "page_table", "key_indices", "key_block_size"),
}
NO_LISTS = Finding("key_indices", "it is for calls with key_indices.")


def list_limits(request: Request, *more: str) -> Iterator[Finding]:
    operands = request.operands
    for name, text in request.beyond(_TAKEN | set(more)):
        yield Finding(name, f"beside key_indices, {text}")
    forms = (operands.mask, operands.block_mask)
    has_heads = any(x is not None and x.shape[-3] > 1 for x in forms)
    if has_heads or (operands.mask_mod is not None and operands.mask_mod.has_heads):
        text = "beside key_indices, it takes only masks that all heads share."
        yield Finding("mask", f"{text} Give each key/value head lists of its own instead.")
    if operands.window is not None and operands.spans is not None:
        text = "beside key_indices and cu_seqlens_q, it takes no traced local_window_size."
        yield Finding("window", f"{text} Leave the keys outside it out of the lists.")
    yield from limits.type_limits(request)


def without_lists(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """What is left for a kernel, once the lists have only visible keys."""
    absent: dict[str, Any] = dict.fromkeys(
        (*_MASKS, "spans", "q_lengths", "kv_lengths", "key_indices", "mask_form")
    )
    options = options.replace(left=None, right=None, bottom_right=False, block_size=None)
    return operands._replace(**absent), options.replace(key_block_size=1)


class Blocks(NamedTuple):
    """Lists with every mask applied, and with one bit for each key."""

    indices: Array  # int32 [..., entries]. A block with no visible key is -1.
    bits: Array  # uint32 [..., entries, words]

    def keys(self, size: int) -> Array:
        """int32 [..., entries * size]. A hidden key is -1."""
        is_seen = lax.collapse(self.bits[..., None] & _bits_of_a_word(size, self.bits.ndim + 1), -2)
        keys = self.indices[..., None] * size + index_along(-1, size, is_seen.ndim)
        return lax.collapse(jnp.where(is_seen[..., :size] != 0, keys, -1), -2)


def visible_blocks(operands: Operands, options: Options, size: int) -> Blocks:
    """They start with [*B, K, T]. Each listed block is cut into pieces of `size`."""
    assert operands.key_indices is not None
    given, pieces = operands.key_indices.swapaxes(-3, -2), options.key_block_size // size
    indices = lax.collapse(given[..., None] * pieces + index_along(-1, pieces, given.ndim + 1), -2)
    # Only the sum reads each key, so XLA stores none of them.
    is_seen = visible_listed_keys(operands, options).reshape(*indices.shape, size) >= 0
    powers = _bits_of_a_word(size, is_seen.ndim + 1)
    is_seen = resize(is_seen, -1, size + -size % powers.size)
    bits = jnp.where(is_seen.reshape(*indices.shape, -1, powers.size), powers, 0)
    words = bits.sum(-1, dtype=jnp.uint32)
    return Blocks(jnp.where(words.any(-1), indices, -1), words)


def _bits_of_a_word(size: int, rank: int) -> np.ndarray:
    return powers_of_two(np.uint32, -1, rank)[..., :size]


def sequence_of_tokens(operands: Operands) -> Array:
    """int32 [*B, T]. It counts over all the sequences that have keys of their own."""
    rows = jnp.arange(math.prod(operands.batch), dtype=jnp.int32).reshape(*operands.batch, 1)
    tokens = jnp.broadcast_to(index_along(-1, operands.q_len, rows.ndim), operands.query.shape[:-2])
    if (spans := operands.spans) is None:
        return jnp.broadcast_to(rows, tokens.shape)
    return rows * spans.shape[-2] + sequence_of_each(spans[..., 0], tokens)


def in_pool(operands: Operands, sequence: Array, keys: Array) -> Array:
    """Where the keys of these sequences lie among the tokens of all pages or rows. -1 stays so."""
    if (table := operands.page_table) is None:
        return jnp.where(keys < 0, -1, sequence * operands.kv_len + keys)
    pages, page_size = operands.key.shape[:2]
    column, slot = jnp.divmod(jnp.maximum(keys, 0), page_size)
    return jnp.where(keys < 0, -1, table[sequence, column].clip(0, pages - 1) * page_size + slot)
