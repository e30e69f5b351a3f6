"""Which blocks of queries and keys each rank computes, and how the keys travel.

A schedule serves both directions. It sees pytrees whose leaves have tokens on axis -3: what the
queries need, what the keys need, and a total for each. The keys' total is `None` in the forward.
Every rank runs the same program, with no branch: a block that does not apply gets no keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import FAR, Options
from jax_fattn._transforms.dealing import (
    Stripes,
    Zigzag,
    is_even_in_place,
    joined,
    picked,
    sent,
    tokens_of,
)

Totals = tuple[Any, Any]  # For the queries, and for the keys.


class Share(NamedTuple):
    """Of one side. Ids are [*B, tokens, 1, 1], and one more than they were given: 0 is padding."""

    arrays: Any
    ids: Array | None


class Limits(NamedTuple):
    """What hides keys in a block, beside the ids."""

    options: Options
    kv_length: Array | None = None
    ranges: Array | None = None  # [T, 2]


class Pass(NamedTuple):
    block: Callable[[Share, Share, Limits], Totals]  # Of queries and keys.
    combine: Callable[[Any, Any], Any]  # Joins two totals of the queries. Those of keys add up.


def sweep(direction: Pass, queries: Share, keys: Share, options: Options, axis: Any) -> Totals:
    """Covers every visible pair. Each rank gets the totals of its own tokens."""
    ranks, tokens, has_ids = lax.axis_size(axis), _length(queries), keys.ids is not None
    left = None if options.left is None or options.left >= ranks * tokens - 1 else options.left
    right = (
        None
        if options.right is None or options.right >= ranks * _length(keys) - 1
        else options.right
    )
    options = options.replace(left=left, right=right)
    if ranks == 1:
        return direction.block(queries, keys, Limits(options))
    if not options.has_band and not has_ids:
        return _all_blocks(direction, queries, keys, options, axis)
    if tokens != _length(keys) or min(left or 0, right or 0) < 0:
        return _striped(direction, queries, keys, options, axis)
    if has_ids and not is_even_in_place(options, has_ids, tokens):
        return _striped(direction, queries, keys, options, axis)
    if (left, right) == (None, 0) and tokens > 1:
        return _causal(direction, queries, keys, options, axis)
    return _window(direction, queries, keys, options, axis)


def _length(tree: Any) -> int:
    return jax.tree.leaves(tree)[0].shape[-3]


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _rotate(tree: Any, axis: Any, by: int = 1) -> Any:
    ranks = lax.axis_size(axis)
    return sent(tree, axis, [(rank, (rank + by) % ranks) for rank in range(ranks)])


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
        part, key_part = direction.block(queries, keys, Limits(options))
        return direction.combine(total, part), key_part

    return _go_round(visit, keys, direction.block(queries, keys, Limits(options)), axis)


def _causal(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    """With zigzag chunks, every rank has two full blocks to compute with each other rank."""
    zigzag, rank = Zigzag(axis, _length(queries)), lax.axis_index(axis)
    (early, late), keys = zigzag.deal_apart(queries), zigzag.deal_apart(keys)
    unmasked = options.replace(right=None)

    def visit(totals: Any, keys: Any, source: Array) -> Totals:
        far, far_keys = direction.block(
            late, keys[0], Limits(unmasked, zigzag.key_length(source, 0))
        )
        totals = (totals[0], direction.combine(totals[1], far))
        # Early chunks rise with the rank, and late ones fall.
        is_late = source > rank
        near_queries, its_keys = picked(is_late, (late, keys[1]), (early, keys[0]))
        near, near_keys = direction.block(
            near_queries, its_keys, Limits(unmasked, zigzag.key_length(source, is_late))
        )
        total = direction.combine(picked(is_late, totals[1], totals[0]), near)
        nothing = jax.tree.map(jnp.zeros_like, near_keys)
        return picked(
            is_late,
            ((totals[0], total), (far_keys, near_keys)),
            ((total, totals[1]), (_add(far_keys, near_keys), nothing)),
        )

    first, second = (
        direction.block(x, keys[i], Limits(options)) for i, x in enumerate((early, late))
    )
    across = direction.block(late, keys[0], Limits(unmasked, zigzag.key_length(rank, 0)))
    own = (
        (first[0], direction.combine(second[0], across[0])),
        (_add(first[1], across[1]), second[1]),
    )
    query_total, key_total = _go_round(visit, keys, own, axis)
    return zigzag.collect_apart(query_total), zigzag.collect_apart(key_total)


def _window(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    """Tokens stay where they are. A rank fetches just the keys that its window reaches."""
    ranks, rank, size = lax.axis_size(axis), lax.axis_index(axis), _length(queries)
    query_total, key_total = direction.block(queries, keys, Limits(options))

    def update(total: Any, start: int, part: Any, combine: Callable[[Any, Any], Any]) -> Any:
        stop = start + count
        own = combine(tokens_of(total, start, stop), part)
        return joined(tokens_of(total, 0, start), own, tokens_of(total, stop, size))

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
                tokens_of(queries, q_start, q_start + count),
                _rotate(tokens_of(keys, k_start, k_start + count), axis, sign * distance),
                Limits(
                    options.replace(**band),
                    jnp.where((source >= 0) & (source < ranks), count, 0).astype(jnp.int32),
                ),
            )
            query_total = update(query_total, q_start, part, direction.combine)
            key_total = update(key_total, k_start, _rotate(key_part, axis, -sign * distance), _add)
    return query_total, key_total


def _striped(direction: Pass, queries: Share, keys: Share, options: Options, axis: Any) -> Totals:
    """With both sides in stripes, each step has a like sample of every document and of any band."""
    of_queries, of_keys = (Stripes(axis, _length(x)) for x in (queries, keys))
    if keys.ids is None and of_keys.padded != of_keys.tokens:  # Only ids can hide that padding.
        queries, keys = (
            x._replace(ids=jnp.ones_like(jax.tree.leaves(x)[0][..., :1, :1], jnp.int32))
            for x in (queries, keys)
        )
    queries, keys, position = of_queries.deal(queries), of_keys.deal(keys), of_queries.positions()
    start = position - (FAR if options.left is None else min(options.left, FAR))
    end = position + 1 + (FAR if options.right is None else min(options.right, FAR))
    bounds = jnp.stack([start, jnp.where(position < 0, 0, end)], -1)

    def block(keys: Share, source: Array) -> Totals:
        ranges = of_keys.count_before(source, bounds) if options.has_band else None
        return direction.block(
            queries, keys, Limits(options.replace(left=None, right=None), ranges=ranges)
        )

    def visit(total: Any, keys: Share, source: Array) -> Totals:
        part, key_part = block(keys, source)
        return direction.combine(total, part), key_part

    query_total, key_total = _go_round(visit, keys, block(keys, lax.axis_index(axis)), axis)
    return of_queries.collect(query_total), of_keys.collect(key_total)
