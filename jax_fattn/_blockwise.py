"""The XLA route: a loop over blocks of queries, so that memory is linear in both lengths.

In einsums, `k` is a key/value head, `g` a query head of its group, `t` a query and `s` a key.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jax_fattn._problem import (
    MASKED_RESIDUAL,
    Cotangents,
    Gradients,
    Operands,
    Options,
    accumulator_dtype,
    sum_to_shape,
)
from jax_fattn._visibility import visible_keys

_QUERIES_PER_BLOCK = 256
_ALL = slice(None)


class _Block(NamedTuple):
    """Whatever differs between queries. Queries are always the last dimension but one."""

    query: Array  # [*B, K, G, t, D]
    position: Array  # [t, 1]
    first_key: Array  # [*B, 1, 1, t, 1]
    last_key: Array
    ids: Array | None
    bias: Array | None  # None too where all queries share it.
    mask: Array | None


class _Loop:
    """The parts that the forward and the backward have in common."""

    def __init__(self, operands: Operands, options: Options):
        self.operands, self.options = operands, options
        self.dtype = operands.query.dtype
        self.wide = accumulator_dtype(self.dtype)
        self.bias, self.mask = (
            None if x is None else self.split_heads(x) for x in (operands.bias, operands.mask)
        )

    def split_heads(self, x: Array) -> Array:
        """[*B, N or 1, ., .] to [*B, K, G, ., .]."""
        kv_heads = 1 if x.shape[-3] == 1 else self.operands.kv_heads
        return x.reshape(*x.shape[:-3], kv_heads, x.shape[-3] // kv_heads, *x.shape[-2:])

    def heads_first(self, x: Array) -> Array:
        return self.split_heads(x.swapaxes(-3, -2))

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        precision = self.options.precision
        return jnp.einsum(spec, a, b, preferred_element_type=self.wide, precision=precision)

    def per_query(self) -> _Block:
        operands = self.operands
        first, last = visible_keys(operands, self.options)
        ids = operands.segment_ids
        bias, mask = (
            x if x is not None and x.shape[-2] == operands.q_len else None
            for x in (self.bias, self.mask)
        )
        return _Block(
            query=self.heads_first(operands.query),
            position=jnp.arange(operands.q_len, dtype=jnp.uint32)[:, None],
            first_key=first[..., None, None, :, None],
            last_key=last[..., None, None, :, None],
            ids=None if ids is None else ids[..., None, None, :, None],
            bias=bias,
            mask=mask,
        )

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, rows: Any) -> Any:
        """`lax.scan` over blocks of the last dimension but one of `rows`, padded with zeros."""
        q_len = self.operands.q_len
        if isinstance(q_len, int) and q_len <= _QUERIES_PER_BLOCK:
            return step(carry, rows)
        blocks = -(-q_len // _QUERIES_PER_BLOCK)
        size = -(-q_len // blocks) if isinstance(q_len, int) else _QUERIES_PER_BLOCK

        def cut(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, blocks * size - q_len), (0, 0)])
            return jnp.moveaxis(x.reshape(*x.shape[:-2], blocks, size, x.shape[-1]), -3, 0)

        def join(x: Array) -> Array:
            x = jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], blocks * size, x.shape[-1])
            return lax.slice_in_dim(x, 0, q_len, axis=x.ndim - 2)

        carry, results = lax.scan(step, carry, jax.tree.map(cut, rows))
        return carry, jax.tree.map(join, results)

    def logits(
        self, block: _Block, key: Array, shared_bias: Array | None, keys: slice = _ALL
    ) -> tuple[Array, Array]:
        """The masked logits [*B, K, G, t, s], and their values before the bias and the masks."""
        x = self.dot("...kgtd,...ksd->...kgts", block.query, key) * self.options.scale
        position = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) + (keys.start or 0)
        visible = (position >= block.first_key) & (position <= block.last_key)
        if (mask := self.mask if block.mask is None else block.mask) is not None:
            visible &= mask[..., keys]
        if block.ids is not None and (ids := self.operands.segment_ids) is not None:
            visible &= (block.ids == ids[..., None, None, None, keys]) & (block.ids >= 0)
        if (cap := self.options.soft_cap) is not None:
            x = cap * jnp.tanh(jnp.where(visible, x, 0) / cap)  # Padding may have overflowed.
        capped = x
        if (bias := shared_bias if block.bias is None else block.bias) is not None:
            x = x + bias[..., keys].astype(self.wide)
        return jnp.where(visible, x, -jnp.inf), capped

    def drop(self, block: _Block, x: Array, keys: slice = _ALL) -> Array:
        """Dropout. The mask is a function of a head's seed and of positions, not of the blocks."""
        if (seeds := self.operands.seeds) is None:
            return x
        seeds = self.split_heads(seeds[..., None, :])
        position = lax.broadcasted_iota(jnp.uint32, x.shape, x.ndim - 1) + (keys.start or 0)
        words = (seeds[..., :1], seeds[..., 1:], block.position, position)
        # Adding zero gives every word the seeds' varying axes, which the primitive insists on.
        zero = jnp.broadcast_to(seeds[..., :1] * 0, x.shape)
        bits, _ = threefry2x32_p.bind(*(lax.add(zero, jnp.broadcast_to(w, x.shape)) for w in words))
        rate = self.options.dropout_rate
        return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def _tokens_first(x: Array) -> Array:
    """[*B, K, G, T, D] to [*B, T, N, D]."""
    return _merge_heads(x).swapaxes(-3, -2)


def _merge_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:-4], x.shape[-4] * x.shape[-3], *x.shape[-2:])


def _gather_pages(operands: Operands) -> Operands:
    if (table := operands.page_table) is None:
        return operands
    key, value = (
        pool[table].reshape(table.shape[0], operands.kv_len, *pool.shape[2:])
        for pool in (operands.key, operands.value)
    )
    # A slot past the length may hold anything, and zero times NaN is NaN.
    assert operands.kv_lengths is not None
    used = jnp.arange(operands.kv_len)[None, :] < operands.kv_lengths[:, None]
    value = jnp.where(used[..., None, None], value, 0)
    return operands._replace(key=key, value=value, page_table=None)


def forward(
    operands: Operands, options: Options, with_residual: bool = True
) -> tuple[Array, Array]:
    """The output and the residual [*B, N, T], in plain JAX that can be differentiated any way.

    `with_residual` only says whether the residual will be used.
    """
    operands = _gather_pages(operands)
    loop = _Loop(operands, options)
    rows = loop.per_query()
    # Widened outside the loop, so that autodiff sums their gradients over the blocks in float32.
    key, value = (x.swapaxes(-3, -2).astype(loop.wide) for x in (operands.key, operands.value))
    shared_bias = (
        None if loop.bias is None or rows.bias is not None else loop.bias.astype(loop.wide)
    )

    def step(_: None, block: _Block) -> tuple[None, tuple[Array, Array]]:
        x, _capped = loop.logits(block, key, shared_bias)
        peak = lax.stop_gradient(jnp.maximum(x.max(-1, keepdims=True), jnp.finfo(x.dtype).min))
        weights = jnp.exp(x - peak)
        total = weights.sum(-1, keepdims=True)
        is_dead = total == 0 if loop.bias is None else peak < MASKED_RESIDUAL
        if with_residual:
            total = jnp.where(is_dead, 1, total)
            out = loop.dot("...kgts,...ksd->...kgtd", loop.drop(block, weights), value) / total
        else:
            # On a GPU, XLA has one kernel for a whole softmax, if nothing else uses its parts.
            probs = weights / jnp.maximum(total, 0.5)
            out = loop.dot("...kgts,...ksd->...kgtd", loop.drop(block, probs), value)
        out = out if loop.bias is None else jnp.where(is_dead, 0, out)
        return None, (out.astype(loop.dtype), jnp.where(is_dead, -jnp.inf, peak + jnp.log(total)))

    _, (out, residual) = loop.scan(jax.checkpoint(step, prevent_cse=False), None, rows)
    return _tokens_first(out), _merge_heads(residual)[..., 0]


def backward(
    operands: Operands, cotangents: Cotangents, options: Options, with_dbias: bool
) -> Gradients:
    """From the output and the residual, which may cover more keys than these: see the ring."""
    loop = _Loop(operands, options)
    key, value = (x.swapaxes(-3, -2) for x in (operands.key, operands.value))
    dout = loop.heads_first(cotangents.dout)
    delta = (dout.astype(loop.wide) * loop.heads_first(cotangents.out).astype(loop.wide)).sum(
        -1, keepdims=True
    )
    if cotangents.dresidual is not None:
        delta -= loop.split_heads(cotangents.dresidual[..., None])
    residual = loop.split_heads(cotangents.residual[..., None])
    is_live = residual != -jnp.inf  # Also false in the rows that pad the last block.

    def step_over(keys: slice, totals: Any, row: Any) -> tuple[Any, Array, Array | None]:
        block, dout, delta, residual, is_live = row
        dkey, dvalue, dshared = totals
        its_key, its_value = key[..., keys, :], value[..., keys, :]
        x, capped = loop.logits(block, its_key, loop.bias, keys)
        probs = jnp.exp(x - jnp.where(is_live, residual, jnp.inf))
        dvalue += loop.dot("...kgts,...kgtd->...ksd", loop.drop(block, probs, keys), dout)
        dprobs = loop.drop(block, loop.dot("...kgtd,...ksd->...kgts", dout, its_value), keys)
        dx = jnp.where(probs == 0, 0, probs * (dprobs - delta))  # Padding may have overflowed.
        dbias = None
        if dshared is not None:
            dshared += sum_to_shape(dx, dshared.shape)
        elif with_dbias and block.bias is not None:
            dbias = sum_to_shape(dx, block.bias[..., keys].shape).astype(block.bias.dtype)
        if options.soft_cap is not None:
            dx *= 1 - jnp.square(capped / options.soft_cap)
        dkey += loop.dot("...kgts,...kgtd->...ksd", dx, block.query) * options.scale
        return (dkey, dvalue, dshared), loop.dot("...kgts,...ksd->...kgtd", dx, its_key), dbias

    def step(totals: list[Any], row: Any) -> tuple[Any, Any]:
        results = []
        for keys, its_totals in zip(parts, totals, strict=True):
            result = step_over(keys, its_totals, row)
            if keys is not parts[-1]:
                # One part after the other, so that their logits share memory.
                result, row = lax.optimization_barrier((result, row))
            results.append(result)
        sums, dqueries, dbiases = zip(*results, strict=True)
        dquery = functools.reduce(jnp.add, dqueries) * options.scale
        return list(sums), (dquery.astype(loop.dtype), _join(dbiases, -1))

    rows, parts = loop.per_query(), _key_parts(operands.kv_len)
    shared = loop.bias if with_dbias and rows.bias is None else None
    like_totals = [
        (key[..., keys, :], value[..., keys, :], None if shared is None else shared[..., keys])
        for keys in parts
    ]
    totals = jax.tree.map(lambda x: jnp.zeros_like(x, loop.wide), like_totals)
    totals, (dquery, dbias) = loop.scan(step, totals, (rows, dout, delta, residual, is_live))
    dkeys, dvalues, dshared = zip(*totals, strict=True)
    if with_dbias and operands.bias is not None:
        dbias = _merge_heads(dbias if shared is None else _join(dshared, -1))
        dbias = dbias.astype(operands.bias.dtype)
    dkey, dvalue = (_join(x, -2).swapaxes(-3, -2).astype(loop.dtype) for x in (dkeys, dvalues))
    return Gradients(_tokens_first(dquery), dkey, dvalue, dbias)


def _key_parts(kv_len: int) -> list[slice]:
    """The backward holds twice as many arrays of logits as the forward, so it halves long rows."""
    if not isinstance(kv_len, int) or kv_len < 4 * _QUERIES_PER_BLOCK:
        return [_ALL]
    return [slice(0, kv_len // 2), slice(kv_len // 2, kv_len)]


def _join(parts: Any, axis: int) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis), *parts)
