"""Fits a problem to the mesh that its arrays' types name, so that the floors below need not."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jax_fattn._problem import SHAREABLE, Operands, Results

Attend = Callable[[Operands, Array | None], Results]


class TokenSplit(NamedTuple):
    """How the types split the queries of a problem, and whether they split its keys alike."""

    axis: Any
    ranks: int
    has_keys: bool

    @classmethod
    def of(cls, operands: Operands) -> "TokenSplit | None":
        axis, mesh = _names(spec_of(operands.query)[-3]), jax.typeof(operands.query).sharding.mesh
        ranks = math.prod(mesh.shape[name] for name in axis)
        return cls(axis, ranks, _names(spec_of(operands.key)[-3]) == axis) if ranks > 1 else None


def varying_axes(*arrays: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of the arrays differs."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def vary_alike(tree: Any) -> Any:
    """Makes all arrays vary alike. Transposed, this sums the gradients of shared ones."""
    axes = varying_axes(tree)

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        if not missing:
            return x
        # XLA's CPU compiler aborts on a 16-bit sum over some of a mesh's axes.
        is_narrow = (
            x.dtype.itemsize == 2 and not jax.sharding.get_abstract_mesh().are_all_axes_manual
        )
        wide = x.astype(jnp.float32) if is_narrow else x
        return lax.pcast(wide, missing, to="varying").astype(x.dtype)

    return jax.tree.map(cast, tree)


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def on_shards(
    attend: Attend,
    operands: Operands,
    sinks: Array | None,
    with_residual: bool = False,
    with_max_logits: bool = False,
    split: TokenSplit | None = None,
) -> Results:
    """Runs `attend`, on each shard if the mesh is explicit. Results are sharded like the query.

    Without `split`, a shard has all the tokens.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((operands, sinks))]
    mesh = next((m for m in [jax.sharding.get_abstract_mesh(), *meshes] if m.explicit_axes), None)
    if mesh is None:
        return attend(*vary_alike((operands, sinks)))

    *batch, tokens, heads, features = spec_of(operands.query)
    if operands.value.shape[-1] % math.prod(mesh.shape[name] for name in _names(features)):
        features = None

    def result_specs(tokens: Any, features: Any) -> Any:
        scalars = (
            P(*batch, heads, tokens) if x else None for x in (with_residual, with_max_logits)
        )
        return Results(P(*batch, tokens, heads, features), *scalars)  # type: ignore[arg-type]

    out_specs = result_specs(tokens, features)

    own_tokens = tokens if split else None
    used = {name for entry in (*batch, own_tokens, heads) for name in _names(entry)}
    head_shards = math.prod(mesh.shape[name] for name in _names(heads))
    in_specs = _specs(operands, batch, heads, split), None if sinks is None else P(heads)

    def with_heads_for_all(operands: Operands) -> Operands:
        if operands.kv_heads % head_shards == 0:
            return operands
        repeats = math.lcm(operands.kv_heads, head_shards) // operands.kv_heads
        key, value = (jnp.repeat(x, repeats, axis=-2) for x in (operands.key, operands.value))
        return operands._replace(key=key, value=value)

    if mesh.manual_axes:
        # Inside shard_map, JAX can differentiate neither another one nor `auto_axes`. So the types
        # stay on, until `without_types` takes them off around each primitive.
        placed = jax.sharding.reshard((with_heads_for_all(operands), sinks), in_specs)
        return jax.sharding.reshard(attend(*vary_alike(placed)), out_specs)

    def on_each_shard(operands: Operands, sinks: Array | None) -> Results:
        if not used:
            return attend(*vary_alike((operands, sinks)))
        return jax.shard_map(
            lambda *local: attend(*vary_alike(local)),
            in_specs=in_specs,
            out_specs=result_specs(own_tokens, None),
            axis_names=used,
        )(with_heads_for_all(operands), sinks)

    # Any axis that the query does not name, a mapped one included, is left to XLA's partitioner.
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(on_each_shard, axes=mesh.explicit_axes, out_sharding=out_specs)
        return run(operands, sinks)


def spec_of(x: Array) -> P:
    return jax.typeof(x).sharding.spec


def without_types(
    function: Callable[..., list[Array]], out_specs: list[P]
) -> Callable[..., list[Array]]:
    """Leaves any explicit axes to XLA's partitioner."""
    if not (axes := jax.sharding.get_abstract_mesh().explicit_axes):
        return function
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=out_specs)


def _specs(operands: Operands, batch: list[Any], heads: Any, split: TokenSplit | None) -> Any:
    queries = split.axis if split else None
    keys = queries if split and split.has_keys else None

    def spec(name: str, x: Any) -> Any:
        if not isinstance(x, Array):
            return x
        if name in ("key", "value"):
            return P(*(batch if operands.page_table is None else [None]), keys, heads)
        if name == "query":
            return P(*batch, queries, heads)
        if name in SHAREABLE:
            entries = zip(x.shape, (*batch, heads, queries), strict=False)
            return P(*(None if n == 1 else entry for n, entry in entries))
        if name == "segment_ids":
            return P(*batch, queries)
        return P(*batch, heads) if name in ("seeds", "cache_factors") else P(*batch)

    return Operands(*map(spec, Operands._fields, operands))
