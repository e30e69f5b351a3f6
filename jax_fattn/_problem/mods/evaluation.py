"""Evaluates a graph on arrays. Each has some leading axes, which broadcast, before its own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem.mods.graph import ELEMENTWISE, Node, in_order
from jax_fattn._problem.varying import vary_alike

_LEAVES = ("logit", "batch", "head", "query", "key", "diagonal", "captured", "term")


def evaluate(
    root: Node,
    leaf: Callable[[Node], Array],
    rank: int,
    is_ordered: bool,
    counts: Array | None = None,
) -> Array:
    """`rank` counts the leading axes. With `is_ordered`, gradients are summed in a fixed order.

    They come only from where `counts` is True, since elsewhere a derivative may be NaN. A leaf or
    the result may be float32 where its node is narrower.
    """
    values: dict[Node, Array] = {}
    for node in in_order(root):
        args = [values[x] for x in node.args]
        if node.op in _LEAVES:
            x = leaf(node)
        elif node.op in ("literal", "constant"):
            x = jnp.asarray(node.detail).reshape((1,) * rank + node.shape)
        elif node.op == "lookup":
            x = taken(widened(args[0]), args[1], is_ordered)
        else:
            x = applied(node, args, rank)
        is_source = node.op in ("captured", "term", "lookup") and not node.shape and node.is_float
        values[node] = (
            jnp.where(counts, x, lax.stop_gradient(x)) if is_source and counts is not None else x
        )
    return values[root]


def widened(x: Array) -> Array:
    """Gradients are then summed in float32."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_narrow else x


def applied(node: Node, args: Sequence[Array], rank: int) -> Array:
    """Applies a node's primitive."""

    def of_one(*args: Array) -> Array:
        return node.detail(*(x.astype(y.dtype) for x, y in zip(args, node.args, strict=True)))

    args = vary_alike(args)
    if node.op in ELEMENTWISE and not node.shape:
        return of_one(*jnp.broadcast_arrays(*args))
    return _mapped(of_one, args, rank)


def _mapped(function: Callable[..., Array], args: Sequence[Array], rank: int) -> Array:
    """No argument is broadcast, since it may be a large table."""
    if rank == 0:
        return function(*args)
    axes = [None if x.shape[0] == 1 else 0 for x in args]
    args = [x[0] if axis is None else x for x, axis in zip(args, axes, strict=True)]

    def inner(*args: Array) -> Array:
        return _mapped(function, args, rank - 1)

    return jax.vmap(inner, axes)(*args) if 0 in axes else inner(*args)[None]


def taken(table: Array, index: Array, is_ordered: bool) -> Array:
    """Looks up `index` [...] in `table` [..., entries, *shape], and clamps it."""
    rank = index.ndim
    own = [axis for axis in range(rank) if table.shape[axis] != 1]
    place = jnp.zeros((1,) * rank, jnp.int32)
    for axis in own:
        sizes = [table.shape[axis] if x == axis else 1 for x in range(rank)]
        place = place * table.shape[axis] + lax.broadcasted_iota(jnp.int32, sizes, axis)
    place, index = jnp.broadcast_arrays(place, index.clip(0, table.shape[rank] - 1))
    tables, place, index = vary_alike((lax.collapse(table[None], 0, rank + 1), place, index))
    is_summed = is_ordered and jnp.issubdtype(table.dtype, jnp.inexact)
    return _taken_in_order(tables, place, index) if is_summed else _taken(tables, place, index)


def _taken(tables: Array, place: Array, index: Array) -> Array:
    return tables.at[place, index].get(mode="promise_in_bounds", wrap_negative_indices=False)


_taken_in_order = jax.custom_jvp(_taken)


@_taken_in_order.defjvp
def _take_in_runs(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Only the first of equal indices reads the table, so the transpose adds nothing twice.

    On a GPU, XLA would add them atomically, in any order.
    """
    tables, place, index = primals
    order = lax.iota(jnp.int32, index.size)
    *keys, order = lax.sort((place.ravel(), index.ravel(), order), num_keys=2)
    is_first = jnp.pad(
        (jnp.diff(keys[0]) != 0) | (jnp.diff(keys[1]) != 0), (1, 0), constant_values=1
    )
    is_first = jnp.expand_dims(is_first, range(1, tables.ndim - 1))

    def go_on(a: Any, b: Any) -> tuple[Array, Array]:
        return a[0] | b[0], jnp.where(b[0], b[1], a[1])

    firsts = jnp.where(is_first, _taken(tangents[0], *keys), 0)
    runs = lax.associative_scan(go_on, (is_first, firsts))[1]
    result = _taken_in_order(*primals)
    return result, runs[jnp.argsort(order)].reshape(result.shape)
