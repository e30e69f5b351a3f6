"""Reads a jaxpr into a graph of scalars, in which every way to index an array is a lookup."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_fattn._problem.mods.graph import (
    ELEMENTWISE,
    TOKENS,
    Application,
    Node,
    in_order,
    literal,
    lookup,
    make,
    substituted,
)

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", "remat2")
_IDENTITIES = ("pvary", "reshard", "sharding_constraint", "copy", "name", "optimization_barrier")
_RESHAPES = ("squeeze", "reshape", "broadcast_in_dim", "slice", "transpose")
MOVES = (*_RESHAPES, "concatenate", "stack", "dynamic_slice", "gather", "lookup", "constant")
_REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MOST_UNROLLED = 8
_MOST_ENTRIES = 2**31 - 1  # An index has 32 bits.

Index = int | Node


class Reader:
    """`by_token` are the arguments that differ along a row.

    With `keeps_rules`, a function that has its own derivative stays one node.
    """

    def __init__(self, by_token: frozenset[str] = TOKENS, keeps_rules: bool = False):
        self.captured: list[Any] = []
        self._by_token, self._keeps_rules = by_token | {"logit"}, keeps_rules

    def without_rules(self) -> "Reader":
        """It goes on with the same list of captured arrays."""
        reader = Reader(self._by_token)
        reader.captured = self.captured
        return reader

    def read(self, jaxpr: Any, args: Sequence[Node], captures: bool = False) -> list[Node]:
        """With `captures`, the arrays that it closes over stay out of the graph."""
        inner, consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        array = self._capture if captures else _constant
        nodes = dict(zip(inner.constvars, map(array, consts), strict=True))
        nodes |= dict(zip(inner.invars, args, strict=True))

        def node_of(x: Any) -> Node:
            if not isinstance(x, Literal):
                return nodes[x]
            aval: Any = x.aval
            return array(x.val) if aval.shape else literal(x.val, aval.dtype)

        for equation in inner.eqns:
            results = self._results(equation, [node_of(x) for x in equation.invars], captures)
            nodes |= dict(zip(equation.outvars, results, strict=True))
        return [node_of(x) for x in inner.outvars]

    def apply(self, function: Callable[..., Any], *args: Index) -> Node:
        nodes = [literal(x) if isinstance(x, int) else x for x in args]
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in nodes))
        return self.read(jaxpr, nodes)[0]

    def _capture(self, x: Any) -> Node:
        if not any(x is known for known in self.captured):
            self.captured.append(x)
        number = next(i for i, known in enumerate(self.captured) if x is known)
        return make("captured", (), x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True), number)

    def _results(self, equation: Any, args: list[Node], captures: bool) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        is_of_scalars = not any(x.aval.shape for x in (*equation.invars, *equation.outvars))
        if name in _IDENTITIES or (is_of_scalars and name in (*_RESHAPES, *_REDUCTIONS)):
            return args
        if name in _CALLS or (name in CUSTOM_RULES and not self._keeps_rules):
            return self.read(params.get("jaxpr") or params["call_jaxpr"], args, captures)
        if name == "cond":
            return self._chosen(params["branches"], args[0], args[1:], captures)
        if name == "convert_element_type" and args[0].dtype == params["new_dtype"]:
            return args
        if name == "convert_element_type" and args[0].op == "literal" and _casts_alike(equation):
            return [literal(args[0].detail, params["new_dtype"])]
        nodes = (
            make(name, args, x.aval.shape, x.aval.dtype, _application(equation, i))
            for i, x in enumerate(equation.outvars)
        )
        return [x if x.shape or name in ELEMENTWISE else self._element(x, ()) for x in nodes]

    def _chosen(self, branches: Any, which: Node, args: list[Node], captures: bool) -> list[Node]:
        """Every branch is computed, and only the chosen one passes a gradient on."""

        def results_of(number: int) -> list[Node]:
            results = self.read(branches[number], args, captures)
            nodes = in_order(*results, stops_at=lambda x: x in args or x.op == "lookup")
            sources = (x for x in nodes if x in args or x.op in ("lookup", "captured"))
            is_chosen = self.apply(jnp.equal, which, number)
            guards = {
                x: self.apply(_with_gradient_if, is_chosen, x)
                for x in sources
                if x.is_float and not x.shape
            }
            return [substituted(x, guards) for x in results]

        cases = zip(*map(results_of, range(len(branches))), strict=True)
        return [self.apply(lax.select_n, which, *x) for x in cases]

    def _element(self, node: Node, index: Sequence[Index]) -> Node:
        """The index is in range."""
        is_static = all(isinstance(n, int) for x in (node, *node.args) for n in x.shape)
        has_elements = is_static and all(math.prod(x.shape) for x in node.args)
        if node.needs and has_elements and (found := self._from_args(node, index)):
            return found
        return self._looked_up(node, index) if node.shape else node

    def _from_args(self, node: Node, index: Sequence[Index]) -> Node | None:
        """Finds an element among those of the node's arguments, so that no array is made."""
        if node.op == "dynamic_slice":
            array, *starts = node.args
            places = zip(starts, array.shape, node.shape, index, strict=True)
            return self._element(array, [self._in_slice(*x) for x in places])
        if node.op == "gather":
            return self._gathered(node, index)
        if node.op in _RESHAPES:
            source = self._source_of(node, index)
            return None if source is None else self._element(node.args[0], source)
        if node.op in ("concatenate", "stack"):
            return self._joined(node, index)
        if not node.needs & self._by_token:
            return None  # XLA makes the whole of it once.
        if node.op in ELEMENTWISE:
            args = [self._element(x, _broadcast_from(x.shape, index)) for x in node.args]
            return make(node.op, args, (), node.dtype, node.detail)
        if node.op in _REDUCTIONS and not node.shape:
            (array,) = node.args
            if math.prod(array.shape) <= _MOST_UNROLLED:
                terms = (self._element(array, x) for x in np.ndindex(array.shape))
                return functools.reduce(functools.partial(self.apply, _REDUCTIONS[node.op]), terms)
        return None

    def _source_of(self, node: Node, index: Sequence[Index]) -> list[Index] | None:
        shape, params = node.args[0].shape, node.params
        if node.op == "broadcast_in_dim":
            return _broadcast_from(shape, [index[x] for x in params["broadcast_dimensions"]])
        if node.op == "transpose":
            return [index[x] for x in np.argsort(params["permutation"])]
        if node.op == "slice":
            steps = params["strides"] or [1] * len(shape)
            places = zip(index, steps, params["start_indices"], strict=True)
            return [self._affine(i, step, start) for i, step, start in places]
        sizes = [n for n in node.shape if n != 1]
        if sizes != [n for n in shape if n != 1] or (node.op == "reshape" and params["dimensions"]):
            return None
        rest = iter(i for i, n in zip(index, node.shape, strict=True) if n != 1)
        return [0 if n == 1 else next(rest) for n in shape]

    def _joined(self, node: Node, index: Sequence[Index]) -> Node | None:
        axis = node.params["axis" if node.op == "stack" else "dimension"]
        before, place, after = index[:axis], index[axis], index[axis + 1 :]
        if not isinstance(place, int):
            return None
        if node.op == "stack":
            return self._element(node.args[place], [*before, *after])
        starts = np.cumsum([0, *(x.shape[axis] for x in node.args)]).tolist()
        part = np.searchsorted(starts, place, "right") - 1
        return self._element(node.args[part], [*before, place - starts[part], *after])

    def _gathered(self, node: Node, index: Sequence[Index]) -> Node | None:
        (array, starts), params = node.args, node.params
        axes, sizes = params["dimension_numbers"], params["slice_sizes"]
        if axes.operand_batching_dims:
            return None
        of_starts = [i for axis, i in enumerate(index) if axis not in axes.offset_dims]
        offsets = iter(index[axis] for axis in axes.offset_dims)
        source = [0 if x in axes.collapsed_slice_dims else next(offsets) for x in range(len(sizes))]
        is_inside = literal(True, bool)
        for place, axis in enumerate(axes.start_index_map):
            start = self._element(starts, [*of_starts, place])
            source[axis] = self._in_slice(start, array.shape[axis], sizes[axis], source[axis])
            within = functools.partial(_is_within, array.shape[axis] - sizes[axis])
            is_inside = self.apply(within, is_inside, start)
        found, mode = self._element(array, source), params["mode"]
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            return self.apply(
                lax.select, is_inside, found, literal(params["fill_value"], node.dtype)
            )
        if mode == lax.GatherScatterMode.CLIP or not node.is_float:
            return found
        # JAX clamps such an index, but drops its gradient.
        return self.apply(_with_gradient_if, is_inside, found)

    def _in_slice(self, start: Node, length: int, size: int, offset: Index) -> Index:
        if length == size:
            return offset
        if start.op == "literal":
            return self._affine(offset, 1, min(max(int(start.detail), 0), length - size))
        return self._affine(
            self.apply(functools.partial(_clamped, length - size), start), 1, offset
        )

    def _affine(self, x: Index, factor: int, addend: Index) -> Index:
        if factor != 1:
            x = x * factor if isinstance(x, int) else self.apply(lax.mul, x, factor)
        if isinstance(x, int) and isinstance(addend, int):
            return x + addend
        return x if addend == 0 else addend if x == 0 else self.apply(lax.add, x, addend)

    def _looked_up(self, array: Node, index: Sequence[Index]) -> Node:
        """If a pair decides the element, each head first takes its own part of the array."""
        if math.prod(array.shape) > _MOST_ENTRIES:
            raise ValueError(f"an array of shape {array.shape} has over 2**31 entries. Split it.")
        needs = [frozenset() if isinstance(i, int) else i.needs & self._by_token for i in index]
        together = frozenset().union(*needs)
        is_of_pair = "logit" in together or together >= TOKENS
        inner = [axis for axis, x in enumerate(needs) if x or not is_of_pair]
        outer = [axis for axis in range(len(index)) if axis not in inner]
        groups = [x for x in (outer, inner) if x]
        shape = [math.prod(array.shape[axis] for axis in x) for x in groups]
        found = self.apply(lambda x: x.transpose(outer + inner).reshape(shape), array)
        for axes in groups:
            place: Index = 0
            for axis in axes:
                place = self._affine(place, array.shape[axis], index[axis])
            found = lookup(found, literal(place) if isinstance(place, int) else place)
        return found


def without_rule(node: Node) -> Node:
    """The body of a function that has its own derivative."""
    return Reader().read(node.params["call_jaxpr"], node.args)[node.detail.result]


def cotangent_of(node: Node, place: int, cotangent: Node) -> Node:
    """What a node passes back to one of its arguments, by JAX's own rule."""

    def pulled_back(cotangent: Any, *args: Any) -> Any:
        def of_one(x: Any) -> Any:
            return node.detail(*args[:place], x, *args[place + 1 :])

        return jax.vjp(of_one, args[place])[1](cotangent)

    return Reader().apply(pulled_back, cotangent, *node.args)


def with_tokens(root: Node, query: Node, key: Node, nodes: Sequence[Node]) -> Node:
    """Puts other values in place of the indices of query and key. `nodes` are all of the root's."""
    reader, given = Reader(), {"query": query, "key": key}
    new = {x: given[x.op] for x in nodes if x.op in given}
    for x in nodes:
        if x.op == "diagonal":
            new[x] = reader.apply(lambda q, k, first: k - q + first, query, key, x.detail)
    return substituted(root, new)


def _broadcast_from(shape: tuple[int, ...], index: Sequence[Index]) -> list[Index]:
    return [0 if n == 1 else i for n, i in zip(shape, index, strict=False)]


def _with_gradient_if(holds: Any, x: Any) -> Any:
    return lax.select(holds, x, lax.stop_gradient(x))


def _clamped(last: int, x: Any) -> Any:
    wide = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    return jnp.clip(wide, 0, last).astype(jnp.int32)


def _is_within(last: int, so_far: Any, x: Any) -> Any:
    wide = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    return so_far & (wide >= 0) & (wide <= last)


def _casts_alike(equation: Any) -> bool:
    """NumPy and XLA differ in what a float becomes that no integer holds."""
    source, target = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return jnp.issubdtype(target, jnp.floating) or not jnp.issubdtype(source, jnp.inexact)


def _constant(x: Any) -> Node:
    x = np.asarray(x)
    return make("constant" if x.shape else "literal", (), x.shape, x.dtype, x)


def _application(equation: Any, result: int) -> Application:
    primitive, params = equation.primitive, equation.params
    if primitive.name not in CUSTOM_RULES:
        return Application(primitive, params, result, f"{result} {_said(params)}")
    # Each trace makes new objects for the rule, so it is known by what it computes.
    args = _placeholders(equation.invars)
    own = equation.outvars[result].aval
    node = make(
        primitive.name, args, own.shape, own.dtype, Application(primitive, params, result, "")
    )
    parts = [without_rule(node)]
    cotangent = make("term", (), own.shape, own.dtype, len(args))
    for place in range(params["num_consts"], len(args)):
        if node.is_float and args[place].is_float:
            parts.append(cotangent_of(node, place, cotangent))
    return Application(primitive, params, result, repr([x.digest for x in parts]))


def _said(x: Any) -> Any:
    """A function or an array is known by its address, which is its own while a graph holds it."""
    if isinstance(x, dict):
        return {name: _said(y) for name, y in x.items()}
    if type(x) in (tuple, list):
        return [_said(y) for y in x]
    if hasattr(x, "eqns"):
        args = _placeholders(getattr(x, "jaxpr", x).invars)
        return [y.digest for y in Reader(keeps_rules=True).read(x, args)]
    return id(x) if isinstance(x, np.ndarray | jax.Array) and x.ndim else x


def _placeholders(variables: Sequence[Any]) -> list[Node]:
    return [make("term", (), x.aval.shape, x.aval.dtype, i) for i, x in enumerate(variables)]
