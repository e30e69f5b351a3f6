"""A rank attends its share of the queries to all the keys, in one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import Operands, Options, Results, accumulator_dtype
from jax_fattn._problem.mask_forms import ranges_within
from jax_fattn._problem.varying import vary_alike
from jax_fattn._problem.visibility import is_banded, visible_keys
from jax_fattn._transforms.dealing import (
    InPlace,
    Stripes,
    Zigzag,
    dealt_ids,
    ids_to_deal,
    is_even_in_place,
)
from jax_fattn._transforms.meshes import TokenSplit


def obstacle(operands: Operands, options: Options) -> str | None:
    """If the types split a problem's queries, what keeps a shard from attending just its own."""
    if (split := TokenSplit.of(operands)) is None:
        return None
    blocks, size = operands.block_mask, options.block_size
    found = {
        # JAX cannot differentiate one shard_map inside another.
        "an enclosing shard_map": bool(jax.sharding.get_abstract_mesh().manual_axes),
        "symbolic shapes": not operands.is_static,
        "no tokens": operands.is_empty,
        "pages or ragged sequences": operands.page_table is not None or operands.spans is not None,
        "dropout": operands.seeds is not None,
        "alibi_slopes": operands.slopes is not None,
        "a block_mask whose blocks straddle shards": blocks is not None
        and size is not None
        and operands.is_static
        and blocks.shape[-2] > 1
        and operands.q_len % (split.ranks * size[0]) != 0,
    }
    return next((name for name, is_there in found.items() if is_there), None)


def with_all_keys(operands: Operands, axis: Any) -> Operands:
    return operands._replace(
        key=_gathered(axis, operands.key), value=_gathered(axis, operands.value)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gathered(axis: Any, x: Array) -> Array:
    return lax.all_gather(x, axis, axis=x.ndim - 3, tiled=True)


@_gathered.defjvp
def _gather_widely(axis: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Transposed, this is a reduce-scatter that does not round each rank's addition to 16 bits."""
    (x,), (dx,) = primals, tangents
    gather = functools.partial(lax.all_gather, axis_name=axis, axis=x.ndim - 3, tiled=True)
    # JAX 0.10 and 0.11 cannot lower the reduce-scatter of an array whose type is sharded.
    if any(spec := jax.typeof(x).sharding.spec):
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        gather = jax.sharding.auto_axes(gather, axes=explicit, out_sharding=spec)
    return _gathered(axis, x), gather(dx.astype(accumulator_dtype(x.dtype))).astype(x.dtype)


def attend_own_queries(
    attend: Callable[[Operands, Options], Results], operands: Operands, options: Options, axis: Any
) -> Results:
    """`operands` have all the keys, their ids, and this rank's share of whatever has queries.

    Lengths and the band are those of the whole sequence.
    """
    dealing = _dealing(operands, options, axis)
    placed = _by_position(operands, options, dealing)
    query, ids = dealing.deal((operands.query, ids_to_deal(operands.segment_ids)))
    placed = placed._replace(query=query, segment_ids=dealt_ids(ids))
    left = None if placed.chunk_starts is None else options.left
    options = options.replace(left=None, right=None, bottom_right=False, chunk_left=left)
    out, *scalars, weights = attend(vary_alike(placed), options)
    out, scalars = dealing.collect((out, jax.tree.map(lambda x: x.mT[..., None], scalars)))
    results = Results(out, *jax.tree.map(lambda x: x[..., 0].mT, scalars))
    return results._replace(key_weights=weights)


def _dealing(operands: Operands, options: Options, axis: Any) -> InPlace:
    tokens, has_ids = operands.q_len, operands.segment_ids is not None
    matrices = (operands.bias, operands.mask, operands.block_mask)
    # An array of pairs would cost more to move than it saves, and padding must stay at the end.
    is_bound = any(x is not None and x.shape[-2] > 1 for x in matrices)
    is_bound |= operands.q_lengths is not None or lax.axis_size(axis) == 1 or tokens == 1
    is_bound |= operands.key_indices is not None  # Every query has as many keys.
    forms = (operands.window, operands.key_ranges, operands.mask_mod)
    may_be_causal = any(x is not None for x in forms)
    if is_bound or is_even_in_place(options, has_ids or may_be_causal, tokens):
        return InPlace(axis, tokens)
    is_causal = options.right == 0 and not has_ids and not may_be_causal
    return (Zigzag if is_causal else Stripes)(axis, tokens)


def _by_position(operands: Operands, options: Options, dealing: InPlace) -> Operands:
    """Ranges for the dealt queries replace all that depends on their positions."""
    ranks, tokens = lax.axis_size(dealing.axis), operands.q_len
    ranges = operands.key_ranges
    ranges = None if ranges is None else dealing.deal(ranges.swapaxes(-3, -2)).swapaxes(-3, -2)
    if is_banded(operands, options):
        shape = (*operands.batch, ranks * tokens, *operands.query.shape[-2:])
        whole = operands._replace(query=jax.ShapeDtypeStruct(shape, operands.query.dtype))  # type: ignore[arg-type]
        first, last = visible_keys(whole, options, dealing.positions())
        start, end = (x[..., None, :, None].clip(0, operands.kv_len) for x in (first, last + 1))
        ranges = ranges_within(ranges, start, end)
    placed = operands._replace(key_ranges=ranges, window=None)
    placed = placed.with_mods(lambda x: x.at_tokens(operands.query.ndim, dealing.positions(), None))
    if operands.q_lengths is not None:
        own = operands.q_lengths.clip(0, ranks * tokens) - lax.axis_index(dealing.axis) * tokens
        placed = placed._replace(q_lengths=own)
    is_plain = len(jax.tree.leaves(operands._replace(scales=None))) == 3
    is_plain &= operands.score_mod is None and operands.mask_mod is None
    is_plain &= ranks * tokens <= operands.kv_len
    if is_plain and options.right == 0 and not options.bottom_right:
        starts = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*operands.batch, x.size)), dealing.starts()
        )
        placed = placed._replace(chunk_starts=starts)
    return placed
