"""The lists of keys that a workload's queries choose."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class Lists:
    count: int
    size: int = 1  # A block has so many keys. Each key/value head has its own lists of blocks.
    common: int = 0  # Every list names so many of the first keys or blocks.
    weights: bool = False

    @property
    def description(self) -> str:
        what = "keys" if self.size == 1 else f"blocks of {self.size}"
        common = f", {self.common} of them in every list" * bool(self.common)
        return f"lists of {self.count:,} {what}{common}{', key weights' * self.weights}"

    def indices(self, rows: int, queries: int, keys: int, kv_heads: int, causal: bool) -> Array:
        """They are uniform and ascending. A causal list has its own block, and may end in -1."""
        blocks = -(-keys // self.size)

        def of_query(query: Array) -> Array:
            block, own = jnp.arange(blocks), query // self.size
            liking = jax.random.uniform(jax.random.key(query), (rows, kv_heads, blocks))
            liking = jnp.where((block < self.common) | (causal & (block == own)), 2, liking)
            liking, chosen = jax.lax.top_k(
                jnp.where(causal & (block > own), -1, liking), self.count
            )
            ascending = jnp.where(liking < 0, blocks, chosen).sort()
            return jnp.where(ascending == blocks, -1, ascending)

        return jax.lax.map(of_query, jnp.arange(queries), batch_size=1024).swapaxes(0, 1)

    def pairs(self, queries: int, causal: bool) -> int:
        """Those that a head of one row sees."""
        if not causal:
            return queries * self.count * self.size
        earlier = self.count - 1
        return sum(
            min(i // self.size, earlier) * self.size + i % self.size + 1 for i in range(queries)
        )
