"""Where the XLA route reads keys and values: all of them, or those at some positions."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.xla.block_loop import QUERIES_PER_BLOCK, Block, BlockLoop, Keys


class KeyStore:
    """Positions are int32 [*B, K, s], may share the batch and the heads, and may pass the end."""

    def __init__(self, loop: BlockLoop, rows: Block, is_widened: bool):
        self.operands, self.wide = loop.operands, loop.wide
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
            key, value = (pool[table].reshape(*shape, *pool.shape[2:]) for pool in (key, value))
            value = self._without_unused(value, jnp.arange(shape[1])[None, :, None])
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
            vectors = [jnp.take_along_axis(x, index[..., None], -3, mode="clip") for x in stored]
        else:  # Nothing that hides a paged key tells heads apart.
            page_size = stored[0].shape[1]
            page = jnp.take_along_axis(table, index[..., 0] // page_size, -1, mode="clip")
            key, value = (pool[page, index[..., 0] % page_size] for pool in stored)
            vectors = [key, self._without_unused(value, index)]
        return [
            x.swapaxes(-3, -2).astype(self.wide if self.is_widened else x.dtype) for x in vectors
        ]

    def _without_unused(self, value: Array, index: Array) -> Array:
        """A slot of a page past the length may hold anything, and zero times NaN is NaN."""
        assert self.operands.kv_lengths is not None
        used = jnp.minimum(self.operands.kv_lengths, self.operands.kv_len)
        return jnp.where((index < used[:, None, None])[..., None], value, 0)
