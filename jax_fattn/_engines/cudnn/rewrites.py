"""Turns a problem into the one that the table of limits asks for, and the results back."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.cudnn.call import HandlerCall
from jax_fattn._engines.cudnn.facts import Facts
from jax_fattn._engines.cudnn.heads_as_rows import HeadsAsRows
from jax_fattn._engines.cudnn.review import judge
from jax_fattn._engines.plan import Request
from jax_fattn._problem import Cotangents, Gradients, Operands, resize
from jax_fattn._problem.remainders import rounded
from jax_fattn._problem.visibility import clamped_lengths

# A residual that makes every probability of its row zero. With -inf they would be NaN.
_RESIDUAL_OF_NO_KEYS = 1e30


def forward(request: Request, facts: Facts) -> tuple[Array, Array | None]:
    operands, with_residual = request.operands, request.with_residual
    # The handler finds the rows that a bias hides by their residual.
    out, residual = _conform(request, facts).forward(with_residual or operands.bias is not None)
    out = resize(resize(out, -1, operands.value.shape[-1]), -3, operands.q_len)
    if residual is None or not with_residual:
        return out, None
    return out, resize(residual, -1, operands.q_len)


def backward(request: Request, facts: Facts) -> Gradients:
    grads = _backward_of_output(request, facts)
    if request.cotangents is None or request.cotangents.dresidual is None:
        return grads
    of_residual = _residual_problem(request)
    extra = _backward_of_output(of_residual, judge(of_residual).facts)
    # That problem's value is another array, and the residual depends on neither.
    dbias = jax.tree.map(jnp.add, grads.bias, extra.bias)
    return Gradients(grads.query + extra.query, grads.key + extra.key, grads.value, dbias)


def _residual_problem(request: Request) -> Request:
    """A backward problem whose gradients are those of the residual, which cuDNN has no input for.

    The logits' gradient is `p * (dout @ value.T - sum(out * dout))`. With a zero value, ones for
    dout and an output that sums to `-dresidual`, that is `p * dresidual`.
    """
    operands, cotangents = request.operands, request.cotangents
    assert cotangents is not None and cotangents.dresidual is not None
    dtype, narrowest = operands.query.dtype, 16
    wanted = -cotangents.dresidual.swapaxes(-2, -1)[..., None]
    # Two terms, so that their sum keeps twice the dtype's digits.
    high = rounded(wanted, dtype)
    out = jnp.concatenate([high, wanted - high], -1).astype(dtype)
    out = jnp.pad(out, [(0, 0)] * (out.ndim - 1) + [(0, narrowest - 2)])
    value = jnp.zeros_like(operands.value, shape=(*operands.value.shape[:-1], narrowest))
    return request.replace(
        operands=operands._replace(value=value, seeds=None),
        cotangents=Cotangents(out, cotangents.residual, jnp.ones_like(out)),
        options=request.options.replace(dropout_rate=0.0),
    )


def _backward_of_output(request: Request, facts: Facts) -> Gradients:
    operands, cotangents, with_dbias = request.operands, request.cotangents, request.with_dbias
    assert cotangents is not None
    if with_dbias and facts.separate_dbias:
        facts = dataclasses.replace(facts, separate_dbias=False)
        rest, bias_only = (
            _backward_of_output(request.replace(with_dbias=flag), facts) for flag in (False, True)
        )
        return rest._replace(bias=bias_only.bias)
    call = _conform(request, facts)
    out, dout = (
        resize(resize(x, -1, facts.v_dim), -3, facts.q_len)
        for x in (cotangents.out, cotangents.dout)
    )
    residual = resize(cotangents.residual, -1, facts.q_len)
    if facts.padding_mask or facts.mask or facts.segment_ids or facts.bias_dtype is not None:
        residual = jnp.where(residual == -jnp.inf, _RESIDUAL_OF_NO_KEYS, residual)
    bias = operands.bias if with_dbias else None
    grads = call.backward(Cotangents(out, residual, dout), None if bias is None else bias.shape)
    return Gradients(
        resize(resize(grads.query, -1, operands.query.shape[-1]), -3, operands.q_len),
        _sum_repeats(grads.key, operands.key),
        _sum_repeats(grads.value, operands.value),
        None if bias is None or grads.bias is None else grads.bias.astype(bias.dtype),
    )


def _sum_repeats(gradient: Array, original: Array) -> Array:
    gradient = resize(gradient, -1, original.shape[-1])
    if gradient.shape == original.shape:
        return gradient
    gradient = gradient.reshape(*original.shape[:-1], -1, original.shape[-1])
    return gradient.sum(-2, dtype=jnp.float32).astype(original.dtype)


def _conform(request: Request, facts: Facts) -> HandlerCall | HeadsAsRows:
    operands = request.operands
    query, key = (resize(x, -1, facts.qk_dim) for x in (operands.query, operands.key))
    value = resize(operands.value, -1, facts.v_dim)
    if (repeats := operands.group // facts.group) > 1:
        key, value = (jnp.repeat(x, repeats, axis=-2) for x in (key, value))
    if facts.q_len != operands.q_len:
        query = resize(query, -3, facts.q_len)
        if operands.spans is None:
            q_lengths = clamped_lengths(operands)[0][..., 0]
            operands = operands._replace(q_lengths=jnp.broadcast_to(q_lengths, operands.batch))
    if (table := operands.page_table) is not None and facts.page_size is not None:
        parts = key.shape[1] // facts.page_size
        key, value = (x.reshape(-1, facts.page_size, *x.shape[2:]) for x in (key, value))
        table = table[..., None] * parts + jnp.arange(parts, dtype=jnp.int32)[None, None]
        table, lengths = table.reshape(table.shape[0], -1), clamped_lengths(operands)[1][..., 0]
        # A row's first entry names a page that is finite.
        spare = jnp.broadcast_to(
            table[:, :1], (table.shape[0], (facts.kv_len - operands.kv_len) // facts.page_size)
        )
        operands = operands._replace(page_table=jnp.hstack([table, spare]), kv_lengths=lengths)
    addends = _addends(operands, request.with_dbias)
    request = request.replace(operands=operands._replace(query=query, key=key, value=value))
    if facts.head_parts > 1:
        return HeadsAsRows(request, facts)
    return HandlerCall(request, addends, facts)


def _addends(operands: Operands, with_dbias: bool) -> list[Array]:
    """The bias and the mask as things to add to the logits, neither expanded by the other."""
    dtype, bias, mask = operands.query.dtype, operands.bias, operands.mask
    addends = []
    if bias is not None:
        bias = bias if bias.dtype == dtype else bias.astype(jnp.float32)
        if mask is not None and jnp.broadcast_shapes(bias.shape, mask.shape) == bias.shape:
            bias, mask = jnp.where(mask, bias, -jnp.inf), None
        if with_dbias and bias.dtype != dtype:
            # cuDNN has no gradient for a float32 bias. A zero bias beside it has the same one.
            addends.append(jnp.zeros_like(bias[..., :1, :], dtype))
        addends.append(bias)
    if mask is not None:
        # A large finite number would give a row with no keys weights, and wrong gradients.
        addends.append(jnp.where(mask, 0, -jnp.inf).astype(dtype))
    return addends
