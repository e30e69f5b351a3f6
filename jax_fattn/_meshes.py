"""Fits a problem to the mesh that its arrays' types name, so that the floors below need not."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jax_fattn._problem import Operands

Attend = Callable[[Operands, Array | None], tuple[Array, Array | None]]


def varying_axes(*arrays: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of the arrays differs."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def vary_alike(tree: Any) -> Any:
    """Makes all arrays vary alike. Transposed, this sums the gradients of shared ones."""
    axes = varying_axes(tree)

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def on_shards(
    attend: Attend, operands: Operands, sinks: Array | None, with_residual: bool
) -> tuple[Array, Array | None]:
    """Runs `attend`, on each shard if the mesh is explicit. Results are sharded like the query."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((operands, sinks))]
    mesh = next((m for m in [jax.sharding.get_abstract_mesh(), *meshes] if m.explicit_axes), None)
    if mesh is None:
        return attend(*vary_alike((operands, sinks)))

    *batch, tokens, heads, features = jax.typeof(operands.query).sharding.spec
    if operands.value.shape[-1] % math.prod(mesh.shape[name] for name in _names(features)):
        features = None
    out_specs = (
        P(*batch, tokens, heads, features),
        P(*batch, heads, tokens) if with_residual else None,
    )

    def without_types(operands: Operands, sinks: Array | None) -> tuple[Array, Array | None]:
        used = {name for entry in (*batch, heads) for name in _names(entry)}
        if not used:
            return attend(*vary_alike((operands, sinks)))
        head_shards = math.prod(mesh.shape[name] for name in _names(heads))
        if (repeats := math.lcm(operands.kv_heads, head_shards) // operands.kv_heads) > 1:
            key, value = (jnp.repeat(x, repeats, axis=-2) for x in (operands.key, operands.value))
            operands = operands._replace(key=key, value=value)
        return jax.shard_map(
            lambda *local: attend(*vary_alike(local)),
            in_specs=(_specs(operands, batch, heads), None if sinks is None else P(heads)),
            out_specs=(P(*batch, None, heads), P(*batch, heads) if with_residual else None),
            axis_names=used,
        )(operands, sinks)

    # Any axis that the query does not name, a mapped one included, is left to XLA's partitioner.
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(without_types, axes=mesh.explicit_axes, out_sharding=out_specs)
        return run(operands, sinks)


def _specs(operands: Operands, batch: list[Any], heads: Any) -> Any:
    def spec(name: str, x: Array | None) -> P | None:
        if x is None:
            return None
        if name in ("key", "value") and operands.page_table is not None:
            return P(None, None, heads)
        if name in ("query", "key", "value"):
            return P(*batch, None, heads)
        if name in ("bias", "mask"):
            return P(
                *(None if n == 1 else e for n, e in zip(x.shape, (*batch, heads), strict=False))
            )
        return P(*batch, heads) if name == "seeds" else P(*batch)

    return Operands(*map(spec, Operands._fields, operands))  # type: ignore[arg-type]
