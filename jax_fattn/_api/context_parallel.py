"""`context_parallel_attention`: one sequence split over several devices."""

import functools
import math
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fattn._api import arguments
from jax_fattn._api.attention import Integers, Window, prepare
from jax_fattn._api.canonical import band, simplify_band
from jax_fattn._problem import Implementation, Operands, Options, Results
from jax_fattn._transforms.core import attend_locally
from jax_fattn._transforms.debug_checks import checked_as_a_whole
from jax_fattn._transforms.marks import marked
from jax_fattn._transforms.meshes import on_shards, vary_alike
from jax_fattn._transforms.ring import ring_attention


def context_parallel_attention(
    query: Annotated[ArrayLike, "*B T N D"],
    key: Annotated[ArrayLike, "*B S K D"],
    value: Annotated[ArrayLike, "*B S K Dv"],
    *,
    axis_name: Any,
    strategy: Literal["ring", "all_to_all"] = "ring",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    logits_soft_cap: float | None = None,
    implementation: Implementation = None,
    segment_ids: Annotated[Integers, "*B T"] = None,
    sinks: Annotated[ArrayLike, "N"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
) -> Array:
    """`attention` inside `jax.shard_map`, with the tokens split over an axis in natural order.

    The arrays are this rank's share. The other keywords are `attention`'s, over the whole sequence.

    Args:
      axis_name: the mesh axis that splits the tokens of query, key, value and `segment_ids`.
      strategy: `"ring"` passes keys and values from rank to rank, and works with any number of
        heads. `"all_to_all"` gives each rank all tokens of some heads; it needs the ranks to
        divide the query heads, and alone takes `segment_ids`, `sinks` and dropout.

    Returns:
      This rank's share of the output.
    """
    strategy = arguments.choice("strategy", strategy, ("ring", "all_to_all"))
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name {axis_name!r} is no axis of an enclosing jax.shard_map. Call "
            "context_parallel_attention inside one that splits the tokens over it."
        ) from None
    query, key, value = arguments.query_key_value(query, key, value)
    arguments.refuse_fp8("context_parallel_attention", query)
    if strategy == "ring":
        _check_axis_order(axis_name)
    elif isinstance(segment_ids, jax.Array) and segment_ids.ndim > 0:
        segment_ids = _narrowed_alike(arguments.integers("segment_ids", segment_ids), axis_name)
    call = prepare(
        query,
        key,
        value,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        implementation=implementation,
        segment_ids=segment_ids,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
    )
    left, right = band(local_window_size, is_causal)
    options = call.options.replace(left=left, right=right)
    if strategy == "ring":
        _check_ring(call.operands, call.sinks, options)
    local = _ring if strategy == "ring" else _all_to_all
    operands, sinks, options = marked(call.operands, call.sinks, options)
    out = on_shards(functools.partial(local, options, axis_name), operands, sinks).out
    return out.reshape(out.shape[call.added_dims :])


def _check_axis_order(axis: Any) -> None:
    """`ppermute` numbers the ranks in the mesh's order, and `axis_index` in the tuple's."""
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    in_order = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)
    if len(in_order) == len(names) and in_order != names:
        raise ValueError(
            f"On the ring, axis_name {axis!r} must be in the mesh's order. Split the tokens over "
            f"{in_order!r}."
        )


def _narrowed_alike(ids: Array, axis: Any) -> Array:
    """Wide ids are renumbered, which all ranks must do in the same way."""
    if jnp.can_cast(ids.dtype, jnp.int32):
        return ids
    whole = arguments.narrow_ids(lax.all_gather(ids, axis, axis=ids.ndim - 1, tiled=True))
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(axis) * ids.shape[-1], ids.shape[-1], -1)


def _check_ring(operands: Operands, sinks: Array | None, options: Options) -> None:
    extras = {"segment_ids": operands.segment_ids, "sinks": sinks, "dropout_rate": operands.seeds}
    if given := [name for name, x in extras.items() if x is not None]:
        raise ValueError(f'The ring takes no {" or ".join(given)}. Use strategy="all_to_all".')
    if options.has_band and operands.q_len != operands.kv_len:
        raise ValueError(
            "On the ring, is_causal and local_window_size need as many queries as keys, but a rank "
            f'has {operands.q_len} and {operands.kv_len}. Use strategy="all_to_all".'
        )
    if min(options.left or 0, options.right or 0) < 0:
        raise ValueError(
            f"On the ring, local_window_size cannot be negative, but is ({options.left}, "
            f"{options.right}). None leaves a side open."
        )


@checked_as_a_whole
@functools.partial(jax.jit, static_argnums=(0, 1))
def _ring(options: Options, axis: Any, operands: Operands, sinks: None) -> Results:
    if operands.is_empty:
        return attend_locally(operands, sinks, options, with_residual=False)
    arrays, _ = vary_alike((operands[:3], lax.axis_index(axis)))
    return Results(ring_attention(arrays[0], arrays[1], arrays[2], options, axis))


@checked_as_a_whole
@functools.partial(jax.jit, static_argnums=(0, 1))
def _all_to_all(options: Options, axis: Any, operands: Operands, sinks: Array | None) -> Results:
    ranks, rank = lax.axis_size(axis), lax.axis_index(axis)
    (operands, sinks), _ = vary_alike(((operands, sinks), rank))
    if operands.is_empty:
        return attend_locally(operands, sinks, options, with_residual=False)
    if operands.q_heads % ranks:
        raise ValueError(
            f'strategy="all_to_all" needs the {ranks} ranks of {axis!r} to divide the '
            f'{operands.q_heads} heads that query has on each device. Use strategy="ring".'
        )
    # Ranks take turns at the key/value heads, so that a sharding of the heads survives the trip.
    kv_heads, tokens_axis = math.lcm(operands.kv_heads, ranks), len(operands.batch)

    def by_rank(x: Array, heads_axis: int) -> Array:
        shape = (*x.shape[:heads_axis], kv_heads // ranks, ranks, -1, *x.shape[heads_axis + 1 :])
        return x.reshape(shape)

    def all_tokens(x: Array) -> Array:
        if x.shape[-2] < kv_heads:
            x = jnp.repeat(x, kv_heads // x.shape[-2], -2)
        x = by_rank(x, tokens_axis + 1)
        x = lax.all_to_all(x, axis, tokens_axis + 2, tokens_axis, tiled=True)
        return lax.collapse(x, tokens_axis + 1, tokens_axis + 4)

    def own_heads(x: Array | None, heads_axis: int) -> Array | None:
        if x is None:
            return None
        x = lax.dynamic_slice_in_dim(by_rank(x, heads_axis), rank, 1, heads_axis + 1)
        return lax.collapse(x, heads_axis, heads_axis + 3)

    query, key, value = map(all_tokens, (operands.query, operands.key, operands.value))
    if (ids := operands.segment_ids) is not None:
        ids = lax.all_gather(ids, axis, axis=tokens_axis, tiled=True)
    seeds = own_heads(operands.seeds, tokens_axis)
    whole = Operands(query, key, value, segment_ids=ids, seeds=seeds)
    out = attend_locally(whole, own_heads(sinks, 0), simplify_band(whole, options), False).out
    out = out.reshape(*out.shape[:-2], kv_heads // ranks, 1, -1, out.shape[-1])
    out = lax.all_to_all(out, axis, tokens_axis, tokens_axis + 2, tiled=True)
    return Results(lax.collapse(out, tokens_axis + 1, tokens_axis + 4))
