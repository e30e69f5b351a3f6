"""Gives a forward with `key_indices` to a decoding kernel. Each list becomes a sequence of one
query, whose pages have one key each.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.native import key_lists
from jax_fattn._engines.native.limits import MOST_VECTORS, TOO_LARGE
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._problem import Operands, Results, resize
from jax_fattn._problem.mask_forms import index_along

_TABLE_ENTRIES = 2**24  # The queries go in chunks whose tables of pages have about so many.
_WHY = "each list of keys becomes a table of pages for the decoding kernel"
_NO_BACKWARD = Finding("backward", "its decoding kernels have no backward.")
_SHARDED = Finding(
    "sharding",
    "on an automatic mesh, it takes key_indices only over pages, with lists that all heads share. "
    "Use an explicit mesh, or shard_map.",
)


def plan(plan_pages: Callable[[NativeRequest], Answer], request: NativeRequest) -> Answer:
    given = request.operands
    if given.key_indices is None:
        return Refusal((key_lists.NO_LISTS,))
    lists = given.key_indices.shape[-2]
    findings = list(key_lists.list_limits(request, "cache_factors"))
    findings += [_NO_BACKWARD] * request.is_backward
    # The pool would merge an axis that XLA may have split.
    findings += [_SHARDED] * (request.site.devices > 1 and (lists > 1 or given.page_table is None))
    if findings := findings or [TOO_LARGE] * (math.prod(given.key.shape[:-1]) > MOST_VECTORS):
        return Refusal(tuple(findings))
    return _in_chunks(plan_pages, request)


def _in_chunks(plan_pages: Callable[[NativeRequest], Answer], request: NativeRequest) -> Answer:
    given, size = request.operands, request.options.key_block_size
    operands, options = key_lists.without_lists(given, request.options)
    axis, blocks = len(given.batch), key_lists.visible_blocks(given, request.options, size)
    blocks = jax.tree.map(lambda x: x.swapaxes(axis, axis + 1), blocks)
    by_token = given.query, key_lists.sequence_of_tokens(given), blocks
    wanted = math.ceil(blocks.indices.size * size / (_TABLE_ENTRIES * request.site.devices))
    tokens = math.ceil(given.q_len / wanted)
    chunks = math.ceil(given.q_len / tokens)

    def plan_chunk(query: Array, sequence: Array, blocks: key_lists.Blocks) -> Answer:
        keys = key_lists.in_pool(given, sequence[..., None, None], blocks.keys(size))
        by_list = _by_list(operands._replace(query=query), sequence, keys)
        return plan_pages(request.replace(operands=by_list, options=options))

    def run_chunk(chunk: Any) -> Any:
        answer = plan_chunk(*chunk)
        assert isinstance(answer, Plan)
        vectors = chunk[0].shape[:-1]
        return jax.tree.map(lambda x: x.reshape(*vectors, *x.shape[3:]), answer.run())

    def cut(x: Array) -> Array:
        x = resize(x, axis, chunks * tokens)
        return jnp.moveaxis(x.reshape(*given.batch, chunks, tokens, *x.shape[axis + 1 :]), axis, 0)

    def joined(x: Array) -> Array:
        return resize(lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2), axis, given.q_len)

    def run() -> Results:
        if chunks == 1:
            results = run_chunk(by_token)
        else:
            results = jax.tree.map(joined, lax.map(run_chunk, jax.tree.map(cut, by_token)))
        return Results(*jax.tree.map(lambda x: x if x.ndim == axis + 3 else x.mT, results))

    first = plan_chunk(*jax.tree.map(lambda x: resize(x, axis, tokens), by_token))
    if isinstance(first, Refusal):
        return first
    return first.replace(run=run, rewrites=(_WHY, *first.rewrites))


def _by_list(operands: Operands, sequence: Array, tokens: Array) -> Operands:
    """`tokens` are [*B, T, lists, keys]. Each list has its share of the heads."""
    lists, longest = tokens.shape[-2:]
    count, is_seen = math.prod(tokens.shape[:-1]), tokens >= 0
    pages = (tokens * lists + index_along(-2, lists, tokens.ndim)).reshape(count, longest)
    is_seen = is_seen.reshape(count, longest)
    place = jnp.where(is_seen, jnp.cumsum(is_seen, -1, dtype=jnp.int32) - 1, longest)
    table = jax.vmap(lambda x, at: jnp.zeros_like(x).at[at].set(x, mode="drop"))(pages, place)

    def pool(x: Array) -> Array:
        return x.reshape(-1, 1, x.shape[-2] // lists, x.shape[-1])

    def of_sequences(x: Any, rank: int) -> Any:
        """It has so many axes of its own."""
        own = x.shape[x.ndim - rank :]
        return jnp.broadcast_to(x, (*operands.sequences, *own)).reshape(-1, *own)[sequence]

    factors, scales, sinks = operands.cache_factors, operands.scales, operands.sinks
    if factors is not None:
        factors = of_sequences(factors, 2).reshape(count, -1, 2)
    if scales is not None:
        scales = jnp.repeat(of_sequences(scales, 3).reshape(-1, 1, 1, 1), lists, 0)
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks[..., None, :], operands.query.shape[:-1]).reshape(count, -1)
    return Operands(
        pool(operands.query),
        pool(operands.key),
        pool(operands.value),
        kv_lengths=is_seen.sum(-1, dtype=jnp.int32),
        page_table=table,
        cache_factors=factors,
        scales=scales,
        sinks=sinks,
    )
