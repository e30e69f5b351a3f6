"""Gathers the keys that each query of a block lists. They then have an axis of queries."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.xla.block_loop import QUERIES_PER_BLOCK, Block, BlockLoop, Keys
from jax_fattn._problem.fp8 import restored
from jax_fattn._problem.key_lists import listed_keys
from jax_fattn._problem.mask_forms import QUERIES_PER_WORD, index_along
from jax_fattn._problem.mods.evaluation import taken

_GATHERED_ELEMENTS = 2**26  # A block gathers about so many, unless it has the fewest queries.


class Differentiable(NamedTuple):
    """What is gathered and has a gradient."""

    key: Array
    value: Array
    shared_bias: Array | None  # It is the same for all queries.
    own_bias: Array | None


class ListedKeys:
    def __init__(self, loop: BlockLoop, rows: Block):
        self.operands, self.options = operands, options = loop.operands, loop.options
        self.keys = loop.per_key(rows)
        assert operands.key_indices is not None
        keys = operands.key_indices.shape[-1] * options.key_block_size
        elements = math.prod(operands.batch) * operands.kv_heads * keys * operands.features
        most = _GATHERED_ELEMENTS // elements if isinstance(elements, int) else 0
        self.most_queries = min(
            max(most - most % QUERIES_PER_WORD, QUERIES_PER_WORD), QUERIES_PER_BLOCK
        )
        if (
            options.implementation == "xla"
            and operands.cache_factors is None
            and operands.page_table is None
        ):
            # Outside the loop, so that autodiff sums their gradients over the blocks in float32.
            narrow = {name: getattr(self.keys, name) for name in ("key", "value", "bias")}
            self.keys = self.keys._replace(**jax.tree.map(lambda x: x.astype(loop.wide), narrow))

    def stored(self, block: Block) -> Differentiable:
        return Differentiable(self.keys.key, self.keys.value, self.keys.bias, block.bias)

    def at(self, block: Block) -> tuple[Block, Keys]:
        """The block too, since its bias and its mask have an axis of keys."""
        position = self._positions(block)
        key, value, shared_bias, own_bias = self.gathered(block, self.stored(block))
        own_mask, ids, shared_mask = jax.tree.map(
            lambda x: jnp.take_along_axis(x, position, -1, mode="clip"),
            (block.mask, self.keys.ids, self.keys.mask),
        )
        keys = Keys(key, value, position, ids, shared_bias, shared_mask)
        return block._replace(bias=own_bias, mask=own_mask), keys

    def gathered(self, block: Block, stored: Differentiable) -> Differentiable:
        """With reproducible=True, its transpose adds in a fixed order."""
        position = self._positions(block)
        # What a query does not see may be anything, and zero times NaN is NaN.
        is_seen = position < block.end_key
        if block.first_key is not None:
            is_seen &= position >= block.first_key

        def of_pairs(x: Array) -> Array:
            if self.options.reproducible:
                return taken(x[..., None, :], position, is_ordered=True)
            return jnp.take_along_axis(x, position, -1, mode="clip")

        vectors = (self._vectors_at(x, position[..., 0, :, :]) for x in stored[:2])
        by_query = (
            x.swapaxes(-3, -2).reshape(
                *x.shape[:-3], x.shape[-2], *position.shape[-2:], x.shape[-1]
            )
            for x in restored(self.operands, *vectors)
        )
        key, value = (jnp.where(is_seen[..., 0, :, :, None], x, 0) for x in by_query)
        return Differentiable(key, value, *jax.tree.map(of_pairs, stored[2:]))

    def _positions(self, block: Block) -> Array:
        """int32 [*B, K, 1, t, s], which may share the heads."""
        assert block.key_indices is not None
        keys = listed_keys(block.key_indices, self.options.key_block_size, self.operands.kv_len)
        return jax.lax.collapse(keys, -2)

    def _vectors_at(self, x: Array, position: Array) -> Any:
        """Gives [*B, t * s, K, .]."""
        index, table = jax.lax.collapse(position, -2).mT, self.operands.page_table
        if table is not None:
            page, slot = jnp.divmod(index, x.shape[1])
            page = jnp.take_along_axis(table[..., None], page, -2, mode="clip")
            if index.shape[-1] == 1:
                return x[page[..., 0], slot[..., 0]]
            return x[page, slot, index_along(-1, x.shape[-2], 3)]
        if self.options.reproducible:
            return taken(x.swapaxes(-3, -2)[..., None, :, :, :], index, is_ordered=True)
        return jnp.take_along_axis(x, index[..., None], -3, mode="clip")
