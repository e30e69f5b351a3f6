"""Where the XLA engine reads keys and values: all of them, or those at some positions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.xla.block_loop import QUERIES_PER_BLOCK, Block, BlockLoop, Keys
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.fp8 import restored
from jax_fattn._problem.mask_forms import index_along
from jax_fattn._problem.visibility import is_banded, seen_keys


class KeyStore:
    """Positions are int32 [*B, K, s], may share the batch and the heads, and may pass the end."""

    def __init__(self, loop: BlockLoop, rows: Block, is_widened: bool):
        self.operands, self.options, self.wide = loop.operands, loop.options, loop.wide
        self.is_widened = is_widened
        self.keys = loop.per_key(rows)
        # One block reads each key once at most, so it must not pay for a copy of them all.
        q_len = self.operands.q_len
        self.is_prepared = not isinstance(q_len, int) or q_len > QUERIES_PER_BLOCK
        if self.is_prepared:
            self.keys = self._prepared()

    def whole(self) -> Keys:
        return self.keys if self.is_prepared else self._prepared()

    def at(self, block: Block, position: Array) -> tuple[Block, Keys]:
        """The block too, since its bias and its mask have an axis of keys."""
        key, value = self._vectors_at(position)
        position = position[..., None, None, :]

        def take(x: Array) -> Array:
            return jnp.take_along_axis(x, position, -1, mode="clip")

        bias, mask, *of_keys = jax.tree.map(
            take, (block.bias, block.mask, self.keys.ids, self.keys.bias, self.keys.mask)
        )
        return block._replace(bias=bias, mask=mask), Keys(key, value, position, *of_keys)

    def _prepared(self) -> Keys:
        key, value = self.operands.key, self.operands.value
        if (table := self.operands.page_table) is not None:
            shape = table.shape[0], self.operands.kv_len
            key, value = self._from_pools(lambda x: x[table].reshape(*shape, *x.shape[2:]))
        key, value = self._cleaned(key, value, index_along(-2, key.shape[-3], key.ndim - 1))
        key, value, bias = key.swapaxes(-3, -2), value.swapaxes(-3, -2), self.keys.bias
        if self.is_widened:
            # Outside the loop, so that autodiff sums their gradients over the blocks in float32.
            key, value, bias = jax.tree.map(lambda x: x.astype(self.wide), (key, value, bias))
        return self.keys._replace(key=key, value=value, bias=bias)

    def _vectors_at(self, position: Array) -> list[Array]:
        stored = self.keys.key, self.keys.value
        if self.is_prepared:
            return [jnp.take_along_axis(x, position[..., None], -2, mode="clip") for x in stored]
        index = position.mT
        if (table := self.operands.page_table) is None:
            key, value = (jnp.take_along_axis(x, index[..., None], -3, mode="clip") for x in stored)
        else:  # Nothing that hides a paged key tells heads apart.
            page_size = stored[0].shape[1]
            page = jnp.take_along_axis(table, index[..., 0] // page_size, -1, mode="clip")
            key, value = self._from_pools(lambda pool: pool[page, index[..., 0] % page_size])
        vectors = self._cleaned(key, value, index)
        return [
            x.swapaxes(-3, -2).astype(self.wide if self.is_widened else x.dtype) for x in vectors
        ]

    def _from_pools(self, gather: Callable[[Array], Array]) -> tuple[Array, Array]:
        key, size = gather(self.operands.key), self.options.value_head_size
        return key, gather(self.operands.value) if size is None else key[..., :size]

    def _cleaned(self, key: Array, value: Array, index: Array) -> tuple[Array, Array]:
        """Cleans vectors [*B, s, K, .] at `index` [*B, s, K]."""
        key, value = restored(self.operands, key, value)
        return key, with_unseen_zeroed(self.operands, self.options, value, index)


def with_unseen_zeroed(operands: Operands, options: Options, x: Array, index: Array) -> Array:
    """What a cache holds that no query sees may be anything, and zero times NaN is NaN."""
    is_full = operands.kv_lengths is None and operands.spans is None
    if is_full and not (is_banded(operands, options) and operands.q_len != operands.kv_len):
        return x
    begin, end = (edge[..., None] for edge in seen_keys(operands, options))
    return jnp.where(((index >= begin) & (index < end))[..., None], x, 0)
