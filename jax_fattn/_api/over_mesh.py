"""Runs a model's attention over the ranks of a mesh axis."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from jax_fattn._api import arguments
from jax_fattn._api.context_parallel import attend_over_ranks, context_parallel_attention
from jax_fattn._api.mods import read_function

_OPTIONS = {
    *inspect.signature(context_parallel_attention).parameters,
    "precision",
    "shared_dropout",
}


def attend_in_parallel(
    query: Array, key: Array, value: Array, axis: Any, options: dict[str, Any]
) -> Array:
    options = {name: x for name, x in options.items() if x is not None}
    if refused := sorted(set(options) - _OPTIONS):
        raise ValueError(
            f"With axis_name, attention takes no {' or '.join(refused)}. Pass is_causal, "
            "local_window_size or segment_ids, or leave axis_name out."
        )
    mesh, names = jax.sharding.get_abstract_mesh(), set(jax.tree.leaves(axis))
    if not names <= set(mesh.axis_names) - set(mesh.manual_axes):
        return attend_over_ranks(query, key, value, axis_name=axis, **options)

    tokens = P(*[None] * (query.ndim - 3), axis)
    by_token = {"query": query, "key": key, "value": value}
    if (ids := options.pop("segment_ids", None)) is not None:
        ids = arguments.narrow_ids(arguments.integers("segment_ids", ids))
        by_token["segment_ids"] = jnp.broadcast_to(ids, query.shape[:-2])
    shared: dict[str, Any] = {
        name: options.pop(name) for name in ("sinks", "dropout_rng") if name in options
    }

    # On an explicit mesh, what runs in a shard_map may not close over arrays.
    for name in sorted({"score_mod", "mask_mod"} & set(options)):
        function = read_function(name, options.pop(name))
        shared[name] = jax.sharding.reshard(function, P()) if mesh.explicit_axes else function

    def on_rank(by_token: dict[str, Any], shared: dict[str, Any]) -> Array:
        return attend_over_ranks(**by_token, **shared, axis_name=axis, **options)

    split = jax.shard_map(on_rank, in_specs=(tokens, P()), out_specs=tokens, axis_names=names)
    return split(
        jax.tree.map(lambda x: _with_tokens_split(x, axis, query.ndim - 3), by_token), shared
    )


def _with_tokens_split(x: Array, axis: Any, position: int) -> Array:
    """shard_map splits an automatic axis by itself, but wants to find an explicit one split."""
    if not set(jax.tree.leaves(axis)) <= set(jax.sharding.get_abstract_mesh().explicit_axes):
        return x
    spec = jax.typeof(x).sharding.spec
    return jax.sharding.reshard(x, P(*spec[:position], axis, *spec[position + 1 :]))
