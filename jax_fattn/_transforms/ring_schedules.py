"""Which blocks of queries and keys each rank computes, and how the keys travel.

A schedule serves both directions. It sees pytrees whose leaves have tokens on axis -3: what the
queries need, what the keys need, and a total for each. The keys' total is `None` in the forward.
Every rank runs the same program, with no branch: a block that does not apply gets no keys.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import Options

Totals = tuple[Any, Any]  # For the queries, and for the keys.


class Pass(NamedTuple):
    block: Callable[[Any, Any, Options, Array | None], Totals]  # Queries, keys, band, key length.
    combine: Callable[[Any, Any], Any]  # Joins two totals of the queries. Those of keys add up.


def sweep(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    """Covers every visible pair. Each rank gets the totals of its own tokens."""
    ranks = lax.axis_size(axis)
    farthest = ranks * _length(queries) - 1
    left, right = (None if n is None or n >= farthest else n for n in (options.left, options.right))
    options = options.replace(left=left, right=right)
    if ranks == 1:
        return direction.block(queries, keys, options, None)
    if not options.has_band:
        return _all_blocks(direction, queries, keys, options, axis)
    if (left, right) == (None, 0) and _length(queries) > 1:
        return _causal(direction, queries, keys, options, axis)
    return _window(direction, queries, keys, options, axis)


def _length(tree: Any) -> int:
    return jax.tree.leaves(tree)[0].shape[-3]


def _tokens(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[..., start:stop, :, :], tree)


def _join(*trees: Any) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, -3), *trees)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _pick(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), a, b)


def _send(tree: Any, axis: Any, pairs: list[tuple[int, int]]) -> Any:
    return jax.tree.map(lambda x: lax.ppermute(x, axis, pairs), tree)


def _rotate(tree: Any, axis: Any, by: int = 1) -> Any:
    ranks = lax.axis_size(axis)
    return _send(tree, axis, [(rank, (rank + by) % ranks) for rank in range(ranks)])


def _go_round(
    visit: Callable[[Any, Any, Array], Totals], keys: Any, own_totals: Totals, axis: Any
) -> Totals:
    """Calls `visit(query_total, keys, their_rank)` for each other rank's keys.

    No transfer needs the result of the kernels beside it, so the two can overlap.
    """
    ranks, rank = lax.axis_size(axis), lax.axis_index(axis)

    def step(distance: Any, keys: Any, totals: Totals) -> Totals:
        query_total, key_part = visit(totals[0], keys, (rank - distance) % ranks)
        return query_total, _add(_rotate(totals[1], axis), key_part)

    def step_and_pass_on(carry: Any, distance: Array) -> tuple[Any, None]:
        return (_rotate(carry[0], axis), step(distance, *carry)), None

    carry = (_rotate(keys, axis), own_totals)
    if ranks > 2:
        carry, _ = lax.scan(step_and_pass_on, carry, jnp.arange(1, ranks - 1, dtype=jnp.int32))
    query_total, key_total = step(ranks - 1, *carry)
    return query_total, _rotate(key_total, axis)


def _all_blocks(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    def visit(total: Any, keys: Any, _: Array) -> Totals:
        part, key_part = direction.block(queries, keys, options, None)
        return direction.combine(total, part), key_part

    return _go_round(visit, keys, direction.block(queries, keys, options, None), axis)


class _Zigzag:
    """Cuts the sequence into two chunks for each rank, and gives rank r the r-th from each end.

    An odd share is padded, so every second chunk then ends in a token that is no key.
    """

    def __init__(self, axis: Any, tokens: int):
        self.axis, self.tokens, self.chunk = axis, tokens, -(-tokens // 2)
        ranks = lax.axis_size(axis)
        self._is_even = lax.axis_index(axis) % 2 == 0
        self._routes = [
            [(r, min(2 * r + half, 2 * ranks - 1 - 2 * r - half)) for r in range(ranks)]
            for half in (0, 1)
        ]

    def deal(self, tree: Any) -> tuple[Any, Any]:
        """This rank's early and late chunk."""
        if self.tokens % 2:
            tree = _join(tree, jax.tree.map(jnp.zeros_like, _tokens(tree, 0, 1)))
        even = _send(_tokens(tree, 0, self.chunk), self.axis, self._routes[0])
        odd = _send(_tokens(tree, self.chunk, 2 * self.chunk), self.axis, self._routes[1])
        return self._swap_on_odd_ranks(even, odd)

    def collect(self, chunks: tuple[Any, Any]) -> Any:
        pairs = zip(self._swap_on_odd_ranks(*chunks), self._routes, strict=True)
        halves = [_send(x, self.axis, [pair[::-1] for pair in route]) for x, route in pairs]
        return _tokens(_join(*halves), 0, self.tokens)

    def key_length(self, rank: Array, is_late: Any) -> Array | None:
        return self.chunk - (rank + is_late) % 2 if self.tokens % 2 else None

    def _swap_on_odd_ranks(self, a: Any, b: Any) -> tuple[Any, Any]:
        return _pick(self._is_even, (a, b), (b, a))


def _causal(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    """With zigzag chunks, every rank has two full blocks to compute with each other rank."""
    zigzag, rank = _Zigzag(axis, _length(queries)), lax.axis_index(axis)
    (early, late), keys = zigzag.deal(queries), zigzag.deal(keys)
    unmasked = options.replace(right=None)

    def visit(totals: Any, keys: Any, source: Array) -> Totals:
        far, far_keys = direction.block(late, keys[0], unmasked, zigzag.key_length(source, 0))
        totals = (totals[0], direction.combine(totals[1], far))
        # Early chunks rise with the rank, and late ones fall.
        is_late = source > rank
        near_queries, its_keys = _pick(is_late, (late, keys[1]), (early, keys[0]))
        near, near_keys = direction.block(
            near_queries, its_keys, unmasked, zigzag.key_length(source, is_late)
        )
        joined = direction.combine(_pick(is_late, totals[1], totals[0]), near)
        nothing = jax.tree.map(jnp.zeros_like, near_keys)
        return _pick(
            is_late,
            ((totals[0], joined), (far_keys, near_keys)),
            ((joined, totals[1]), (_add(far_keys, near_keys), nothing)),
        )

    first, second = (
        direction.block(x, keys[i], options, None) for i, x in enumerate((early, late))
    )
    across = direction.block(late, keys[0], unmasked, zigzag.key_length(rank, 0))
    own = (
        (first[0], direction.combine(second[0], across[0])),
        (_add(first[1], across[1]), second[1]),
    )
    query_total, key_total = _go_round(visit, keys, own, axis)
    return zigzag.collect(query_total), zigzag.collect(key_total)


def _window(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    """Tokens stay where they are. A rank fetches just the keys that its window reaches."""
    ranks, rank, size = lax.axis_size(axis), lax.axis_index(axis), _length(queries)
    query_total, key_total = direction.block(queries, keys, options, None)

    def update(total: Any, start: int, part: Any, combine: Callable[[Any, Any], Any]) -> Any:
        stop = start + count
        joined = combine(_tokens(total, start, stop), part)
        return _join(_tokens(total, 0, start), joined, _tokens(total, stop, size))

    for side, reach, sign in (("left", options.left, 1), ("right", options.right, -1)):
        for distance in range(1, ranks):
            # The window, measured from the block's own diagonal.
            spare = size if reach is None else reach - distance * size
            if (count := size + min(spare, 0)) <= 0:
                break
            # A window that misses the diagonal covers a corner, which is cut out.
            q_start, k_start = (0, size - count)[::sign]
            band = {"left": None, "right": None, side: max(spare, 0) if spare < size - 1 else None}
            source = rank - sign * distance
            part, key_part = direction.block(
                _tokens(queries, q_start, q_start + count),
                _rotate(_tokens(keys, k_start, k_start + count), axis, sign * distance),
                options.replace(**band),
                jnp.where((source >= 0) & (source < ranks), count, 0).astype(jnp.int32),
            )
            query_total = update(query_total, q_start, part, direction.combine)
            key_total = update(key_total, k_start, _rotate(key_part, axis, -sign * distance), _add)
    return query_total, key_total
