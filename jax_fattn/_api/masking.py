"""Checks the arguments that say which keys a query sees in less memory than a mask takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fattn._api import arguments, pitfalls
from jax_fattn._problem import FAR, Operands, Options
from jax_fattn._problem.mask_forms import index_along, ranges_within
from jax_fattn._problem.visibility import aligned_window, clamped_lengths

_MOST_RANGES = 4


def with_ids(operands: Operands, query_ids: Any, key_ids: Any) -> Operands:
    batch, q_len, kv_len = operands.batch, operands.q_len, operands.kv_len
    if query_ids is None:
        if key_ids is not None:
            raise ValueError("kv_segment_ids needs segment_ids, which are then the queries' ids.")
        return operands
    if key_ids is None and q_len != kv_len:
        raise ValueError(
            f"segment_ids needs as many queries as keys, but there are {q_len} and {kv_len}. "
            "Give the keys ids of their own, as kv_segment_ids."
        )
    ids = _ids("segment_ids", query_ids, (*batch, q_len))
    if key_ids is not None:
        ids, key_ids = _narrowed_together(ids, _ids("kv_segment_ids", key_ids, (*batch, kv_len)))
        return operands._replace(
            segment_ids=arguments.broadcast(ids, (*batch, q_len)),
            kv_segment_ids=arguments.broadcast(key_ids, (*batch, kv_len)),
        )
    ids = arguments.broadcast(arguments.narrow_ids(ids), (*batch, q_len))
    if q_len != 1:
        return operands._replace(segment_ids=ids)
    # The id of a lone token only says whether it is padding.
    given = 1 if operands.q_lengths is None else operands.q_lengths
    return operands._replace(q_lengths=jnp.where(ids[..., 0] < 0, 0, given).astype(jnp.int32))


def _ids(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    x = arguments.integers(name, x)
    if x.shape[-1:] != shape[-1:]:
        raise ValueError(f"{name} has shape {x.shape}, but must be [*batch, tokens] = {shape}.")
    return arguments.fit_rank(name, x, shape, "[*batch, tokens]")


def _narrowed_together(*sides: Any) -> list[Array]:
    """Equal ids stay equal, and others stay apart."""

    def fits(x: Any) -> bool:
        is_known_to = isinstance(x, np.ndarray) and np.array_equal(x, x.astype(np.int32))
        return is_known_to or np.can_cast(x.dtype, np.int32)

    if all(map(fits, sides)) or not all(x.size for x in sides):
        return [jnp.asarray(x.astype(np.int32)) for x in sides]
    xp: Any = np if all(isinstance(x, np.ndarray) for x in sides) else jnp
    common = np.promote_types(*(x.dtype for x in sides))
    if common.kind == "f" or (xp is jnp and jax.dtypes.canonicalize_dtype(common) != common):
        raise TypeError(
            f"segment_ids is {sides[0].dtype} and kv_segment_ids is {sides[1].dtype}. Cast both to "
            "one dtype."
        )
    sides = tuple(x.astype(common) for x in sides)
    # Adding this gives both sides one batch, and one sharding of it.
    zero = 0 * sides[0][..., :1] + 0 * sides[1][..., :1]
    both = xp.concatenate([x + zero for x in sides], -1)
    return jnp.split(arguments.narrow_ids(both), [sides[0].shape[-1]], -1)


def with_key_ranges(operands: Operands, ranges: Any) -> Operands:
    if ranges is None:
        return operands
    are_pairs = isinstance(ranges, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in ranges
    )
    if not are_pairs:
        raise TypeError(
            f"key_ranges must be a list of pairs, but is {ranges!r:.60}. For one range, pass "
            "[(start, end)]."
        )
    if not 1 <= len(ranges) <= _MOST_RANGES:
        raise ValueError(
            f"key_ranges takes 1 to {_MOST_RANGES} pairs, but has {len(ranges)}. For more, use "
            "block_mask or mask."
        )
    shape, bounds = (*operands.batch, operands.q_len), []
    for index, pair in enumerate(ranges):
        for side, x in enumerate(pair):
            name = f"key_ranges[{index}][{side}]"
            x = arguments.integers(name, max(-1, min(x, 2**31)) if type(x) is int else x)
            pitfalls.check_per_query(name, x.shape, shape)
            x = arguments.fit_rank(name, x, shape, "[*batch, queries]")
            bounds.append(arguments.saturate_to_int32(x)[..., None, :, None])
    return _with_bounds(operands, bounds)


def _with_bounds(operands: Operands, bounds: list[Any]) -> Operands:
    """The bounds are starts and ends in turn, each of which broadcasts to [*B, 1, T, .]."""
    one_for_each_query = (1,) * (len(operands.batch) + 1) + (operands.q_len, 1)
    *columns, _ = jnp.broadcast_arrays(*bounds, jnp.zeros(one_for_each_query, jnp.int32))
    return operands._replace(key_ranges=jnp.concatenate(columns, -1).clip(0, operands.kv_len))


def with_traced_window(
    operands: Operands, window: Any, is_bottom_right: bool
) -> tuple[Operands, Array | None]:
    """A window that differs between queries becomes ranges, and between heads or keys, a mask."""
    sides = arguments.window_sides(window)
    pitfalls.check_window(*sides)
    rank = len(operands.batch) + 3

    def reach(side: Any) -> Array:
        side = arguments.integers("local_window_size", 2 * FAR if side is None else side)
        shape = (*operands.batch, operands.q_heads, operands.q_len, operands.kv_len)
        side = arguments.fit_rank(
            "local_window_size", side, shape, "[*batch, heads, queries, keys]"
        )
        return arguments.saturate_to_int32(side).clip(-2 * FAR, 2 * FAR)

    left, right = map(reach, sides)
    if left.shape[-3:] == right.shape[-3:] == (1, 1, 1):
        window = aligned_window(operands, left[..., 0, 0], right[..., 0, 0], is_bottom_right)
        return operands._replace(window=window), None
    position = index_along(-2, operands.q_len, rank)
    if is_bottom_right:
        q_length, kv_length = clamped_lengths(operands)
        position += (kv_length - q_length)[..., None, None]
    start, end = position - left, position + right + 1
    if any(x.shape[axis] != 1 for x in (start, end) for axis in (-3, -1)):
        key = index_along(-1, operands.kv_len, rank)
        return operands, (key >= start) & (key < end)
    return _with_bounds(operands, [ranges_within(operands.key_ranges, start, end)]), None


def with_block_mask(
    operands: Operands, options: Options, blocks: Any, block_size: Any
) -> tuple[Operands, Options]:
    sides = list(block_size) if isinstance(block_size, list | tuple) else [block_size] * 2
    sizes = [arguments.whole_number("block_size", side) for side in sides]
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(
            f"block_size must be a positive integer or a pair (rows, columns) of them, but is "
            f"{block_size!r:.60}."
        )
    if blocks is None:
        return operands, options
    blocks = arguments.as_array("block_mask", blocks)
    if blocks.dtype != bool:
        raise TypeError(
            f"block_mask must be boolean, with True to attend, but is {blocks.dtype}. For zeros "
            "and ones, pass block_mask != 0."
        )
    lengths = operands.q_len, operands.kv_len
    rows, columns = (
        min(size, max(n, 1) if isinstance(n, int) else 2**30)
        for size, n in zip(sizes, lengths, strict=True)
    )

    def count(tokens: int, size: int, given: int) -> int:
        """Symbolic sizes are equal only if they are written alike."""
        return given if given == (tokens + size - 1) // size else -(-tokens // size)

    counts = map(count, lengths, (rows, columns), (1, 1, *blocks.shape)[-2:])
    shape = (*operands.batch, operands.q_heads, *counts)
    meaning = f"[*batch, heads, queries / {sizes[0]}, keys / {sizes[1]}] (block_size, rounded up)"
    blocks = jnp.asarray(arguments.fit_rank("block_mask", blocks, shape, meaning))
    return operands._replace(block_mask=blocks), options.replace(block_size=(rows, columns))
