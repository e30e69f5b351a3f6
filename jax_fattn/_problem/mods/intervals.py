"""Bounds a mask function over whole tiles, by interval arithmetic.

Bounds are never too tight. What may overflow, and any operation without a rule here, gets its whole
range. For a float that is NaN at both ends, and so is any float that may not be finite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._problem.mods.evaluation import applied, taken
from jax_fattn._problem.mods.graph import ELEMENTWISE, Node
from jax_fattn._problem.mods.mod import Mod


class Bounds(NamedTuple):
    low: Array
    high: Array

    @property
    def is_point(self) -> Array:
        return self.low == self.high


def over_tiles(mod: Mod, rank: int, lengths: tuple[int, int], tile: tuple[int, int]) -> Bounds:
    """Both are bool [*B, N, tiles of queries, tiles of keys], and broadcast."""

    def of_tokens(side: int, x: Array) -> Bounds:
        length, size = lengths[side], tile[side]
        x = jnp.pad(x[..., 0], [(0, 0)] * (rank - 2) + [(0, -length % size)], mode="edge")
        x = x.reshape(*x.shape[:-1], -1, size)
        return Bounds(*(jnp.expand_dims(y, -1 - side) for y in (x.min(-1), x.max(-1))))

    def index(side: int) -> Bounds:
        count = -(-lengths[side] // tile[side])
        shape = [1] * (rank - 2) + [count, 1][:: 1 - 2 * side]
        first = lax.broadcasted_iota(jnp.int32, shape, rank - 2 + side) * tile[side]
        return Bounds(first, jnp.minimum(first + tile[side], lengths[side]) - 1)

    def bounds_of(node: Node) -> Bounds | None:
        if node.shape:
            return None
        if node.op in ("query", "key"):
            return index(node.op == "key")
        if node.op == "diagonal":
            query, key = index(0), index(1)
            return Bounds(key.low - query.high + node.detail, key.high - query.low + node.detail)
        if node.op == "literal":
            return Bounds(*[jnp.asarray(node.detail).reshape((1,) * rank)] * 2)
        if node.op == "term":
            x, side = mod.terms[node.detail], mod.sides[node.detail]
            return Bounds(x, x) if side == "head" else of_tokens(side == "key", x)
        args: list[Any] = [found[x] for x in node.args]
        table = node.args[0] if node.op == "lookup" else None
        if table and table.op == "term" and mod.sides[table.detail] == "head":
            look_up = _on_diagonals if node.args[1].op == "diagonal" else _looked_up
            return look_up(mod.terms[table.detail][..., None, :], args[1])
        is_known = node.op in ELEMENTWISE and None not in args
        return _of_primitive(node, args, rank) if is_known else _anything(node.dtype, rank)

    found: dict[Node, Bounds | None] = {}
    for node in mod.nodes:
        bounds = bounds_of(node) if _is_number(node.dtype) else None
        found[node] = bounds and _finite(bounds)
    return found[mod.graph] or _anything(bool, rank)


def _is_number(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, x) for x in (jnp.bool, jnp.integer, jnp.floating))


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _anything(dtype: Any, rank: int) -> Bounds:
    ends: tuple[Any, Any] = (False, True) if np.dtype(dtype) == bool else (np.nan, np.nan)
    if jnp.issubdtype(dtype, jnp.integer):
        ends = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return Bounds(*(jnp.full((1,) * rank, x, dtype) for x in ends))


def _where(holds: Array, bounds: Bounds, other: Bounds | None = None) -> Bounds:
    other = other or _anything(bounds.low.dtype, holds.ndim)
    return Bounds(*(jnp.where(holds, x, y) for x, y in zip(bounds, other, strict=True)))


def _finite(x: Bounds) -> Bounds:
    return _where(jnp.isfinite(x.low) & jnp.isfinite(x.high), x) if _is_float(x.low) else x


def _all(conditions: Any) -> Array:
    return functools.reduce(jnp.logical_and, conditions)


def _hull(values: Sequence[Array]) -> Bounds:
    return Bounds(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _looked_up(table: Array, index: Bounds) -> Bounds:
    entry = taken(table, index.low, is_ordered=False)
    return _where(index.is_point, Bounds(entry, entry))


def _on_diagonals(table: Array, index: Bounds) -> Bounds:
    take = functools.partial(taken, is_ordered=False)
    # It counts the changes along the table, so a run of equal entries is known.
    changes = jnp.cumsum(table != jnp.roll(table, 1, -1), -1, dtype=jnp.int32)
    first = take(table, index.low)
    is_even = take(changes, index.low) == take(changes, index.high)
    return _where(is_even, Bounds(first, first), Bounds(table.min(-1), table.max(-1)))


def _of_primitive(node: Node, args: list[Bounds], rank: int) -> Bounds:
    def at(*values: Array) -> Array:
        return applied(node, values, rank)

    exact = at(*(x.low for x in args))
    is_square = node.op == "integer_pow" and node.params["y"] == 2
    rule = _RULES.get("square" if is_square else node.op)
    bounds = (rule and rule(at, *args)) or _anything(node.dtype, rank)
    if node.op != "select_n":
        floats = [~jnp.isnan(x.low) for x in args if _is_float(x.low)]
        bounds = _where(_all(floats), bounds) if floats else bounds
    # Zero has two signs, so equal floats may yet give different results.
    points = (x.is_point & (x.low != 0) if _is_float(x.low) else x.is_point for x in args)
    return _where(_all(points), Bounds(exact, exact), bounds)


At = Callable[..., Array]


def _rising(at: At, *args: Bounds) -> Bounds:
    return Bounds(at(*(x.low for x in args)), at(*(x.high for x in args)))


def _unless_it_wraps(estimate: At, at: At, *args: Bounds) -> Bounds:
    """For sums and products, whose extremes are at the corners."""
    corners: list[tuple[Array, ...]] = [()]
    for x in args:
        corners = [(*corner, end) for corner in corners for end in x]
    bounds = _hull([at(*corner) for corner in corners])
    if _is_float(bounds.low):
        return bounds
    if bounds.low.dtype == bool:
        return _anything(bool, bounds.low.ndim)
    # A result that wrapped is further from the true one than rounding could take this.
    span = float(jnp.iinfo(bounds.low.dtype).max)
    errors = (
        abs(estimate(*(x.astype(jnp.float32) for x in corner)) - at(*corner).astype(jnp.float32))
        for corner in corners
    )
    return _where(_all(x < span / 4 for x in errors), bounds)


def _size(x: Bounds) -> Bounds:
    least, most = _hull([abs(x.low), abs(x.high)])
    bounds = Bounds(jnp.where((x.low < 0) & (x.high > 0), 0, least), most)
    if not jnp.issubdtype(x.low.dtype, jnp.signedinteger):
        return bounds
    # The least integer has no opposite. XLA assumes that it has, so the result cannot tell.
    return _where(x.low > jnp.iinfo(x.low.dtype).min, bounds)


def _square(at: At, x: Bounds) -> Bounds:
    return _unless_it_wraps(jnp.square, at, _size(x))


def _quotient(at: At, x: Bounds, y: Bounds) -> Bounds:
    return _where(y.low > 0, _hull([at(a, b) for a in x for b in y]))


def _remainder(at: At, x: Bounds, y: Bounds) -> Bounds | None:
    if _is_float(x.low):
        return None
    own, most = _rising(at, x, y), y.high - 1
    is_one_lap = y.is_point & (x.low - own.low == x.high - own.high)
    any_lap = Bounds(jnp.where(x.low < 0, -most, 0), jnp.where(x.high > 0, most, 0))
    return _where(y.low > 0, _where(is_one_lap, own, any_lap))


def _converted(at: At, x: Bounds) -> Bounds:
    bounds = _rising(at, x)
    if _is_float(bounds.low) or x.low.dtype == bool:
        return bounds
    if bounds.low.dtype == bool:
        return Bounds((x.low > 0) | (x.high < 0), (x.low != 0) | (x.high != 0))
    limits = jnp.iinfo(bounds.low.dtype)
    low, high = (y.astype(jnp.float32) for y in x)
    return _where((low >= 0.999 * limits.min) & (high <= 0.999 * limits.max), bounds)


def _less(at: At, x: Bounds, y: Bounds) -> Bounds:
    return Bounds(at(x.high, y.low), at(x.low, y.high))


def _greater(at: At, x: Bounds, y: Bounds) -> Bounds:
    return Bounds(at(x.low, y.high), at(x.high, y.low))


def _equal(_: At, x: Bounds, y: Bounds) -> Bounds:
    return Bounds((x.high <= y.low) & (y.high <= x.low), (x.low <= y.high) & (y.low <= x.high))


def _not(_: At, x: Bounds) -> Bounds:
    return Bounds(~x.high, ~x.low)


def _logical(at: At, *args: Bounds) -> Bounds | None:
    return _rising(at, *args) if args[0].low.dtype == bool else None


def _selected(_: At, which: Bounds, *cases: Bounds) -> Bounds:
    bounds = _hull([end for case in cases for end in case])
    for number, case in enumerate(cases):
        bounds = _where(which.is_point & (which.low == number), case, bounds)
    return bounds


def _shifted(at: At, x: Bounds, by: Bounds) -> Bounds:
    return _where(by.is_point & (x.low >= 0), _rising(at, x, by))


_RULES: dict[str, Callable[..., Bounds | None]] = {
    **dict.fromkeys(("min", "max", "clamp", "sign", "floor", "ceil", "round", "sqrt"), _rising),
    "stop_gradient": _rising,
    "add": functools.partial(_unless_it_wraps, jnp.add),
    "sub": functools.partial(_unless_it_wraps, jnp.subtract),
    "mul": functools.partial(_unless_it_wraps, jnp.multiply),
    "neg": functools.partial(_unless_it_wraps, jnp.negative),
    "abs": lambda _, x: _size(x),
    "square": _square,
    "div": _quotient,
    "rem": _remainder,
    "convert_element_type": _converted,
    **dict.fromkeys(("lt", "le"), _less),
    **dict.fromkeys(("gt", "ge"), _greater),
    "eq": _equal,
    "ne": lambda at, x, y: _not(at, _equal(at, x, y)),
    "not": _not,
    **dict.fromkeys(("and", "or"), _logical),
    "select_n": _selected,
    **dict.fromkeys(("shift_right_arithmetic", "shift_right_logical"), _shifted),
}
