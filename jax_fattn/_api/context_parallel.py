"""`context_parallel_attention`: one sequence split over several devices."""

import functools
from typing import Annotated, Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fattn._api import arguments
from jax_fattn._api.attention import prepare
from jax_fattn._api.canonical import band, simplify_band
from jax_fattn._api.keywords import Integers, MaskMod, Quantization, ScoreMod, Window
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem import Operands, Options, Results
from jax_fattn._problem.varying import vary_alike
from jax_fattn._transforms.core import attend_locally, attend_on_rank
from jax_fattn._transforms.debug_checks import checked_as_a_whole
from jax_fattn._transforms.marks import marked
from jax_fattn._transforms.meshes import TokenSplit, on_shards
from jax_fattn._transforms.own_heads import attend_own_heads
from jax_fattn._transforms.ring import ring_attention

Strategy = Literal["ring", "all_gather", "all_to_all"]


def context_parallel_attention(
    query: Annotated[ArrayLike, "*B T N D"],
    key: Annotated[ArrayLike, "*B S K D"],
    value: Annotated[ArrayLike, "*B S K Dv"],
    *,
    axis_name: Any,
    strategy: Strategy = "ring",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    logits_soft_cap: float | None = None,
    implementation: Implementation = None,
    segment_ids: Annotated[Integers, "*B T"] = None,
    sinks: Annotated[ArrayLike, "N"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    score_mod: ScoreMod = None,
    mask_mod: MaskMod = None,
    quantization: Quantization = None,
) -> Array:
    """`attention` inside `jax.shard_map`, with the tokens split over an axis in natural order.

    The arrays are this rank's share. The other keywords are `attention`'s, over the whole sequence.

    Args:
      axis_name: the mesh axis that splits the tokens of query, key, value and `segment_ids`.
      strategy: `"ring"` passes keys and values from rank to rank, beside its kernels. It
        takes no dropout. `"all_gather"` gives each rank all the keys and values, which suits
        grouped heads. `"all_to_all"` gives each rank all the tokens of some heads, and pads the
        heads if the ranks do not divide them.

    Returns:
      This rank's share of the output.
    """
    return attend_over_ranks(**locals())


def attend_over_ranks(
    query: Any,
    key: Any,
    value: Any,
    *,
    axis_name: Any,
    strategy: Any = "ring",
    is_causal: Any = False,
    local_window_size: Any = None,
    segment_ids: Any = None,
    precision: Any = None,
    **options: Any,
) -> Array:
    """Also takes flax's `precision` and `shared_dropout`."""
    strategy = arguments.choice("strategy", strategy, get_args(Strategy))
    try:
        ranks = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name {axis_name!r} is no axis of an enclosing jax.shard_map. Call "
            "context_parallel_attention inside one that splits the tokens over it."
        ) from None
    query, key, value = arguments.query_key_value(query, key, value)
    arguments.refuse_fp8("context_parallel_attention", query)
    if strategy != "all_to_all":
        _check_axis_order(axis_name)
    ids = _ids(segment_ids, query, key, axis_name)
    call = prepare(query, key, value, segment_ids=ids, kv_segment_ids=ids, ranks=ranks, **options)
    if strategy == "ring" and call.operands.seeds is not None:
        raise ValueError(
            'The ring takes no dropout_rate. Use strategy="all_gather" or "all_to_all".'
        )
    left, right = band(local_window_size, is_causal)
    whole = call.options.replace(
        left=left, right=right, precision=precision or call.options.precision
    )
    operands, sinks, whole = marked(
        call.operands._replace(kv_segment_ids=None), call.sinks, whole, is_ring=strategy == "ring"
    )
    attend = functools.partial(_attend, strategy, whole, axis_name)
    out = on_shards(attend, operands, sinks, whole).out
    return out.reshape(out.shape[call.added_dims :])


def _check_axis_order(axis: Any) -> None:
    """`ppermute` numbers the ranks in the mesh's order, and `axis_index` in the tuple's."""
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    in_order = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)
    if len(in_order) == len(names) and in_order != names:
        raise ValueError(
            f"axis_name {axis!r} must be in the mesh's order. Split the tokens over {in_order!r}."
        )


def _ids(given: Any, query: Array, key: Array, axis: Any) -> Any:
    if given is None:
        return None
    if query.shape[-3:-2] != key.shape[-3:-2]:
        raise ValueError(
            f"segment_ids needs as many queries as keys, but a rank has query {query.shape} and "
            f"key {key.shape}."
        )
    ids = arguments.integers("segment_ids", given)
    if not isinstance(ids, jax.Array) or ids.ndim == 0 or jnp.can_cast(ids.dtype, jnp.int32):
        return ids
    # Wide ids are renumbered, which all ranks must do in the same way.
    whole = arguments.narrow_ids(lax.all_gather(ids, axis, axis=ids.ndim - 1, tiled=True))
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(axis) * ids.shape[-1], ids.shape[-1], -1)


@checked_as_a_whole
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(
    strategy: Strategy, options: Options, axis: Any, operands: Operands, sinks: Array | None
) -> Results:
    if operands.is_empty:
        return attend_locally(operands, sinks, options, with_residual=False)
    (operands, sinks), _ = vary_alike(((operands, sinks), lax.axis_index(axis)))
    if strategy == "ring":
        return Results(ring_attention(operands, sinks, options, axis))
    if strategy == "all_gather":
        return _all_gather(operands, sinks, options, axis)

    def attend(whole: Operands, sinks: Array | None) -> Array:
        return attend_locally(whole, sinks, simplify_band(whole, options), with_residual=False).out

    return Results(attend_own_heads(attend, operands, sinks, axis))


def _all_gather(operands: Operands, sinks: Array | None, options: Options, axis: Any) -> Results:
    if (ids := operands.segment_ids) is not None:
        all_ids = lax.all_gather(ids, axis, axis=ids.ndim - 1, tiled=True)
        operands = operands._replace(kv_segment_ids=all_ids)
    if operands.seeds is not None:  # Each rank counts its queries from 0.
        operands = operands._replace(
            seeds=operands.seeds + lax.axis_index(axis).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
        )
    split = TokenSplit(axis, lax.axis_size(axis), has_keys=True)
    return attend_on_rank(operands, sinks, options, False, split)
