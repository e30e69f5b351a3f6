"""A user's function and its derivatives, as the macros that kernels/attention/mods.cuh reads."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_fattn._engines.native.mod_expressions import TYPES, expression
from jax_fattn._problem.mods.graph import (
    ELEMENTWISE,
    LOGIT,
    Node,
    in_order,
    literal,
    make,
    slopes_of,
    substituted,
)
from jax_fattn._problem.mods.mod import Mod, Side
from jax_fattn._problem.mods.reading import CUSTOM_RULES, MOVES, Reader, cotangent_of, without_rule

MOST_TERMS = 12  # This is ModParams::kMostTerms.
_MOST_OPERATIONS = 200  # A kernel repeats each for dozens of pairs, which takes NVRTC its time.
# These make finite numbers of finite ones, as far as logits go.
_TAME = {
    *("literal", "abs", "add", "add_any", "convert_element_type", "logistic", "max", "min", "mul"),
    *("neg", "select_n", "sub", "tanh"),
}

_UNSCALED = make("unscaled", (), (), LOGIT.dtype, needs=["logit"])
_FACTOR = make("factor", (), (), LOGIT.dtype)

By = Literal["Query", "Key", "Head", "Diagonal", "Entry"]


class Sum(NamedTuple):
    """A term's gradient gets the logits' gradient times a weight, summed by one of its indices."""

    term: int
    by: By
    weight: Node
    place: Node | None


@dataclasses.dataclass(frozen=True)
class ModSource:
    macros: str
    obstacle: str | None = None  # With one, no kernel can run the function.
    adds: bool = False  # It adds to the logit what does not depend on it.
    operations: int = 0
    sums: tuple[Sum, ...] = ()

    @property
    def weights_need_logit(self) -> bool:
        return any("logit" in y.needs for x in self.sums for y in (x.weight, x.place or x.weight))


def mask_source(mod: Mod) -> ModSource:
    return _mask_source(mod.graph, mod.sides)


def score_source(mod: Mod, trained: tuple[int, ...] | None) -> ModSource:
    """`trained` are the terms that get a gradient. It is None for a forward."""
    return _score_source(mod.graph, mod.sides, trained)


@functools.lru_cache(256)
def _mask_source(graph: Node, sides: tuple[Side, ...]) -> ModSource:
    writer = _Writer(sides, {"return": graph}, exact=set(in_order(graph)))
    return ModSource(f"#define MASK_MOD {writer.text}\n", writer.obstacle, operations=writer.count)


@functools.lru_cache(256)
def _score_source(
    graph: Node, sides: tuple[Side, ...], trained: tuple[int, ...] | None
) -> ModSource:
    outputs, sums, adds = {"out.value =": graph}, [], _adds(graph)
    if trained is not None:
        moving = _moving(graph, trained)
        if obstacle := next(_obstacles_to_derivatives(moving), None):
            return ModSource("", obstacle)
        weights = _weights(graph, moving)
        sums = [_sum(x, weight, sides) for x, weight in weights.items() if x != LOGIT]
        if not adds:
            outputs["out.derivative ="] = _guarded(
                graph, weights.get(LOGIT, literal(0, np.float32))
            )
    for number, own in enumerate(sums):
        outputs[f"out.weights[{number}] ="] = own.weight
        outputs |= {f"out.places[{number}] =": own.place} if own.place else {}
    parts = _factored(map(_without_rules, outputs.values()))
    for name, (core, factor) in zip(list(outputs), parts, strict=True):
        outputs[name] = _Parts(core, factor).whole()
        if factor and name.startswith("out.weights"):
            outputs[name], outputs[name.replace("weights", "weight_factors")] = core, factor
        elif factor and name == "out.value =" and not adds:
            outputs["out.core ="], outputs["out.factor ="] = core, factor
    writer = _Writer(sides, outputs, _deciding(outputs["out.value ="]))
    source = ModSource("", writer.obstacle, adds, writer.count, tuple(sums))
    entries = (f"{{kBy{x.by}, {x.term}, {str(_is_tame(x.weight, False)).lower()}}}, " for x in sums)
    macros = {
        "SCORE_MOD": writer.text,
        "SCORE_MOD_ADDS": "1" * adds,
        "SCORE_MOD_HAS_FACTOR": "1" * ("out.factor =" in outputs),
        "TERM_SUMS": "".join(entries).strip(),
        "TERM_READS": " ".join(f"{{kBy{by}, {term}}}," for term, by in _reads(graph, sides)),
        "WEIGHTS_NEED_LOGIT": "1" * source.weights_need_logit,
    }
    text = "".join(f"#define {name} {x}\n" for name, x in macros.items() if x)
    return dataclasses.replace(source, macros=text)


def _reads(graph: Node, sides: tuple[Side, ...]) -> list[tuple[int, By]]:
    """The terms of which a tile reads a run of words, which a kernel can prefetch."""
    nodes = (x for x in in_order(graph) if x.op in ("term", "lookup") and not x.shape)
    reads = (_sum(x, x, sides) for x in nodes if x.op == "term" or x.args[1].op == "diagonal")
    return sorted({(x.term, x.by) for x in reads if x.by != "Head"})


def _adds(graph: Node) -> bool:
    """Whether its value is the logit plus its value at zero."""
    adding = {LOGIT, literal(-np.inf, np.float32)}
    for node in in_order(graph):
        first = [x in adding for x in node.args[:1]] == [True]
        others_are_free = not any("logit" in x.needs for x in node.args[1:])
        is_sum = node.op in ("add", "sub") and first and others_are_free
        if node.op in ("add", "select_n") and "logit" not in node.args[0].needs:
            is_sum = adding.issuperset(node.args[1:])
        adding |= {node} if is_sum else set()
    return graph in adding


def _moving(graph: Node, trained: tuple[int, ...]) -> list[Node]:
    """The nodes that the logit or a trained term moves, in order."""
    moving: dict[Node, None] = {}
    for node in in_order(graph):
        is_source = node == LOGIT or (node.op == "term" and node.detail in trained)
        is_moved = node.op != "stop_gradient" and any(x in moving for x in node.args)
        if node.is_float and (is_source or is_moved):
            moving[node] = None
    return list(moving)


def _obstacles_to_derivatives(moving: list[Node]) -> Iterator[str]:
    for node in moving:
        if node.op == "custom_vjp_call":  # Its rule need not be linear in the cotangent.
            yield "the derivative of a jax.custom_vjp function"
        if node.op not in ("term", "lookup") and any(
            x.shape and x.is_float for x in (node, *node.args)
        ):
            yield f"the derivative of the primitive {node.op} on arrays"


def _weights(graph: Node, moving: list[Node]) -> dict[Node, Node]:
    """Its derivatives by the logit, and by each number that it reads of a trained term."""
    cotangents, found = {graph: literal(1, np.float32)}, {}
    for node in reversed(moving):
        if node not in cotangents:
            continue
        if node.op in ("logit", "term", "lookup"):
            found[node] = cotangents[node]
            continue
        for place, x in enumerate(node.args):
            if x in moving:
                own = cotangent_of(node, place, cotangents[node])
                cotangents[x] = (
                    Reader().apply(jnp.add, cotangents[x], own) if x in cotangents else own
                )
    return found


def _sum(node: Node, weight: Node, sides: tuple[Side, ...]) -> Sum:
    if node.op == "term":
        by: dict[Side, By] = {"query": "Query", "key": "Key", "head": "Head"}
        return Sum(node.detail, by[sides[node.detail]], weight, None)
    table, place = node.args
    if place.op == "diagonal":
        return Sum(table.detail, "Diagonal", weight, None)
    last = literal(table.shape[0] - 1, np.uint32)
    inside = Reader().apply(lambda x, last: jnp.minimum(x.astype(jnp.uint32), last), place, last)
    return Sum(table.detail, "Entry", weight, inside)


def _is_tame(node: Node, are_inputs_tame: bool) -> bool:
    nodes = [x for x in in_order(node, stops_at=lambda x: not x.is_float) if x.is_float]
    tame = _TAME | ({"logit", "term", "lookup", "one_minus_square"} if are_inputs_tame else set())
    if not all(np.isfinite(x.detail) for x in nodes if x.op == "literal"):
        return False
    # If a head's divisor is zero, all its pairs are NaN anyway.
    return all(x.op in tame or (x.op == "div" and not x.args[1].needs) for x in nodes)


def _guarded(value: Node, derivative: Node) -> Node:
    """A pair that the function hides has no weight, but zero times NaN would be NaN."""
    if _is_tame(derivative, True):
        return derivative
    return Reader().apply(lambda x, dx: jnp.where(x == -jnp.inf, 0, dx), value, derivative)


def _without_rules(graph: Node) -> Node:
    while rules := [x for x in in_order(graph) if x.op in CUSTOM_RULES]:
        graph = substituted(graph, {rules[0]: without_rule(rules[0])})
    return graph


class _Parts(NamedTuple):
    core: Node
    factor: Node | None = None  # All the pairs of a head share it.

    def whole(self) -> Node:
        return (
            self.core
            if self.factor is None
            else Reader().apply(jnp.multiply, self.core, self.factor)
        )


def _factored(roots: Iterable[Node]) -> list[_Parts]:
    """Moves the factors that a head's pairs share out of each product, which saves a pair steps."""
    roots, one = list(roots), literal(1, np.float32)
    parts = {LOGIT: _Parts(_UNSCALED, _FACTOR)}
    for node in (x for x in in_order(*roots) if "logit" in x.needs and x != LOGIT):
        args = node.args[::-1] if node.op == "mul" and not node.args[0].needs else node.args
        first, *others = (parts.get(x, _Parts(x)) for x in args)
        is_float = node.dtype == np.float32 and not node.shape
        if is_float and node.op in ("mul", "div") and not args[1].needs:
            parts[node] = _Parts(first.core, node.with_args([first.factor or one, args[1]]))
        elif is_float and node.op == "mul" and (first.factor or others[0].factor):
            factor = node.with_args([first.factor or one, others[0].factor or one])
            parts[node] = _Parts(node.with_args([first.core, others[0].core]), factor)
        elif is_float and node.op == "neg":
            parts[node] = _Parts(first.core, node.with_args([first.factor or one]))
        else:
            parts[node] = _Parts(
                node.with_args([parts.get(x, _Parts(x)).whole() for x in node.args])
            )
    return [parts.get(x, _Parts(x)) for x in roots]


def _deciding(graph: Node) -> set[Node]:
    """The nodes whose last bit may choose a branch or a table's entry for all logits alike."""
    steps = ("floor", "ceil", "round", "sign", "rem")
    roots = (x for x in in_order(graph) if x.op in steps or not x.is_float)
    return set(in_order(*(x for x in roots if "logit" not in x.needs)))


class _Writer:
    """Writes statements that give each output its value."""

    def __init__(self, sides: tuple[Side, ...], outputs: dict[str, Node], exact: set[Node]):
        self._sides, self._exact, self._slopes = sides, exact, slopes_of(*outputs.values())
        self._names: dict[Node, str] = {}
        self.text, self.obstacle, self.count = "", None, 0
        if len(sides) > MOST_TERMS:
            self.obstacle = f"over {MOST_TERMS} values of a head, a query or a key"
            return
        nodes = [x for x in in_order(*outputs.values()) if not (x.op == "term" and x.shape)]
        self.count = sum(bool(x.args) for x in nodes)
        if self.count > _MOST_OPERATIONS:
            self.obstacle = f"over {_MOST_OPERATIONS} operations for a pair"
            return
        lacking = []
        for node in nodes:
            self._names[node] = f"v{len(self._names)}"
            if node.dtype.name not in TYPES:
                self.obstacle = f"the dtype {node.dtype} for a pair"
                return
            lacking += [] if (value := self._value_of(node)) else [node]
            self.text += (
                f"[[maybe_unused]] const {TYPES[node.dtype.name]} {self._names[node]} = {value}; "
            )
        if lacking:
            # Those that only move elements are seldom what the user wrote.
            node = min(lacking, key=lambda x: x.op in ELEMENTWISE or x.op in MOVES)
            self.obstacle = f"the primitive {node.op}" + " on arrays" * self._has_arrays(node)
            return
        self.text += " ".join(f"{name} {self._names[x]};" for name, x in outputs.items())

    @staticmethod
    def _has_arrays(node: Node) -> bool:
        return any(x.shape for x in (node, *node.args))

    def _value_of(self, node: Node) -> str | None:
        if node in (_UNSCALED, _FACTOR):
            return node.op
        if node.op in ("query", "key", "diagonal"):
            return f"at.{node.op}()"
        if node not in self._exact and (distance := self._distance_of(node)):
            return distance
        if word := self._word_of(node):
            return f"__uint_as_float({word})" if node.is_float else word
        if self._has_arrays(node):
            return None
        return expression(node, [self._names[x] for x in node.args], node not in self._exact)

    def _distance_of(self, node: Node) -> str | None:
        """A sum of indices as a float, or its size. That takes one addition for each pair."""
        if node.op != "convert_element_type" or node.dtype != np.float32:
            return None
        index = node.args[0].args[0] if (is_size := node.args[0].op == "abs") else node.args[0]
        if index not in self._slopes:
            return None
        text = "at.AsFloat({}, {}, {})".format(self._names[index], *self._slopes[index])
        return f"fabsf({text})" if is_size else text

    def _word_of(self, node: Node) -> str | None:
        if node.op == "term":
            return f"at.Of{self._sides[node.detail].title()}({node.detail})"
        if node.op != "lookup" or node.shape:
            return None
        table, place = node.args
        if table.op != "term" or self._sides[table.detail] != "head":
            return None
        if place.op == "diagonal":
            return f"at.OfDiagonal({table.detail})"
        return f"at.OfEntry({table.detail}, {self._names[place]}, {table.shape[0] - 1})"
