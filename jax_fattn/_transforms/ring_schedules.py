"""Which blocks of queries and keys each rank computes, and how the keys travel.

A schedule serves both directions. It sees pytrees whose leaves have tokens on axis -3: what the
queries need, what the keys need, and a total for each. The keys' total is `None` in the forward.
Every rank runs the same program, with no branch: a block that does not apply gets no keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._problem import FAR, Options
from jax_fattn._transforms.dealing import (
    InPlace,
    Stripes,
    Zigzag,
    is_even_in_place,
    joined,
    picked,
    sent,
    tokens_of,
)

Totals = tuple[Any, Any]  # One is for the queries, and one for the keys.


class Share(NamedTuple):
    """A rank's share of one side. Ids are in the form of `ids_to_deal`."""

    arrays: Any
    ids: Array | None


class Limits(NamedTuple):
    """What hides keys in a block, beside the ids."""

    options: Options
    kv_length: Array | None = None
    ranges: Array | None = None  # [T, 2]
    # These are of its queries and its keys in the whole sequence, if the pass asks for them.
    positions: tuple[Array | None, Array | None] = None, None


class Kept(NamedTuple):
    """A part of the queries' total that has no tokens, and stays on its rank."""

    tree: Any


class Pass(NamedTuple):
    block: Callable[[Share, Share, Limits], Totals]  # It takes queries and keys.
    combine: Callable[[Any, Any], Any]  # Joins two totals of the queries. Those of keys add up.
    asks_positions: bool = False
    hides_by_position: bool = False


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
    if not options.has_band and not has_ids and not direction.hides_by_position:
        return _all_blocks(direction, queries, keys, options, axis)
    if direction.asks_positions or tokens != _length(keys) or min(left or 0, right or 0) < 0:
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


def _pass_on(tree: Any, axis: Any) -> Any:
    """Passes arrays to the next rank as one, since XLA keeps only one collective under way."""
    leaves, structure = jax.tree.flatten(tree)
    if not leaves:
        return tree
    narrowest = min((x.dtype for x in leaves), key=lambda dtype: dtype.itemsize)
    # Whole numbers, since XLA may change the bits of what reads as a NaN.
    carrier = narrowest if len({x.dtype for x in leaves}) == 1 else f"u{narrowest.itemsize}"
    parts = [x if x.dtype == carrier else x.view(carrier) for x in leaves]
    arrived = jnp.split(
        _rotate(jnp.concatenate(parts, -1), axis), np.cumsum([x.shape[-1] for x in parts[:-1]]), -1
    )
    pairs = zip(arrived, leaves, strict=True)
    return jax.tree.unflatten(
        structure, (x if x.dtype == y.dtype else x.view(y.dtype) for x, y in pairs)
    )


def _go_round(
    visit: Callable[[Any, Any, Array], Totals], keys: Any, own_totals: Totals, axis: Any
) -> Totals:
    """Calls `visit(query_total, keys, their_rank)` for each other rank's keys.

    A step has one transfer, which needs no result of the kernels beside it, so the two overlap.
    """
    ranks, rank = lax.axis_size(axis), lax.axis_index(axis)

    def step(carry: Any, distance: Any, is_last: bool = False) -> tuple[Any, None]:
        keys, (query_total, key_total) = carry
        next_keys, key_total = _pass_on((None if is_last else keys, key_total), axis)
        query_total, key_part = visit(query_total, keys, (rank - distance) % ranks)
        return (next_keys, (query_total, _add(key_total, key_part))), None

    carry = (_pass_on(keys, axis), own_totals)
    if ranks > 2:
        carry, _ = lax.scan(step, carry, jnp.arange(1, ranks - 1, dtype=jnp.int32))
    (_, (query_total, key_total)), _ = step(carry, ranks - 1, is_last=True)
    return query_total, _pass_on(key_total, axis)


def _all_blocks(direction: Pass, queries: Any, keys: Any, options: Options, axis: Any) -> Totals:
    of_queries, of_keys = (InPlace(axis, _length(x)) for x in (queries, keys))

    def block(keys: Any, source: Array) -> Totals:
        positions = of_queries.positions(), of_keys.positions_on(source)
        return direction.block(queries, keys, Limits(options, positions=positions))

    def visit(total: Any, keys: Any, source: Array) -> Totals:
        part, key_part = block(keys, source)
        return direction.combine(total, part), key_part

    return _go_round(visit, keys, block(keys, lax.axis_index(axis)), axis)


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


def _with_ids(share: Share, positions: Array) -> Share:
    shape = (*jax.tree.leaves(share)[0].shape[:-2], 1, 1)
    return share._replace(ids=jnp.broadcast_to(jnp.int32(positions >= 0)[:, None, None], shape))


def _striped(direction: Pass, queries: Share, keys: Share, options: Options, axis: Any) -> Totals:
    """With both sides in stripes, each step has a like sample of every document and of any band."""
    of_queries, of_keys = (Stripes(axis, _length(x)) for x in (queries, keys))
    queries, keys, position = of_queries.deal(queries), of_keys.deal(keys), of_queries.positions()
    if keys.ids is None and of_keys.padded != of_keys.tokens:  # Only ids can hide that padding.
        queries, keys = _with_ids(queries, position), _with_ids(keys, of_keys.positions())
    start = position - (FAR if options.left is None else min(options.left, FAR))
    end = position + 1 + (FAR if options.right is None else min(options.right, FAR))
    bounds = jnp.stack([start, jnp.where(position < 0, 0, end)], -1)

    all_ids = None if keys.ids is None else lax.all_gather(keys.ids, axis)

    def block(arrays: Any, source: Array) -> Totals:
        keys = Share(arrays, None if all_ids is None else all_ids[source])
        ranges = of_keys.count_before(source, bounds) if options.has_band else None
        unbanded, positions = (
            options.replace(left=None, right=None),
            (position, of_keys.positions_on(source)),
        )
        return direction.block(queries, keys, Limits(unbanded, None, ranges, positions))

    def visit(total: Any, arrays: Any, source: Array) -> Totals:
        part, key_part = block(arrays, source)
        return direction.combine(total, part), key_part

    own = block(keys.arrays, lax.axis_index(axis))
    query_total, key_total = _go_round(visit, keys.arrays, own, axis)
    query_total = jax.tree.map(
        lambda x: x if isinstance(x, Kept) else of_queries.collect(x),
        query_total,
        is_leaf=lambda x: isinstance(x, Kept),
    )
    return query_total, of_keys.collect(key_total)
