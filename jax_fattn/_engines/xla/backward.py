"""The backward of the XLA route: for each block of queries, a few tiles across the keys.

It holds twice as many tiles of logits as the forward, so it cuts long rows into parts. Its blocks
then take more queries, since squarer tiles make faster products. Where keys are hidden, it gathers
the visible tiles instead, a few at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.xla.block_loop import (
    QUERIES_PER_BLOCK,
    Block,
    BlockLoop,
    Keys,
    even_share,
    merge_heads,
    tokens_first,
)
from jax_fattn._engines.xla.centres import centres, restored, with_centred_keys
from jax_fattn._engines.xla.key_store import KeyStore
from jax_fattn._engines.xla.visible_tiles import VisibleTiles
from jax_fattn._problem import Cotangents, Gradients, Operands, Options, sum_to_shape

_KEYS_PER_PART, _MOST_PARTS = 1024, 4
# A share of the tiles. Gathered ones take 1.6 times as long on an H200, and causal parts skip some.
_GPU_GATHERS_BELOW = 0.4


class _Rows(NamedTuple):
    block: Block
    dout: Array
    delta: Array
    residual: Array  # +inf for a query with no keys, which makes its probabilities zero.


class _Part(NamedTuple):
    span: slice
    keys: Keys
    centred: Array  # The key that dquery is made of.


def backward(
    operands: Operands,
    cotangents: Cotangents,
    options: Options,
    with_dbias: bool,
    is_on_gpu: bool = False,
) -> Gradients:
    """From the output and the residual, which may cover more keys than these: see the ring."""
    # Else XLA cuts the queries for both directions in one slow kernel, before the forward.
    query, out = lax.optimization_barrier((operands.query, cotangents.out))
    loop = BlockLoop(operands._replace(query=query), options)
    cotangents = cotangents._replace(out=out)
    rows = _rows_of(loop, cotangents)
    is_narrow = loop.dtype.itemsize == 2
    if not (is_narrow and operands.is_static and cotangents.knows_row_sums(options.soft_cap)):
        return _gradients(loop, loop, rows, with_dbias, is_on_gpu)
    of_query, of_key = centres(loop)
    grads = _gradients(loop, with_centred_keys(loop, of_key), rows, with_dbias, is_on_gpu)
    return grads._replace(query=restored(loop, grads.query, of_query, cotangents))


def _gradients(
    loop: BlockLoop, centred: BlockLoop, rows: _Rows, with_dbias: bool, is_on_gpu: bool
) -> Gradients:
    """`centred` has the keys that dquery is made of."""
    in_parts = functools.partial(_over_parts, loop, centred, rows, with_dbias)
    if with_dbias or not VisibleTiles.pays(loop):
        return in_parts()
    tiles = VisibleTiles(loop)
    gathered = functools.partial(_over_visible_tiles, loop, centred, rows, tiles)
    if not is_on_gpu or tiles.is_count_known:
        return gathered()
    return lax.cond(tiles.share() < _GPU_GATHERS_BELOW, gathered, in_parts)


def _over_visible_tiles(
    loop: BlockLoop, centred: BlockLoop, rows: _Rows, tiles: VisibleTiles
) -> Gradients:
    store, centred_store = (KeyStore(x, rows.block, is_widened=False) for x in (loop, centred))
    chunk = tiles.chunk()

    def step(totals: Any, rows: _Rows) -> tuple[Any, Array]:
        order = tiles.order(rows.block)
        # The last chunk is filled up with tiles past the end.
        widths = [(0, 0)] * (order.ndim - 1) + [(0, -tiles.total % chunk)]
        order = jnp.pad(order, widths, constant_values=tiles.total)

        def add_chunk(index: Any, sums: Gradients) -> Gradients:
            position = tiles.positions(lax.dynamic_slice_in_dim(order, index * chunk, chunk, -1))
            block, keys = store.at(rows.block, position)
            key = keys.key if centred is loop else centred_store.at(rows.block, position)[1].key
            own = _tile_gradients(loop, rows._replace(block=block), keys, key, None)
            dkey, dvalue = (
                _add_at(sums.key, position, own.key),
                _add_at(sums.value, position, own.value),
            )
            return Gradients(sums.query + own.query, dkey, dvalue)

        sums = Gradients(jnp.zeros_like(rows.block.query, loop.wide), *totals)
        chunks = 1 if tiles.is_count_known else -(-tiles.count(rows.block) // chunk)
        sums = lax.fori_loop(0, chunks, add_chunk, sums)
        return sums[1:3], (sums.query * loop.options.scale).astype(loop.dtype)

    totals = tuple(jnp.zeros_like(x.swapaxes(-3, -2), loop.wide) for x in loop.operands[1:3])
    (dkey, dvalue), dquery = loop.scan(step, totals, rows)
    dkey, dvalue = (
        x.swapaxes(-3, -2).astype(loop.dtype) for x in (dkey * loop.options.scale, dvalue)
    )
    return Gradients(tokens_first(dquery), dkey, dvalue)


def _add_at(total: Array, position: Array, vectors: Array) -> Array:
    def add(total: Array, position: Array, vectors: Array) -> Array:
        return total.at[position].add(vectors, mode="drop")

    for _ in total.shape[:-2]:
        add = jax.vmap(add)
    return add(total, jnp.broadcast_to(position, vectors.shape[:-1]), vectors)


def _over_parts(loop: BlockLoop, centred: BlockLoop, rows: _Rows, with_dbias: bool) -> Gradients:
    operands, options, parts = loop.operands, loop.options, _parts_of(loop, centred, rows.block)

    def zeros(arrays: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(x, loop.wide), arrays)

    def step(totals: list[Any], rows: _Rows) -> tuple[list[Any], Any]:
        dquery, new_totals, dbias = zeros(rows.block.query), [], []
        for part, (dkey, dvalue, dshared) in zip(parts, totals, strict=True):
            bias, mask = _cut((rows.block.bias, rows.block.mask), part.span)
            tile = rows._replace(block=rows.block._replace(bias=bias, mask=mask))
            sums = Gradients(dquery, dkey, dvalue, dshared)
            if with_dbias and bias is not None:
                sums = sums._replace(bias=zeros(bias))
            add = functools.partial(_add_tile, loop, tile, part)
            may_see = _may_see(loop, rows.block, part.span) if len(parts) > 1 else None
            sums = add(sums) if may_see is None else lax.cond(may_see, add, lambda x: x, sums)
            if part is not parts[-1]:
                sums, rows = lax.optimization_barrier((sums, rows))  # One tile at a time.
            dquery = sums.query
            new_totals.append((sums.key, sums.value, None if dshared is None else sums.bias))
            if bias is not None and sums.bias is not None:
                dbias.append(sums.bias.astype(bias.dtype))
        return new_totals, ((dquery * options.scale).astype(loop.dtype), dbias)

    def join(sums: Any, factor: float) -> Array:
        pieces = [(x * factor).swapaxes(-3, -2).astype(loop.dtype) for x in sums]
        return jnp.concatenate(pieces, -3)

    totals = zeros(
        [(keys.key, keys.value, keys.bias if with_dbias else None) for _, keys, _ in parts]
    )
    most = QUERIES_PER_BLOCK * max(len(parts), 2) // 2
    totals, (dquery, dbias) = loop.scan(step, totals, rows, most)
    dkey, dvalue, dshared = zip(*totals, strict=True)
    grads = Gradients(tokens_first(dquery), join(dkey, options.scale), join(dvalue, 1))
    if not with_dbias or operands.bias is None:
        return grads
    dbias = merge_heads(jnp.concatenate(dbias or dshared, -1))
    return grads._replace(bias=dbias.astype(operands.bias.dtype))


def _rows_of(loop: BlockLoop, cotangents: Cotangents) -> _Rows:
    dout, out = loop.heads_first(cotangents.dout), loop.heads_first(cotangents.out)
    delta = (dout.astype(loop.wide) * out.astype(loop.wide)).sum(-1, keepdims=True)
    if cotangents.dresidual is not None:
        delta -= loop.split_heads(cotangents.dresidual[..., None])
    residual = loop.split_heads(cotangents.residual[..., None])
    return _Rows(loop.per_query(), dout, delta, jnp.where(residual == -jnp.inf, jnp.inf, residual))


def _parts_of(loop: BlockLoop, centred: BlockLoop, block: Block) -> list[_Part]:
    operands, whole = loop.operands, loop.per_key(block)

    def part(span: slice) -> _Part:
        stored = (operands.key, operands.value, centred.operands.key)
        key, value, centred_key = (x[..., span, :, :].swapaxes(-3, -2) for x in stored)
        return _Part(span, Keys(key, value, span.start, *_cut(whole[3:], span)), centred_key)

    if not isinstance(kv_len := operands.kv_len, int):
        return [part(slice(0, None))]
    size = even_share(kv_len, min(max(kv_len // _KEYS_PER_PART, 1), _MOST_PARTS))
    return [part(slice(start, start + size)) for start in range(0, kv_len, size)]


def _cut(arrays: Any, span: slice) -> Any:
    return jax.tree.map(lambda x: x[..., span], arrays)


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
    own = _tile_gradients(
        loop, rows, part.keys, part.centred, None if sums.bias is None else sums.bias.shape
    )
    return jax.tree.map(jnp.add, sums, own)


def _tile_gradients(
    loop: BlockLoop, rows: _Rows, keys: Keys, centred: Array, bias_shape: tuple[int, ...] | None
) -> Gradients:
    """Those of query and key are not yet scaled."""
    block = rows.block
    x, capped = loop.logits(block, keys)
    probs = jnp.exp(x - rows.residual)
    dvalue = loop.dot("...kgts,...kgtd->...ksd", loop.drop(block, keys, probs), rows.dout)
    dprobs = loop.drop(block, keys, loop.dot("...kgtd,...ksd->...kgts", rows.dout, keys.value))
    dx = jnp.where(probs == 0, 0, probs * (dprobs - rows.delta))  # Padding may have overflowed.
    dbias = None if bias_shape is None else sum_to_shape(dx, bias_shape)
    if (cap := loop.options.soft_cap) is not None:
        dx *= 1 - jnp.square(capped / cap)
    dquery = loop.dot("...kgts,...ksd->...kgtd", dx, centred)
    dkey = loop.dot("...kgts,...kgtd->...ksd", dx, block.query)
    return Gradients(dquery, dkey, dvalue, dbias)
