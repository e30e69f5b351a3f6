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

    def weigh(self, weights: Array, value: Array) -> Array:
        """Autodiff would round the weights' cotangent, before the softmax's cancels most of it."""
        spec = "...kgts,...ksd->...kgtd"
        # The rules outlive this trace, so they must not hold `self` and its arrays.
        dtype, wide = self.dtype, self.wide
        product = functools.partial(
            jnp.einsum, spec, preferred_element_type=wide, precision=self.options.precision
        )

        @jax.custom_jvp
        def narrow(weights: Array, value: Array) -> Array:
            return product(weights.astype(dtype), value.astype(dtype))

        narrow.defjvp(lambda x, dx: (narrow(*x), product(dx[0], x[1]) + product(x[0], dx[1])))
        return narrow(weights, value)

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

    def logits(self, block: _Block, key: Array, shared_bias: Array | None) -> tuple[Array, Array]:
        """The masked logits [*B, K, G, t, S], and their values before the bias and the masks."""
        x = self.dot("...kgtd,...ksd->...kgts", block.query, key) * self.options.scale
        position = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
        visible = (position >= block.first_key) & (position <= block.last_key)
        if (mask := self.mask if block.mask is None else block.mask) is not None:
            visible &= mask
        if block.ids is not None and (ids := self.operands.segment_ids) is not None:
            visible &= (block.ids == ids[..., None, None, None, :]) & (block.ids >= 0)
        if (cap := self.options.soft_cap) is not None:
            x = cap * jnp.tanh(jnp.where(visible, x, 0) / cap)  # Padding may have overflowed.
        capped = x
        if (bias := shared_bias if block.bias is None else block.bias) is not None:
            x = x + bias.astype(self.wide)
        return jnp.where(visible, x, -jnp.inf), capped

    def drop(self, block: _Block, x: Array) -> Array:
        """Dropout. The mask is a function of a head's seed and of positions, not of the blocks."""
        if (seeds := self.operands.seeds) is None:
            return x
        seeds = self.split_heads(seeds[..., None, :])
        keys = lax.broadcasted_iota(jnp.uint32, x.shape, x.ndim - 1)
        words = (seeds[..., :1], seeds[..., 1:], block.position, keys)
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
            out = loop.weigh(loop.drop(block, weights), value) / total
        else:
            # On a GPU, XLA has one kernel for a whole softmax, if nothing else uses its parts.
            probs = weights / jnp.maximum(total, 0.5)
            out = loop.weigh(loop.drop(block, probs), value)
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

    def step(totals: Any, row: tuple[_Block, Array, Array, Array, Array]) -> tuple[Any, Any]:
        block, dout, delta, residual, is_live = row
        dkey, dvalue, dshared = totals
        x, capped = loop.logits(block, key, loop.bias)
        probs = jnp.exp(x - jnp.where(is_live, residual, jnp.inf))
        dvalue += loop.dot("...kgts,...kgtd->...ksd", loop.drop(block, probs), dout)
        dx = probs * (loop.drop(block, loop.dot("...kgtd,...ksd->...kgts", dout, value)) - delta)
        dx = jnp.where(probs == 0, 0, dx)  # Padding may have overflowed.
        dbias = None
        if dshared is not None:
            dshared += sum_to_shape(dx, dshared.shape)
        elif with_dbias and block.bias is not None:
            dbias = sum_to_shape(dx, block.bias.shape).astype(block.bias.dtype)
        if options.soft_cap is not None:
            dx *= 1 - jnp.square(capped / options.soft_cap)
        dquery = loop.dot("...kgts,...ksd->...kgtd", dx, key) * options.scale
        dkey += loop.dot("...kgts,...kgtd->...ksd", dx, block.query) * options.scale
        return (dkey, dvalue, dshared), (dquery.astype(loop.dtype), dbias)

    rows = loop.per_query()
    shared = loop.bias if with_dbias and rows.bias is None else None
    totals = jax.tree.map(lambda x: jnp.zeros_like(x, loop.wide), (key, value, shared))
    (dkey, dvalue, dshared), (dquery, dbias) = loop.scan(
        step, totals, (rows, dout, delta, residual, is_live)
    )
    if with_dbias and operands.bias is not None:
        dbias = _merge_heads(dbias if dshared is None else dshared).astype(operands.bias.dtype)
    dkey, dvalue = (x.swapaxes(-3, -2).astype(loop.dtype) for x in (dkey, dvalue))
    return Gradients(_tokens_first(dquery), dkey, dvalue, dbias)
