"""Deals a sequence's tokens out anew among the ranks, so that each gets as much work.

Trees have tokens on axis -3. A rank's share is padded where it does not divide into chunks, and
padding has the position -1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import Options, resize

# The backward's tile of keys. With 256, ranks differ by up to 28% on documents of 1,000 tokens.
_CHUNK_TOKENS = 128


def is_even_in_place(options: Options, has_ids: bool, tokens: int) -> bool:
    """Whether queries see about equally many keys, or all see few beside a share of `tokens`."""
    if options.left is not None and options.right is not None:
        return 4 * (options.left + options.right) <= tokens
    return not options.has_band and not has_ids


def ids_to_deal(ids: Array | None) -> Array | None:
    """[*B, tokens, 1, 1], and one more, so that the zeros that pad a share read as padding."""
    return None if ids is None else ids[..., None, None] + 1


def dealt_ids(ids: Array | None) -> Array | None:
    return None if ids is None else ids[..., 0, 0] - 1


def tokens_of(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[..., start:stop, :, :], tree)


def joined(*trees: Any) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, -3), *trees)


def picked(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def sent(tree: Any, axis: Any, pairs: list[tuple[int, int]]) -> Any:
    return jax.tree.map(lambda x: lax.ppermute(x, axis, pairs), tree)


class InPlace:
    """Leaves each rank its own."""

    def __init__(self, axis: Any, tokens: int):
        self.axis, self.tokens = axis, tokens

    def deal(self, tree: Any) -> Any:
        return tree

    def collect(self, tree: Any) -> Any:
        return tree

    def starts(self) -> Array | None:
        """The starts of this rank's chunks, if they are few and have no padding."""
        return (lax.axis_index(self.axis) * self.tokens)[None]

    def positions(self) -> Array:
        return self.positions_on(lax.axis_index(self.axis))

    def positions_on(self, rank: Array) -> Array:
        return rank * self.tokens + jnp.arange(self.tokens, dtype=jnp.int32)


class Zigzag(InPlace):
    """Cuts the sequence into two chunks for each rank, and gives rank r the r-th from each end.

    That evens out a causal mask exactly. An odd share's second chunk ends in padding.
    """

    def __init__(self, axis: Any, tokens: int):
        super().__init__(axis, tokens)
        ranks, self.chunk = lax.axis_size(axis), -(-tokens // 2)
        self._is_even = lax.axis_index(axis) % 2 == 0
        self._routes = [
            [(r, min(2 * r + half, 2 * ranks - 1 - 2 * r - half)) for r in range(ranks)]
            for half in (0, 1)
        ]

    def deal_apart(self, tree: Any) -> tuple[Any, Any]:
        """This rank's early and late chunk."""
        tree = jax.tree.map(lambda x: resize(x, -3, 2 * self.chunk), tree)
        even = sent(tokens_of(tree, 0, self.chunk), self.axis, self._routes[0])
        odd = sent(tokens_of(tree, self.chunk, 2 * self.chunk), self.axis, self._routes[1])
        return self._swap_on_odd_ranks(even, odd)

    def collect_apart(self, chunks: tuple[Any, Any]) -> Any:
        pairs = zip(self._swap_on_odd_ranks(*chunks), self._routes, strict=True)
        halves = [sent(x, self.axis, [pair[::-1] for pair in route]) for x, route in pairs]
        return tokens_of(joined(*halves), 0, self.tokens)

    def deal(self, tree: Any) -> Any:
        return joined(*self.deal_apart(tree))

    def collect(self, tree: Any) -> Any:
        halves = tokens_of(tree, 0, self.chunk), tokens_of(tree, self.chunk, 2 * self.chunk)
        return self.collect_apart(halves)

    def key_length(self, rank: Array, is_late: Any) -> Array | None:
        return self.chunk - (rank + is_late) % 2 if self.tokens % 2 else None

    def starts(self) -> Array | None:
        return None if self.tokens % 2 else self._numbers(lax.axis_index(self.axis)) * self.chunk

    def positions_on(self, rank: Array) -> Array:
        owner, half = jnp.divmod(self._numbers(rank)[:, None], 2)
        place = half * self.chunk + jnp.arange(self.chunk, dtype=jnp.int32)[None]
        return jnp.where(place < self.tokens, owner * self.tokens + place, -1).ravel()

    def _numbers(self, rank: Array) -> Array:
        return jnp.stack([rank, 2 * lax.axis_size(self.axis) - 1 - rank])

    def _swap_on_odd_ranks(self, a: Any, b: Any) -> tuple[Any, Any]:
        return picked(self._is_even, (a, b), (b, a))


class Stripes(InPlace):
    """Deals small chunks to the ranks in turn, forth and back. That evens out any documents."""

    def __init__(self, axis: Any, tokens: int):
        super().__init__(axis, tokens)
        self._ranks = lax.axis_size(axis)
        self._chunk = min(-(-tokens // (2 * self._ranks)), _CHUNK_TOKENS)
        self._rounds = 2 * -(-tokens // (2 * self._ranks * self._chunk))  # In one share.
        self.padded = self._rounds * self._ranks * self._chunk

    def deal(self, tree: Any) -> Any:
        def of_leaf(x: Array) -> Array:
            x = resize(x, -3, self.padded)
            x = x.reshape(*x.shape[:-3], -1, 2, self._ranks, self._chunk, *x.shape[-2:])
            x = jnp.moveaxis(self._turned(x), -4, -6)
            return lax.collapse(self._exchanged(x), -6, -2)

        return jax.tree.map(of_leaf, tree)

    def collect(self, tree: Any) -> Any:
        def of_leaf(x: Array) -> Array:
            x = x.reshape(*x.shape[:-3], self._ranks, -1, 2, self._chunk, *x.shape[-2:])
            x = self._turned(jnp.moveaxis(self._exchanged(x), -6, -4))
            return resize(lax.collapse(x, -6, -2), -3, self.tokens)

        return jax.tree.map(of_leaf, tree)

    def starts(self) -> None:
        return None

    def positions_on(self, rank: Array) -> Array:
        index = jnp.arange(self.padded, dtype=jnp.int32)
        owner, inside = jnp.divmod(index, self._rounds * self._chunk)
        turn, in_chunk = jnp.divmod(inside, self._chunk)
        place = self._start_of(turn, rank) + in_chunk
        return jnp.where(place < self.tokens, owner * self.tokens + place, -1)

    def count_before(self, rank: Array, position: Array) -> Array:
        """How many of those that `rank` was dealt, padding included, come before a position."""
        owner, place = jnp.divmod(position.clip(0, self._ranks * self.tokens), self.tokens)
        turn = place // (self._ranks * self._chunk)
        in_chunk = (place - self._start_of(turn, rank)).clip(0, self._chunk)
        return (owner * self._rounds + turn) * self._chunk + in_chunk

    def _start_of(self, turn: Array, rank: Array) -> Array:
        """The start, in its owner's share, of the chunk that a rank gets in a round."""
        seat = jnp.where(turn % 2 == 0, rank, self._ranks - 1 - rank)
        return (turn * self._ranks + seat) * self._chunk

    def _turned(self, x: Array) -> Array:
        """Turns [..., 2, ranks, chunk, ., .]: every second round goes back."""
        forth, back = jnp.split(x, 2, -5)
        return jnp.concatenate([forth, jnp.flip(back, -4)], -5)

    def _exchanged(self, x: Array) -> Array:
        return lax.all_to_all(x, self.axis, x.ndim - 6, x.ndim - 6, tiled=True)
