"""The backward of the XLA engine: for each block of queries, a few tiles across the keys.

It holds twice as many tiles of logits as the forward, so it cuts long rows into parts. Its blocks
then take more queries, since squarer tiles make faster products. Where keys are hidden, it gathers
the visible tiles instead, a few at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.native.limits import MOST_SHORT_TOKENS
from jax_fattn._engines.xla.block_loop import (
    QUERIES_PER_BLOCK,
    Block,
    BlockLoop,
    Keys,
    Logits,
    even_share,
    merge_heads,
    tokens_first,
)
from jax_fattn._engines.xla.key_store import KeyStore
from jax_fattn._engines.xla.listed_keys import Differentiable, ListedKeys
from jax_fattn._engines.xla.visible_tiles import VisibleTiles
from jax_fattn._problem import Cotangents, Gradients, Operands, Options, sum_to_shape
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.remainders import delta_of

_KEYS_PER_PART, _MOST_PARTS = 1024, 4
# A share of the tiles. Gathered ones take 1.6 times as long on an H200, and causal parts skip some.
_GPU_GATHERS_BELOW = 0.4


class _Rows(NamedTuple):
    block: Block
    dout: Array
    delta: Array  # Less the next.
    dresidual: Array
    residual: Array  # +inf for a query with no keys, which makes its probabilities zero.
    remainder: Array  # The residual's.
    reach: Array | None  # In float16, this is about the most that an entry of dS can be.
    dslopes: Array | None  # Zeros, if each query's share of it is wanted.


class _Part(NamedTuple):
    span: slice
    keys: Keys


def backward(
    operands: Operands,
    cotangents: Cotangents,
    options: Options,
    with_dbias: bool,
    with_dslopes: bool = False,
    trained_terms: tuple[int, ...] = (),
    is_on_gpu: bool = False,
    delta: Array | None = None,
) -> Gradients:
    """The output and the residual may cover more keys than these, as on a ring.

    A caller that differentiates this gives `delta_of(cotangents)` itself, with its tangent.
    """
    # Else XLA cuts the queries for both directions in one slow kernel, before the forward.
    query, out = lax.optimization_barrier((operands.query, cotangents.out))
    loop = BlockLoop(operands._replace(query=query), options)
    rows = _rows_of(loop, cotangents._replace(out=out), with_dslopes, delta)
    dmod = loop.score_mod and jax.tree.map(jnp.zeros_like, loop.score_mod.trained(trained_terms))
    grads = _gradients(loop, rows, with_dbias, dmod, is_on_gpu)
    grads = grads._replace(score_mod=jax.tree.map(merge_heads, grads.score_mod))
    if grads.slopes is None or operands.slopes is None:
        return grads
    dslopes = sum_to_shape(merge_heads(grads.slopes), operands.slopes.shape)
    return grads._replace(slopes=dslopes.astype(operands.slopes.dtype))


def _gradients(
    loop: BlockLoop, rows: _Rows, with_dbias: bool, dmod: Mod | None, is_on_gpu: bool
) -> Gradients:
    """`dmod` has zeros for the trained terms of the score_mod."""
    if rows.block.key_indices is not None:
        return _over_listed_keys(loop, rows, with_dbias, dmod)
    sums_delta = (with_dbias and loop.operands.has_wide_key_bias) or (is_on_gpu and _is_short(loop))
    in_parts = functools.partial(_over_parts, loop, rows, with_dbias, dmod, sums_delta)
    if with_dbias or not VisibleTiles.pays(loop):
        return in_parts()
    tiles = VisibleTiles(loop)
    gathered = functools.partial(_over_visible_tiles, loop, rows, dmod, tiles)
    if not is_on_gpu or tiles.is_count_known:
        return gathered()
    return lax.cond(tiles.share() < _GPU_GATHERS_BELOW, gathered, in_parts)


def _over_listed_keys(
    loop: BlockLoop, rows: _Rows, with_dbias: bool, dmod: Mod | None
) -> Gradients:
    listed = ListedKeys(loop, rows.block)

    def zeros(block: Block) -> Differentiable:
        stored = listed.stored(block)
        wanted = stored if with_dbias else stored._replace(shared_bias=None, own_bias=None)
        return jax.tree.map(lambda x: jnp.zeros_like(x, loop.wide), wanted)

    def step(totals: Any, rows: _Rows) -> tuple[Any, Any]:
        block, keys = listed.at(rows.block)
        like, scatter = jax.vjp(functools.partial(listed.gathered, rows.block), zeros(rows.block))
        bias = like.own_bias if like.shared_bias is None else like.shared_bias
        wanted = Gradients(block.query, like.key, like.value, bias, score_mod=totals[-1])
        own = _tile_gradients(loop, rows._replace(block=block), keys, wanted)
        dbiases = (None if x is None else own.bias for x in like[2:])
        ((*summed, dbias),) = scatter(Differentiable(own.key, own.value, *dbiases))
        totals = jax.tree.map(jnp.add, totals, (*summed, own.score_mod))
        return totals, (loop.scaled(own.query).astype(loop.dtype), dbias, own.slopes)

    totals = *zeros(rows.block)[:3], dmod
    totals, (dquery, dbias, dslopes) = loop.scan(step, totals, rows, listed.most_queries)
    dkey, dvalue, dshared, dmod = totals
    dkey, dvalue = loop.scaled(dkey).astype(loop.dtype), dvalue.astype(loop.dtype)
    if with_dbias and (bias := loop.operands.bias) is not None:
        dbias = merge_heads(dshared if dbias is None else dbias).astype(bias.dtype)
    return Gradients(tokens_first(dquery), dkey, dvalue, dbias, dslopes, None, dmod)


def _over_visible_tiles(
    loop: BlockLoop, rows: _Rows, dmod: Mod | None, tiles: VisibleTiles
) -> Gradients:
    store = KeyStore(loop, rows.block, is_widened=False)
    chunk = tiles.chunk()

    def step(totals: Any, rows: _Rows) -> tuple[Any, Any]:
        order = tiles.order(rows.block)
        # The last chunk is filled up with tiles past the end.
        widths = [(0, 0)] * (order.ndim - 1) + [(0, -tiles.total % chunk)]
        order = jnp.pad(order, widths, constant_values=tiles.total)

        def add_chunk(index: Any, sums: Gradients) -> Gradients:
            position = tiles.positions(lax.dynamic_slice_in_dim(order, index * chunk, chunk, -1))
            block, keys = store.at(rows.block, position)
            own = _tile_gradients(loop, rows._replace(block=block), keys, sums)
            dkey, dvalue = (
                _add_at(sums.key, position, own.key),
                _add_at(sums.value, position, own.value),
            )
            return Gradients(
                sums.query + own.query, dkey, dvalue, *jax.tree.map(jnp.add, sums[3:], own[3:])
            )

        sums = Gradients(jnp.zeros_like(rows.block.query, loop.wide), *totals[:2])
        sums = sums._replace(slopes=rows.dslopes, score_mod=totals[2])
        chunks = 1 if tiles.is_count_known else -(-tiles.count(rows.block) // chunk)
        sums = lax.fori_loop(0, chunks, add_chunk, sums)
        return (*sums[1:3], sums.score_mod), (
            loop.scaled(sums.query).astype(loop.dtype),
            sums.slopes,
        )

    totals = tuple(jnp.zeros_like(x.swapaxes(-3, -2), loop.wide) for x in loop.operands[1:3])
    (dkey, dvalue, dmod), (dquery, dslopes) = loop.scan(step, (*totals, dmod), rows)
    dkey, dvalue = (x.swapaxes(-3, -2).astype(loop.dtype) for x in (loop.scaled(dkey), dvalue))
    return Gradients(tokens_first(dquery), dkey, dvalue, None, dslopes, None, dmod)


def _add_at(total: Array, position: Array, vectors: Array) -> Array:
    def add(total: Array, position: Array, vectors: Array) -> Array:
        return total.at[position].add(vectors, mode="drop")

    for _ in total.shape[:-2]:
        add = jax.vmap(add)
    return add(total, jnp.broadcast_to(position, vectors.shape[:-1]), vectors)


def _over_parts(
    loop: BlockLoop, rows: _Rows, with_dbias: bool, dmod: Mod | None, sums_delta: bool
) -> Gradients:
    operands, parts = loop.operands, _parts_of(loop, rows.block)

    def zeros(arrays: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(x, loop.wide), arrays)

    def step(carry: Any, rows: _Rows) -> tuple[Any, Any]:
        totals, dmod = carry
        dquery, dslopes, new_totals, dbias = zeros(rows.block.query), rows.dslopes, [], []
        if sums_delta:
            rows = rows._replace(delta=_summed_delta(loop, rows, parts))
        for part, (dkey, dvalue, dshared) in zip(parts, totals, strict=True):
            tile = _tile_of(rows, part)
            bias = tile.block.bias
            sums = Gradients(dquery, dkey, dvalue, dshared, dslopes, None, dmod)
            if with_dbias and bias is not None:
                sums = sums._replace(bias=zeros(bias))
            add = functools.partial(_add_tile, loop, tile, part)
            may_see = _may_see(loop, rows.block, part.span) if len(parts) > 1 else None
            sums = add(sums) if may_see is None else lax.cond(may_see, add, lambda x: x, sums)
            if part is not parts[-1]:
                # This keeps XLA to one tile at a time.
                sums, rows = lax.optimization_barrier((sums, rows))
            dquery, dslopes, dmod = sums.query, sums.slopes, sums.score_mod
            new_totals.append((sums.key, sums.value, None if dshared is None else sums.bias))
            if bias is not None and sums.bias is not None:
                dbias.append(sums.bias.astype(bias.dtype))
        return (new_totals, dmod), (loop.scaled(dquery).astype(loop.dtype), dbias, dslopes)

    def join(sums: Any) -> Array:
        return jnp.concatenate([x.swapaxes(-3, -2).astype(loop.dtype) for x in sums], -3)

    totals = zeros([(keys.key, keys.value, keys.bias if with_dbias else None) for _, keys in parts])
    most = QUERIES_PER_BLOCK * max(len(parts), 2) // 2
    (totals, dmod), (dquery, dbias, dslopes) = loop.scan(step, (totals, dmod), rows, most)
    dkey, dvalue, dshared = zip(*totals, strict=True)
    grads = Gradients(
        tokens_first(dquery), join(map(loop.scaled, dkey)), join(dvalue), None, dslopes, None, dmod
    )
    if not with_dbias or operands.bias is None:
        return grads
    dbias = merge_heads(jnp.concatenate(dbias or dshared, -1))
    return grads._replace(bias=dbias.astype(operands.bias.dtype))


def _rows_of(
    loop: BlockLoop, cotangents: Cotangents, with_dslopes: bool, delta: Array | None
) -> _Rows:
    out, residual, dout, dresidual, remainders, _ = cotangents
    is_dead, reach = residual == -jnp.inf, None
    dresidual = jnp.zeros_like(residual) if dresidual is None else dresidual
    if loop.dtype == jnp.float16:
        bound = abs(dout).astype(loop.wide) * jnp.maximum(abs(out), 1).astype(loop.wide)
        reach = lax.stop_gradient(jnp.where(is_dead, 0, bound.sum(-1).mT + abs(dresidual)))
    scalars = (
        (delta_of(cotangents) if delta is None else delta) - dresidual,
        dresidual,
        jnp.where(is_dead, jnp.inf, residual),
        jnp.where(
            is_dead, 0, jnp.zeros_like(residual) if remainders is None else remainders.residual
        ),
        reach,
        jnp.zeros_like(residual) if with_dslopes else None,
    )
    by_group = jax.tree.map(lambda x: loop.split_heads(x[..., None]), scalars)
    return _Rows(loop.per_query(), loop.heads_first(dout), *by_group)


def _parts_of(loop: BlockLoop, block: Block) -> list[_Part]:
    operands, whole = loop.operands, loop.per_key(block)

    def part(span: slice) -> _Part:
        key, value = (x[..., span, :, :].swapaxes(-3, -2) for x in (operands.key, operands.value))
        return _Part(span, Keys(key, value, span.start, *_cut(whole[3:], span)))

    if not isinstance(kv_len := operands.kv_len, int):
        return [part(slice(0, None))]
    size = even_share(kv_len, min(max(kv_len // _KEYS_PER_PART, 1), _MOST_PARTS))
    return [part(slice(start, start + size)) for start in range(0, kv_len, size)]


def _cut(arrays: Any, span: slice) -> Any:
    return jax.tree.map(lambda x: x[..., span], arrays)


def _tile_of(rows: _Rows, part: _Part) -> _Rows:
    bias, mask = _cut((rows.block.bias, rows.block.mask), part.span)
    return rows._replace(block=rows.block._replace(bias=bias, mask=mask))


def _is_short(loop: BlockLoop) -> bool:
    """The forward of such a row may have kept no remainders, so its delta must be summed."""
    operands = loop.operands
    is_whole = operands.is_static and not loop.options.has_other_keys
    return is_whole and max(operands.q_len, operands.kv_len) <= MOST_SHORT_TOKENS


def _summed_delta(loop: BlockLoop, rows: _Rows, parts: list[_Part]) -> Array:
    delta = -rows.dresidual
    for part in parts:
        probs, dprobs, _ = _probabilities(loop, _tile_of(rows, part), part.keys)
        delta += jnp.where(probs == 0, 0, probs * dprobs).sum(-1, keepdims=True)
        # This keeps XLA to one tile at a time.
        delta, rows = lax.optimization_barrier((delta, rows))
    return delta


def _may_see(loop: BlockLoop, block: Block, span: slice) -> Array | None:
    """Whether the band lets any of a block see any of these keys. None if it depends on data."""
    operands, options = loop.operands, loop.options
    is_shifted = operands.spans is not None or (options.bottom_right and operands.has_lengths)
    if is_shifted or not options.has_band:
        return None
    shift = operands.kv_len - operands.q_len if options.bottom_right else 0
    first = block.position[0, 0].astype(jnp.int32) + shift
    last = first + block.position.shape[0] - 1
    reaches_back = options.left is None or first - options.left < span.stop
    reaches_ahead = options.right is None or last + options.right >= span.start
    return jnp.logical_and(reaches_back, reaches_ahead)


def _add_tile(loop: BlockLoop, rows: _Rows, part: _Part, sums: Gradients) -> Gradients:
    return jax.tree.map(jnp.add, sums, _tile_gradients(loop, rows, part.keys, sums))


@jax.custom_jvp
def _at_most_zero(x: Array) -> Array:
    """It only undoes rounding: another engine's forward may have rounded huge logits otherwise."""
    return jnp.minimum(x, 0)


_at_most_zero.defjvp(lambda x, dx: (_at_most_zero(*x), dx[0]))


def _probabilities(loop: BlockLoop, rows: _Rows, keys: Keys) -> tuple[Array, Array, Logits]:
    """P, dP and the logits."""
    logits = loop.logits(rows.block, keys)
    probs = jnp.exp(_at_most_zero(logits.masked - rows.residual) - rows.remainder)
    dprobs = loop.dot("...kgtd,...ksd->...kgts", rows.dout, keys.value)
    return probs, loop.drop(rows.block, keys, dprobs), logits


def _tile_gradients(loop: BlockLoop, rows: _Rows, keys: Keys, like: Gradients) -> Gradients:
    """Those of query and key are not yet scaled. `like` says which others are wanted."""
    block, (probs, dprobs, logits) = rows.block, _probabilities(loop, rows, keys)
    dvalue = loop.dot("...kgts,...kgtd->...ksd", loop.drop(block, keys, probs), rows.dout)
    dx = jnp.where(probs == 0, 0, probs * (dprobs - rows.delta))  # Padding may have overflowed.
    dx, dmod = (dx, None) if like.score_mod is None else logits.past_mod(dx, like.score_mod)
    dbias = None if like.bias is None else sum_to_shape(dx, like.bias.shape)
    dslopes = None
    if rows.dslopes is not None:
        dslopes = -(dx * loop.distances(block, keys.positions(dx.shape))).sum(-1, keepdims=True)
    if logits.derivative is not None:
        dx *= logits.derivative
    headroom = _headroom(rows)
    dquery = loop.dot("...kgts,...ksd->...kgtd", dx / headroom, keys.key) * headroom
    dkey = loop.dot("...kgts,...kgtd->...ksd", dx / headroom, block.query)
    if rows.reach is not None:
        dkey *= headroom[..., 0] if block.key_indices is None else headroom
    return Gradients(dquery, dkey, dvalue, dbias, dslopes, None, dmod)


def _headroom(rows: _Rows) -> Any:
    """What each key/value head's gradient of the logits is divided by, so that it fits float16."""
    if rows.reach is None:
        return 1
    return jnp.clip(rows.reach.max((-3, -2), keepdims=True) / 2**14, 1, 2**14)
