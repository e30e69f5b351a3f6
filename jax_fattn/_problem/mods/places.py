"""Simplifies the indices of lookups, which a kernel computes for every pair.

JAX wraps and clamps each index. Where the sizes prove that needless, the place of an entry becomes
a number of the query plus a number of the key.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jax_fattn._problem.mods.graph import TOKENS, Node, in_order, literal
from jax_fattn._problem.mods.reading import Reader

_LEAST, _MOST = -(2**31), 2**31 - 1
# The extremes of these are at the corners of their arguments' ranges.
_MONOTONE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "sign": np.sign},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"min": np.minimum, "max": np.maximum},
}
_EXACT: dict[str, Callable[..., Any]] = {
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or, "abs": abs},
    "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "select_n": lambda which, *cases: np.choose(which, cases),
}


class _Range(NamedTuple):
    """It has bounds for each token if its node depends on one side alone."""

    low: Any
    high: Any

    def overall(self) -> "_Range":
        return _Range(np.min(self.low), np.max(self.high))


def with_simple_places(graph: Node, sizes: dict[Node, int]) -> Node:
    """`sizes` are of the query and the key, which count from zero."""
    places = [x.args[1] for x in in_order(graph) if x.op == "lookup" and x.needs >= TOKENS]
    in_places = set(in_order(*places))
    ranges = {x: _Range(np.arange(n), np.arange(n)) for x, n in sizes.items() if places}
    new: dict[Node, Node] = {}
    for given in in_order(graph):
        node = given.with_args([new[x] for x in given.args])
        if given in in_places and not node.shape and node.dtype in (np.int32, bool):
            node = _without_needless_step(node, ranges)
            ranges[node] = ranges.get(node) or _range_of(node, ranges)
        elif node.op == "lookup" and given.args[1] in places:
            node = node.with_args([node.args[0], _by_side(node.args[1])])
        new[given] = node
    return new[graph]


def _range_of(node: Node, ranges: dict[Node, _Range]) -> _Range:
    anything = _Range(0, 1) if node.dtype == bool else _Range(_LEAST, _MOST)
    if node.op == "literal":
        return _Range(np.int64(node.detail), np.int64(node.detail))
    if not node.args or not all(x in ranges for x in node.args):
        return anything
    args = [ranges[x].overall() if node.needs >= TOKENS else ranges[x] for x in node.args]
    is_exact = all(np.array_equal(*x) for x in args)
    if node.op in _MONOTONE:
        corners = [_MONOTONE[node.op](*map(np.int64, x)) for x in itertools.product(*args)]
    elif node.op in _EXACT and is_exact and (node.op not in ("div", "rem") or np.all(args[1].low)):
        corners = [_EXACT[node.op](*(x.low for x in args))]
    else:
        return anything
    low, high = (np.int64(functools.reduce(f, corners)) for f in (np.minimum, np.maximum))
    return _Range(low, high) if np.min(low) >= _LEAST and np.max(high) <= _MOST else anything


def _without_needless_step(node: Node, ranges: dict[Node, _Range]) -> Node:
    if node.op not in ("select_n", "min", "max") or not all(x in ranges for x in node.args):
        return node
    first, second, *_ = (ranges[x].overall() for x in node.args)
    if node.op == "select_n":
        return node.args[1 + int(first.low)] if first.low == first.high else node
    if first.high <= second.low or second.high <= first.low:
        return node.args[int((first.high <= second.low) == (node.op == "max"))]
    return node


def _by_side(place: Node) -> Node:
    """Integers wrap alike in any order."""
    factors: dict[Node, int] = collections.defaultdict(int, {place: 1})
    is_sum = lambda x: x.op in ("add", "sub") or (x.op == "mul" and x.args[1].op == "literal")  # noqa: E731
    for node in reversed(in_order(place, stops_at=lambda x: not is_sum(x))):
        if is_sum(node):
            factor = factors.pop(node, 0)
            factors[node.args[0]] += factor * (int(node.args[1].detail) if node.op == "mul" else 1)
            factors[node.args[1]] += factor * {"add": 1, "sub": -1, "mul": 0}[node.op]
    if all(x.op in TOKENS or not x.needs & TOKENS for x in factors):
        return place  # It may be a diagonal.
    apply, sums = Reader().apply, collections.defaultdict(list)
    for node, factor in factors.items():
        side = node.needs & (TOKENS | {"logit"}) or frozenset(["query"])
        if factor:
            sums[side].append(
                node if factor == 1 else apply(lax.mul, node, literal(np.int64(factor % 2**32)))
            )
    add = functools.partial(apply, lax.add)
    return functools.reduce(add, [functools.reduce(add, x) for x in sums.values()] or [literal(0)])
