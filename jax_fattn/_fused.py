"""What the two primitives become on a CUDA device: cuDNN where it can, else blockwise XLA."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn import _blockwise, _rewrites
from jax_fattn._fp8 import through_bfloat16
from jax_fattn._hardware import Hardware
from jax_fattn._limits import Verdict
from jax_fattn._problem import (
    MASKED_RESIDUAL,
    Cotangents,
    Gradients,
    Operands,
    Options,
    sum_to_shape,
)
from jax_fattn._routing import judge, report_refusal
from jax_fattn._structure import cheaper_variants

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Fused:
    hardware: Hardware
    devices: int  # How many XLA's partitioner may spread the call over.

    def forward(
        self, operands: Operands, options: Options, with_residual: bool
    ) -> tuple[Array, Array | None]:
        def verdict_on(operands: Operands, options: Options) -> Verdict:
            return judge(operands, options, self.hardware, backward=False)

        verdict = verdict_on(operands, options)
        if operands.descale is not None and (verdict.refusals or verdict.facts.dtype.itemsize > 1):
            return through_bfloat16(lambda x: self.forward(x, options, with_residual), operands)
        if verdict.refusals:
            report_refusal(verdict, options, self.hardware)
            return _blockwise.forward(operands, options)

        def run(operands: Operands, options: Options) -> tuple[Array, Array | None]:
            facts = verdict_on(operands, options).facts
            return _rewrites.forward(operands, options, facts, self.devices, with_residual)

        operands, shift = _take_row_terms(operands)
        out, residual = _cheapest(run, verdict_on, operands, options)
        if shift is None:
            return out, residual
        is_dead = shift < MASKED_RESIDUAL
        out = jnp.where(is_dead.swapaxes(-2, -1)[..., None], 0, out)
        return out, None if residual is None else jnp.where(is_dead, -jnp.inf, residual + shift)

    def backward(
        self, operands: Operands, cotangents: Cotangents, options: Options, with_dbias: bool
    ) -> Gradients:
        verdict = judge(operands, options, self.hardware, True, with_dbias)
        if verdict.refusals:
            report_refusal(verdict, options, self.hardware)
            return _blockwise.backward(operands, cotangents, options, with_dbias)

        bias, residual = operands.bias, cotangents.residual
        operands, shift = _take_row_terms(operands)
        has_row_bias = with_dbias and operands.bias is None
        with_dbias &= not has_row_bias
        is_dead = residual == -jnp.inf
        if shift is not None:
            cotangents = cotangents._replace(
                residual=jnp.where(is_dead, residual, residual - shift)
            )

        def verdict_on(operands: Operands, options: Options) -> Verdict:
            return judge(operands, options, self.hardware, True, with_dbias)

        def launch(operands: Operands, cotangents: Cotangents, options: Options) -> Gradients:
            facts = verdict_on(operands, options).facts
            return _rewrites.backward(
                operands, cotangents, options, facts, self.devices, with_dbias
            )

        def run(operands: Operands, options: Options) -> Gradients:
            grads = launch(operands, cotangents, options)
            if cotangents.dresidual is None:
                return grads
            extra = launch(*_residual_problem(operands, cotangents, options))
            return jax.tree.map(
                jnp.add, grads._replace(value=None), extra._replace(value=None)
            )._replace(value=grads.value)

        grads = _cheapest(run, verdict_on, operands, options)
        if not has_row_bias or bias is None:
            return grads
        dshift = jnp.zeros_like(residual) if cotangents.dresidual is None else cotangents.dresidual
        dbias = sum_to_shape(jnp.where(is_dead, 0, dshift)[..., None], bias.shape)
        return grads._replace(bias=dbias.astype(bias.dtype))


def _cheapest(
    run: Callable[[Operands, Options], Result],
    verdict_on: Callable[[Operands, Options], Verdict],
    operands: Operands,
    options: Options,
) -> Result:
    """Runs the first variant that equals the problem, chosen on the device.

    This happens while lowering, after vmap, so the choice is one branch and never a select.
    """
    variants = [v for v in cheaper_variants(operands, options) if not verdict_on(*v[1:]).refusals]
    if not variants:
        return run(operands, options)
    index = jnp.int32(len(variants))
    for position, variant in reversed(list(enumerate(variants))):
        index = jnp.where(variant.is_equal, position, index)
    problems = [*(variant[1:] for variant in variants), (operands, options)]
    return lax.switch(index, [lambda problem=problem: run(*problem) for problem in problems])


def _take_row_terms(operands: Operands) -> tuple[Operands, Array | None]:
    """Removes a bias or mask that is the same for all keys. It only shifts the residual."""
    shift = None
    if (bias := operands.bias) is not None and bias.shape[-1] != operands.kv_len:
        operands, shift = operands._replace(bias=None), bias[..., 0].astype(jnp.float32)
    if (mask := operands.mask) is not None and mask.shape[-1] != operands.kv_len:
        kept = jnp.float32(0) if shift is None else shift
        operands, shift = operands._replace(mask=None), jnp.where(mask[..., 0], kept, -jnp.inf)
    return operands, shift


def _residual_problem(
    operands: Operands, cotangents: Cotangents, options: Options
) -> tuple[Operands, Cotangents, Options]:
    """A backward problem whose gradients are those of the residual, which cuDNN has no input for.

    The logits' gradient is `p * (dout @ value.T - sum(out * dout))`. With a zero value, ones for
    dout and an output that sums to `-dresidual`, that is `p * dresidual`.
    """
    assert cotangents.dresidual is not None
    dtype, narrowest = operands.query.dtype, 16
    wanted = -cotangents.dresidual.swapaxes(-2, -1)[..., None]
    # Two terms, so that their sum keeps twice the dtype's digits.
    high = lax.reduce_precision(wanted, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    out = jnp.concatenate([high, wanted - high], -1).astype(dtype)
    out = jnp.pad(out, [(0, 0)] * (out.ndim - 1) + [(0, narrowest - 2)])
    value = jnp.zeros_like(operands.value, shape=(*operands.value.shape[:-1], narrowest))
    return (
        operands._replace(value=value, seeds=None),
        Cotangents(out, cotangents.residual, jnp.ones_like(out)),
        options.replace(dropout_rate=0.0),
    )
