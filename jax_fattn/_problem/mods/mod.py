"""What is left of a user's function once XLA has made all that is not of a single pair."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._problem.mods.evaluation import evaluate, taken
from jax_fattn._problem.mods.graph import KEY, LOGIT, QUERY, Node, in_order, make, substituted
from jax_fattn._problem.mods.reading import Reader, with_tokens

Side = Literal["query", "key", "head"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mod:
    """The graph reads the logit, the indices of query and key in their row, and the terms.

    A term is [*B, N, tokens, width], and may share the batch and the heads. Its tokens are the
    queries or the keys, and a head's term has one. Beside pages, those of a key have a row for each
    sequence.
    """

    terms: tuple[Array, ...]
    graph: Node = dataclasses.field(metadata={"static": True})
    sides: tuple[Side, ...] = dataclasses.field(metadata={"static": True})

    def with_terms(self, terms: Any) -> "Mod":
        return dataclasses.replace(self, terms=tuple(terms))

    def by_side(self, **functions: Callable[[Array], Array]) -> "Mod":
        pairs = zip(self.terms, self.sides, strict=True)
        return self.with_terms(functions[side](x) if side in functions else x for x, side in pairs)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.graph)

    @property
    def has_heads(self) -> bool:
        return any(x.shape[-3] > 1 for x in self.terms)

    @property
    def float_terms(self) -> tuple[int, ...]:
        return tuple(i for i, x in enumerate(self.terms) if jnp.issubdtype(x.dtype, jnp.inexact))

    def with_term(self, x: Array, side: Side) -> tuple["Mod", Node]:
        """Also gives the node that reads it."""
        node = make("term", (), (), x.dtype, len(self.terms), needs={side} - {"head"})
        return Mod((*self.terms, x), self.graph, (*self.sides, side)), node

    def after_adding(self, addend: Array) -> "Mod":
        """The function of a logit to which [*B, N, T or 1, 1] is still to be added."""
        side: Side = "head" if addend.shape[-2] == 1 else "query"
        mod, node = self.with_term(addend.astype(jnp.float32), side)
        graph = substituted(self.graph, {LOGIT: Reader().apply(jnp.add, LOGIT, node)})
        return dataclasses.replace(mod, graph=graph)

    def at_tokens(self, rank: int, queries: Array | None, keys: Array | None) -> "Mod":
        """The function for a call of only the tokens at these indices, int32 [tokens].

        None leaves a side as it is. An index of -1 is padding.
        """
        mod, nodes = self, {"query": QUERY, "key": KEY}
        sides: tuple[tuple[Side, Array | None], ...] = ("query", queries), ("key", keys)
        for side, index in sides:
            if index is None:
                continue
            index = jnp.maximum(index, 0)
            mod = mod.by_side(**{side: functools.partial(jnp.take, indices=index, axis=-2)})
            if any(x.op in (side, "diagonal") for x in self.nodes):
                mod, nodes[side] = mod.with_term(index.reshape(*[1] * (rank - 2), -1, 1), side)
        graph = with_tokens(self.graph, nodes["query"], nodes["key"], self.nodes)
        return dataclasses.replace(mod, graph=graph)

    def trained(self, numbers: Collection[int]) -> "Mod":
        """It has the structure of the gradients, if the terms with these numbers get one."""
        return self.with_terms(x if i in numbers else None for i, x in enumerate(self.terms))

    def with_trained(self, trained: "Mod") -> "Mod":
        pairs = zip(self.terms, trained.terms, strict=True)
        return self.with_terms(x if new is None else new for x, new in pairs)

    def along(self, tangents: "Mod") -> "Mod":
        """The same values. Their derivative by its last term, which is zero, is their tangent."""
        mod, twins = self, {}
        for number, x in enumerate(tangents.terms):
            if x is not None:
                twins[number] = len(mod.terms)
                mod, _ = mod.with_term(x, self.sides[number])
        mod, step = mod.with_term(jnp.zeros((1,) * self.terms[0].ndim, jnp.float32), "head")
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = read = node.with_args([new[x] for x in node.args])
            term = node.args[0] if node.op == "lookup" else node
            if term.op == "term" and term.detail in twins and not node.shape:
                twin = make("term", (), term.shape, term.dtype, twins[term.detail], term.needs)
                twin = twin if term is node else read.with_args([twin, read.args[1]])
                new[node] = Reader().apply(
                    lambda x, t, h: x + h.astype(x.dtype) * t, read, twin, step
                )
        return dataclasses.replace(mod, graph=new[self.graph])

    def on_pairs(
        self,
        query: Array,
        key: Array,
        logit: Array | None = None,
        visible: Array | None = None,
        is_ordered: bool = False,
    ) -> Array:
        """Evaluates it at indices [..., t, 1] and [..., 1, s], which may pass the ends.

        Only the pairs that are `visible` give its terms a gradient.
        """

        def of_tokens(x: Array, index: Array) -> Array:
            return taken(x[..., None, None, :, :], index, is_ordered=False)

        def leaf(node: Node) -> Array:
            if node.op == "diagonal":
                return key - query + node.detail
            if node.op != "term":
                return {LOGIT: logit, QUERY: query, KEY: key}[node]  # type: ignore[return-value]
            x, side = self.terms[node.detail], self.sides[node.detail]
            x = x[..., None, :] if side == "head" else of_tokens(x, key if side == "key" else query)
            return x.reshape(x.shape[:-1] + node.shape)

        return evaluate(self.graph, leaf, key.ndim, is_ordered, visible)
