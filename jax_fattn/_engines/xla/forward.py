"""The forward of the XLA route: a loop over blocks of queries, in linear memory."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.xla.block_loop import Block, BlockLoop, merge_heads, tokens_first
from jax_fattn._problem import (
    MASKED_RESIDUAL,
    Operands,
    Options,
)
from jax_fattn._problem.fp8 import widened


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
    loop = BlockLoop(operands, options)
    rows = loop.per_query()
    keys = loop.per_key(rows)
    # Widened outside the loop, so that autodiff sums their gradients over the blocks in float32.
    key, value, bias = jax.tree.map(
        lambda x: x.astype(loop.wide), (keys.key, operands.value.swapaxes(-3, -2), keys.bias)
    )
    keys = keys._replace(key=key, bias=bias)

    def step(_: None, block: Block) -> tuple[None, tuple[Array, Array]]:
        x, _capped = loop.logits(block, keys)
        # The floor keeps a query with no keys finite. Before the reduction it costs no kernel, but
        # XLA then no longer knows the softmax.
        fixed, floor = lax.stop_gradient(x), jnp.finfo(x.dtype).min
        if with_residual:
            peak = jnp.maximum(fixed, floor).max(-1, keepdims=True)
        else:
            peak = jnp.maximum(fixed.max(-1, keepdims=True), floor)
        weights = jnp.exp(x - peak)
        total = weights.sum(-1, keepdims=True)
        is_dead = total == 0 if loop.bias is None else peak < MASKED_RESIDUAL
        if with_residual:
            total = jnp.where(is_dead, 1, total)
            out = loop.weigh(loop.drop(block, keys, weights), value) / total
        else:
            # On a GPU, XLA has one kernel for a whole softmax, if nothing else uses its parts.
            probs = weights / jnp.maximum(total, 0.5)
            out = loop.weigh(loop.drop(block, keys, probs), value)
        out = out if loop.bias is None else jnp.where(is_dead, 0, out)
        return None, (out.astype(loop.dtype), jnp.where(is_dead, -jnp.inf, peak + jnp.log(total)))

    step = jax.checkpoint(step, prevent_cse=False)
    _, (out, residual) = loop.scan(step, None, rows)
    return tokens_first(out), merge_heads(residual)[..., 0]


def max_logits(operands: Operands, options: Options) -> Array:
    """Each query's greatest visible logit, [*B, N, T], with no gradient."""
    operands = lax.stop_gradient(operands if operands.descale is None else widened(operands))
    loop = BlockLoop(operands, options)
    rows = loop.per_query()
    keys = loop.per_key(rows)
    _, peaks = loop.scan(
        lambda _, block: (None, loop.logits(block, keys)[0].max(-1, keepdims=True)), None, rows
    )
    return merge_heads(peaks)[..., 0]
