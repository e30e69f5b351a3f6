"""Takes out of a user's function all that is not of a single pair, for XLA to compute."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._problem.mods.evaluation import evaluate, widened
from jax_fattn._problem.mods.graph import (
    BATCH,
    HEAD,
    KEY,
    QUERY,
    TOKENS,
    Node,
    in_order,
    lookup,
    make,
    slopes_of,
    substituted,
)
from jax_fattn._problem.mods.mod import Mod, Side
from jax_fattn._problem.mods.places import with_simple_places
from jax_fattn._problem.mods.reading import Reader

_SHIFT = make("captured", (), (), np.dtype(np.int32), "shift", needs=["batch"])
# A kernel computes up to so many of these for a diagonal, rather than read a table.
_CHEAP = frozenset(
    "abs add and convert_element_type eq ge gt le lt max min mul ne neg not or select_n sub".split()  # noqa: SIM905
)
_MOST_CHEAP = 6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indices:
    """What the function's arguments are in a call. All are int32 [*B, 1, tokens or 1]."""

    q_len: int = dataclasses.field(metadata={"static": True})
    kv_len: int = dataclasses.field(metadata={"static": True})
    heads: int = dataclasses.field(metadata={"static": True})
    batch: Array
    # These are given where they are not the indices in the row.
    query: Array | None = None
    key: Array | None = None
    key_batch: Array | None = None  # It is given where a row has several sequences.
    sequences: int = dataclasses.field(default=0, metadata={"static": True})  # So is their count.
    shift: Array | None = None  # It is added to the query's index.
    # A key's index less a query's is the same in the row as in their sequence.
    has_diagonals: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def by_token(self) -> frozenset[str]:
        return TOKENS if self.key_batch is None else TOKENS | {"batch"}


@functools.partial(jax.jit, static_argnums=(0, 1))
def hoisted(graph: Node, is_ordered: bool, captured: list[Any], indices: Indices) -> Mod:
    if indices.shift is not None:
        graph = substituted(graph, {QUERY: Reader().apply(lax.add, QUERY, _SHIFT)})
    if (
        indices.query is None
        and indices.shift is None
        and all(isinstance(n, int) for n in (indices.q_len, indices.kv_len))
    ):
        graph = with_simple_places(graph, {QUERY: indices.q_len, KEY: indices.kv_len})
    if indices.key_batch is not None:
        graph, captured = _with_tables_of_all_sequences(graph, captured, indices, is_ordered)
    split = _Split(graph, indices)
    terms = [_term(x, captured, indices, is_ordered) for x in split.hoists]
    return Mod(tuple(terms), split.graph, tuple(x.side for x in split.hoists))


def _with_tables_of_all_sequences(
    graph: Node, captured: list[Any], indices: Indices, is_ordered: bool
) -> tuple[Node, list[Any]]:
    """A table that the function makes for a sequence would else be made for each of its tokens."""
    rows = jnp.arange(indices.sequences, dtype=jnp.int32)[:, None, None]
    by_sequence, captured = Indices(1, 1, indices.heads, rows), list(captured)
    new: dict[Node, Node] = {}
    for given in in_order(graph):
        new[given] = node = given.with_args([new[x] for x in given.args])
        table = node.args[0] if node.op == "lookup" and not node.shape else None
        if table and "batch" in table.needs and table.needs <= {"batch", "head"}:
            tables = _term(_Hoist(table, "head"), captured, by_sequence, is_ordered)
            whole = make("captured", (), (tables.size,), table.dtype, len(captured))
            captured.append(tables.ravel())
            head = HEAD if tables.shape[1] > 1 else 0
            place = BATCH, tables.shape[1], head, table.shape[0], node.args[1]
            index = Reader().apply(lambda b, heads, h, size, i: (b * heads + h) * size + i, *place)
            new[given] = lookup(whole, index)
    return new[graph], captured


class _Hoist(NamedTuple):
    node: Node
    side: Side
    diagonals: range | None = None  # It is then a table, by the key's index less the query's.


class _Split:
    def __init__(self, graph: Node, indices: Indices):
        self._indices, self._slopes = indices, slopes_of(graph)
        self._given = {x for x in TOKENS if getattr(indices, x) is not None}
        self.hoists: list[_Hoist] = []
        hoist_of = functools.cache(self._hoist_of)
        new: dict[Node, Node] = {}
        for node in in_order(graph, stops_at=lambda x: hoist_of(x) is not None):
            hoist = hoist_of(node)
            new[node] = self._read(hoist) if hoist else node.with_args([new[x] for x in node.args])
        self.graph = new[graph]

    def _hoist_of(self, node: Node) -> _Hoist | None:
        sides = node.needs & TOKENS
        if "logit" in node.needs or self._is_free(node):
            return None
        if sides == TOKENS:
            return _Hoist(node, "head", self._diagonals()) if self._is_worth_a_table(node) else None
        if sides or node.needs & self._indices.by_token:
            return _Hoist(node, "key" if "key" in sides else "query")
        return _Hoist(node, "head")

    def _is_free(self, node: Node) -> bool:
        """A kernel has it for less than a load: a number, or an index plus a head's term."""
        if node.op in TOKENS:
            return node.op not in self._given
        is_index = node.op in ("add", "sub", "neg") and self._slopes.get(node, (0, 0)) != (0, 0)
        is_known = not node.needs & (self._given | self._indices.by_token - TOKENS)
        return node.op == "literal" or (is_index and is_known and not node.needs >= TOKENS)

    def _is_worth_a_table(self, node: Node) -> bool:
        """Whether it depends on the tokens only by their distance, and costs more than a load."""
        indices = self._indices
        is_static = isinstance(indices.q_len, int) and isinstance(indices.kv_len, int)
        if node.shape or node.needs & indices.by_token != TOKENS or not is_static:
            return False
        nodes = in_order(node, stops_at=lambda x: x in self._slopes or not x.needs & TOKENS)
        if any(sum(self._slopes.get(x, ())) for x in nodes):
            return False
        steps = [x.op for x in nodes if x.needs & TOKENS and x not in self._slopes]
        return len(steps) > _MOST_CHEAP or not _CHEAP.issuperset(steps)

    def _diagonals(self) -> range:
        q_len, kv_len = self._indices.q_len, self._indices.kv_len
        if self._indices.has_diagonals:
            return range(1 - q_len, kv_len)
        return range(-max(q_len, kv_len), q_len + kv_len)

    def _read(self, hoist: _Hoist) -> Node:
        node, side, diagonals = hoist
        self.hoists.append(hoist)
        shape = node.shape if diagonals is None else (len(diagonals),)
        term = make("term", (), shape, node.dtype, len(self.hoists) - 1, {side} & TOKENS)
        if diagonals is None:
            return term
        if self._indices.has_diagonals:
            return lookup(term, make("diagonal", (), (), KEY.dtype, -diagonals.start, TOKENS))

        def place(query: Array, key: Array) -> Array:
            return jnp.clip(key - query - diagonals.start, 0, len(diagonals) - 1)

        tokens = (self._read(x) if (x := self._hoist_of(y)) else y for y in (QUERY, KEY))
        return lookup(term, Reader().apply(place, *tokens))


def _term(hoist: _Hoist, captured: list[Any], indices: Indices, is_ordered: bool) -> Array:
    node, side, diagonals = hoist
    rank = indices.batch.ndim

    def counting(size: int, axis: int) -> Array:
        shape = [size if x == axis else 1 for x in range(-rank, 0)]
        return lax.broadcasted_iota(jnp.int32, shape, rank + axis)

    leaves = {
        BATCH: indices.batch if side != "key" or indices.key_batch is None else indices.key_batch,
        HEAD: counting(indices.heads, -2),
        QUERY: counting(indices.q_len, -1) if indices.query is None else indices.query,
        KEY: counting(indices.kv_len, -1) if indices.key is None else indices.key,
        _SHIFT: indices.shift,
    }
    if diagonals is not None:
        leaves |= {QUERY: counting(1, -1), KEY: counting(len(diagonals), -1) + diagonals.start}

    def leaf(x: Node) -> Any:
        if x in leaves:
            return leaves[x]
        return jnp.expand_dims(widened(jnp.asarray(captured[x.detail])), range(rank))

    x = evaluate(node, leaf, rank, is_ordered)
    if node.is_float and not node.shape and node.op not in ("lookup", "captured"):
        # Where it is not finite it must be hidden, and its derivative may be NaN too.
        x = evaluate(node, leaf, rank, is_ordered, counts=jnp.isfinite(x))
    x = widened(x)
    x = x.reshape(*x.shape[:rank], math.prod(node.shape))
    tokens = {"query": indices.q_len, "key": indices.kv_len, "head": x.shape[-2]}[side]
    x = jnp.broadcast_to(x, (*x.shape[:-2], tokens, x.shape[-1]))
    return x if diagonals is None else x.mT
