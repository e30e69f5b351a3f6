"""Fits a problem to the mesh that its arrays' types name, so that the floors below need not."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P

from jax_fattn._problem import SHAREABLE, Operands, Options, Results
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.varying import vary_alike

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


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def on_shards(
    attend: Attend,
    operands: Operands,
    sinks: Array | None,
    options: Options,
    with_residual: bool = False,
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
        wanted = with_residual, options.return_max_logits
        scalars: Any = (P(*batch, heads, tokens) if x else None for x in wanted)
        weights: Any = P(*batch, tokens, heads) if options.return_key_weights else None
        out: Any = P(*batch, tokens, heads, features)
        return Results(out, next(scalars), next(scalars), key_weights=weights)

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
        if (indices := operands.key_indices) is not None and indices.shape[-2] > 1:
            indices = jnp.repeat(indices, repeats, axis=-2)
        return operands._replace(key=key, value=value, key_indices=indices)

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

    def shared(shape: tuple[int, ...], entries: tuple[Any, ...]) -> P:
        return P(*(None if n == 1 else entry for n, entry in zip(shape, entries, strict=False)))

    def spec(name: str, x: Any) -> Any:
        if isinstance(x, Mod):  # Its terms are small, and each shard takes those of its tokens.
            return jax.tree.map(lambda term: shared(term.shape, (*batch, heads)), x)
        if not isinstance(x, Array):
            return x
        if name in ("key", "value"):
            return P(*(batch if operands.page_table is None else [None]), keys, heads)
        if name == "query":
            return P(*batch, queries, heads)
        if name in SHAREABLE:
            return shared(x.shape, (*batch, heads, queries))
        if name == "key_indices":
            return P(*batch, queries, heads if x.shape[-2] > 1 else None)
        if name == "segment_ids":
            return P(*batch, queries)
        return P(*batch, heads) if name in ("seeds", "cache_factors") else P(*batch)

    return Operands(*map(spec, Operands._fields, operands))
