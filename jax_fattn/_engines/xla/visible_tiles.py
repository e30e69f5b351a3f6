"""Lists the tiles of keys that each block of queries sees, for the XLA engine to read."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jax_fattn._engines.xla.block_loop import Block, BlockLoop
from jax_fattn._problem.tiles import classify_tiles

_TILE, _MOST_TILES = 128, 2048  # Longer rows get wider tiles, which keeps the memory linear.
_LEAST_TILES = 4  # So many tiles go in one product.
_MOST_WIDTHS = 6  # Each is compiled.


class VisibleTiles:
    """Each row and key/value head has its own list. All are read as far as the longest goes."""

    def __init__(self, loop: BlockLoop):
        operands, options = loop.operands, loop.options
        self.rows = loop.block_size()
        self.tile = _TILE * math.ceil(operands.kv_len / (_TILE * _MOST_TILES))
        self.total = self.most = math.ceil(operands.kv_len / self.tile)
        self.is_count_known = False
        if options.left is not None and options.right is not None and operands.spans is None:
            reach = max(options.left + options.right + min(self.rows, operands.q_len), 1)
            self.most = min(math.ceil((reach - 1) / self.tile) + 1, self.total)
            self.is_count_known = self.most <= 2 * _LEAST_TILES
        some = classify_tiles(operands, options, self.rows, self.tile).some
        self._some = loop.split_heads(some).any(-3)
        self._counts = _greatest_over_rows(self._some.sum(-1, dtype=jnp.int32))

    @staticmethod
    def pays(loop: BlockLoop) -> bool:
        operands = loop.operands
        hiding = (operands.kv_lengths, operands.spans, operands.segment_ids, operands.window)
        hides = loop.options.has_band or operands.has_any_mask or any(x is not None for x in hiding)
        # Types that name a mesh's axes give no rule for a gather.
        is_plain = operands.is_static and not jax.sharding.get_abstract_mesh().explicit_axes
        return hides and is_plain and operands.kv_len >= 2 * _LEAST_TILES * _TILE

    def share(self) -> Array:
        return self._counts.astype(jnp.float32).mean() / self.total

    def count(self, block: Block) -> Array:
        return self._of(block, self._counts, 0)

    def order(self, block: Block) -> Array:
        """All tiles, the visible ones first."""
        return jnp.argsort(~self._of(block, self._some, -2), stable=True).astype(jnp.int32)

    def positions(self, tiles: Array) -> Array:
        first = jnp.repeat(tiles * self.tile, self.tile, -1)
        return first + lax.broadcasted_iota(jnp.int32, first.shape, first.ndim - 1) % self.tile

    def widths(self) -> list[int]:
        """The counts of tiles that a whole softmax is compiled for."""
        if self.is_count_known:
            return [self.most]
        steps = min(math.ceil(math.log2(self.most / _LEAST_TILES)) + 1, _MOST_WIDTHS)
        return [*map(round, np.geomspace(_LEAST_TILES, self.most, steps)[:-1].tolist()), self.most]

    def chunk(self) -> int:
        """The count of tiles for a loop to take at a time."""
        return self.most if self.is_count_known else max(self.most // 32, _LEAST_TILES)

    def _of(self, block: Block, x: Array, axis: int) -> Array:
        return lax.dynamic_index_in_dim(x, block.position[0, 0] // self.rows, axis % x.ndim, False)


@custom_vmap
def _greatest_over_rows(counts: Array) -> Array:
    """Mapped ones too: a choice that differed along them would run every branch."""
    return counts.max(tuple(range(counts.ndim - 1)))


_greatest_over_rows.def_vmap(lambda _size, _is_mapped, counts: (_greatest_over_rows(counts), False))
