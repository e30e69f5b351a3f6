"""Runs a canonical problem: the one way down that every front end takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_fattn._engines.xla.engine import plain_forward, plain_key_weights
from jax_fattn._engines.xla.forward import max_logits
from jax_fattn._problem import Operands, Options, Results, accumulator_dtype
from jax_fattn._problem.fp8 import narrowed, widened
from jax_fattn._problem.mask_forms import with_mask_as_bits
from jax_fattn._problem.row_terms import apply_row_terms, take_row_terms
from jax_fattn._problem.sinks import results_with_sinks
from jax_fattn._transforms.debug_checks import checked_as_a_whole
from jax_fattn._transforms.derivatives import CHECKPOINT_NAME
from jax_fattn._transforms.gradients import differentiable
from jax_fattn._transforms.marks import marked
from jax_fattn._transforms.meshes import TokenSplit, on_shards, spec_of
from jax_fattn._transforms.own_queries import attend_own_queries, obstacle, with_all_keys


def attend(operands: Operands, sinks: Array | None, options: Options, return_residual: bool) -> Any:
    """The output, and those that are asked for of three arrays of float32.

    They are the residual [*B, T, N], the max logits [*B, N], and weights shaped as `key_indices`.
    """
    return _attend(*marked(operands, sinks, options), return_residual)


@checked_as_a_whole
@functools.partial(jax.jit, static_argnames=("options", "return_residual"))
def _attend(
    operands: Operands, sinks: Array | None, options: Options, return_residual: bool
) -> Any:
    if options.value_head_size is not None:  # Here, where XLA drops it if no engine reads it.
        operands = operands._replace(value=operands.key[..., : options.value_head_size])
    local = functools.partial(attend_locally, options=options, with_residual=return_residual)
    if split := None if obstacle(operands, options) else TokenSplit.of(operands):
        operands = operands._replace(kv_segment_ids=operands.key_ids)
        local = functools.partial(
            attend_on_rank, options=options, with_residual=return_residual, split=split
        )
    out, residual, peaks, _, weights = on_shards(
        local, operands, sinks, options, return_residual, split
    )
    extras = [] if residual is None else [residual.swapaxes(-2, -1)]
    if peaks is not None:
        extras.append(lax.stop_gradient(peaks).max(-1, initial=-jnp.inf))
    if weights is not None and operands.key_indices is not None:
        extras.append(_summed_for_lists(lax.stop_gradient(weights), operands.key_indices.shape[-2]))
    return (out, *(x.astype(jnp.float32) for x in extras)) if extras else out


def _summed_for_lists(weights: Array, lists: int) -> Array:
    """Several key/value heads may share a list, or be copies of one head on several shards."""
    if weights.shape[-2] == lists:
        return weights
    if lists == 1:
        return weights.sum(-2, keepdims=True)
    *tokens, heads, _ = spec_of(weights)
    weights = jax.sharding.reshard(weights, jax.P(*tokens)) if heads else weights
    return weights.reshape(*weights.shape[:-2], lists, -1, weights.shape[-1]).sum(-2)


def attend_on_rank(
    operands: Operands,
    sinks: Array | None,
    options: Options,
    with_residual: bool,
    split: TokenSplit,
) -> Results:
    """Attends inside a shard_map that splits the queries, but not the keys' ids."""

    def attend(operands: Operands, options: Options) -> Results:
        return attend_locally(operands, sinks, options, with_residual)

    operands = with_all_keys(operands, split.axis) if split.has_keys else operands
    return attend_own_queries(attend, operands, options, split.axis)


def attend_locally(
    operands: Operands, sinks: Array | None, options: Options, with_residual: bool
) -> Results:
    unshifted, shift = take_row_terms(operands)
    adds_sinks_here = sinks is not None and (options.implementation == "xla" or shift is not None)
    if operands.descale is not None and adds_sinks_here:
        # Sinks rescale the output, which must not be rounded to FP8 twice.
        wide = attend_locally(widened(operands), sinks, options, with_residual)
        return wide._replace(out=narrowed(wide.out, operands))
    operands = unshifted
    if operands.is_empty:
        results = _nothing_attended(operands, options)
    elif options.implementation == "xla":
        results = Results(*checkpoint_name(plain_forward(operands, options), CHECKPOINT_NAME))
        if options.return_max_logits:
            results = results._replace(max_logits=max_logits(operands, options))
        if options.return_key_weights:
            shape = (*operands.batch, operands.q_heads)
            by_row = operands._replace(
                sinks=None if sinks is None else jnp.broadcast_to(sinks, shape)
            )
            results = results._replace(key_weights=plain_key_weights(by_row, options))
    elif shift is None:
        return differentiable(_packed(operands, options), sinks, options, with_residual)
    else:
        operands = _packed(operands, options)
        results = differentiable(operands, None, options, with_residual or sinks is not None)
    out, residual, peaks, _, weights = results if shift is None else apply_row_terms(results, shift)
    if residual is not None:
        out, residual = results_with_sinks(out, residual, sinks)
    return Results(out, residual if with_residual else None, peaks, key_weights=weights)


def _packed(operands: Operands, options: Options) -> Operands:
    """Packs a mask above the gradient rule, so that both directions share its bits."""
    mask = operands.mask
    if mask is None or not operands.is_static or options.implementation == "cudnn":
        return operands
    # A small mask may well go to cuDNN, and lists read only a few of its entries.
    if mask.shape[-2] <= 64 or operands.key_indices is not None:
        return operands
    operands = with_mask_as_bits(operands)
    return operands._replace(mask_bits=checkpoint_name(operands.mask_bits, CHECKPOINT_NAME))


def _nothing_attended(operands: Operands, options: Options) -> Results:
    query = operands.query
    out = jnp.zeros_like(query, shape=(*query.shape[:-1], operands.value.shape[-1]))
    shape = (*operands.batch, operands.q_heads, operands.q_len)
    nothing = jnp.full_like(query, -jnp.inf, accumulator_dtype(query.dtype), shape)
    results = Results(out, nothing, nothing if options.return_max_logits else None)
    if operands.key_indices is None or not options.return_key_weights:
        return results
    shape = (*query.shape[:-2], operands.kv_heads, operands.key_indices.shape[-1])
    return results._replace(key_weights=jnp.zeros_like(query, nothing.dtype, shape))
