"""Lists of keys for a problem, and what they mean for the reference."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class KeyLists:
    count: int
    size: int = 1  # A block has so many keys.
    by_head: bool = False
    weights: bool = True  # The call returns its key weights.

    def draw(
        self, rng: np.random.Generator, tokens: tuple[int, ...], kv_heads: int, kv_len: int
    ) -> np.ndarray:
        """Some indices repeat or name nothing, some lists end early, and most name one block."""
        blocks, shape = -(-kv_len // self.size), (*tokens, *[kv_heads] * self.by_head, self.count)
        indices = rng.integers(0, blocks, shape)
        indices[..., :1] = blocks // 3
        nowhere = rng.choice(
            [-1, -(2**31), blocks, 2**31 - 1, 2**32 // self.size % 2**31 or -7], shape
        )
        indices = np.where(
            rng.random(shape) < 0.1 * (rng.random((*shape[:-1], 1)) < 0.5), nowhere, indices
        )
        ends = rng.integers(-self.count // 4, 3 * self.count, (*shape[:-1], 1))
        return np.where(np.arange(self.count) < ends, indices, -1).astype(np.int32)

    def arguments(self) -> dict[str, Any]:
        return {"key_block_size": self.size, "return_key_weights": self.weights}

    def _places(self, indices: np.ndarray, blocks: int) -> np.ndarray:
        """[*B, K, T, count]. Whatever names nothing gets the place after the last block."""
        indices = (indices if self.by_head else indices[..., None, :]).swapaxes(-3, -2)
        return np.where((indices >= 0) & (indices < blocks), indices, blocks)

    def counts(self, indices: np.ndarray, q_heads: int, kv_len: int) -> np.ndarray:
        """How often each query names each key, [*B, N or 1, T, S]."""
        places = self._places(indices, blocks := -(-kv_len // self.size))
        counts = np.zeros((*places.shape[:-1], blocks + 1), np.float32)
        np.add.at(counts, (*np.indices(places.shape, sparse=True)[:-1], places), 1)
        by_key = counts[..., np.arange(kv_len) // self.size]
        return by_key.repeat(q_heads // counts.shape[-3], -3) if self.by_head else by_key

    def weights_of(self, indices: np.ndarray, probs: Any) -> np.ndarray:
        """`probs` are those of a key that is named once, [*B, N, T, S]."""
        *batch, _, q_len, kv_len = probs.shape
        places = self._places(indices, -(-kv_len // self.size))
        by_list = np.reshape(probs, (*batch, places.shape[-3], -1, q_len, kv_len)).sum(-3)
        by_block = np.add.reduceat(by_list, np.arange(0, kv_len, self.size), -1)
        by_block = np.concatenate([by_block, np.zeros_like(by_block[..., :1])], -1)
        return np.take_along_axis(by_block, places, -1).swapaxes(-3, -2).reshape(indices.shape)
