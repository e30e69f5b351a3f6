"""What the two primitives become on a CUDA device: cuDNN where it can, else blockwise XLA."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn import _blockwise, _blockwise_backward, _rewrites
from jax_fattn._custom_call import Site
from jax_fattn._few_queries import packing_for
from jax_fattn._fp8 import through_bfloat16
from jax_fattn._hardware import Hardware
from jax_fattn._problem import (
    Cotangents,
    Gradients,
    Operands,
    Options,
)
from jax_fattn._routing import Verdict, for_any_ids, fused_variants, judge, report_refusal

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Fused:
    hardware: Hardware
    site: Site

    def forward(
        self, operands: Operands, options: Options, with_residual: bool
    ) -> tuple[Array, Array | None]:
        def verdict_on(operands: Operands, options: Options) -> Verdict:
            return judge(operands, options, self.hardware, backward=False)

        if operands.descale is not None:
            verdict = verdict_on(operands, options)
            if verdict.refusals or verdict.facts.dtype.itemsize > 1:
                return through_bfloat16(lambda x: self.forward(x, options, with_residual), operands)

        if packing := packing_for(operands, options, self.hardware, False, self.site.devices):
            return packing.forward(self.forward, operands, options, with_residual)

        def run(operands: Operands, options: Options) -> tuple[Array, Array | None]:
            facts, _, refusals = verdict_on(operands, options)
            if not refusals:
                return _rewrites.forward(operands, options, facts, self.site, with_residual)
            out, residual = _blockwise.forward(operands, options, with_residual)
            return out, residual if with_residual else None

        return self._cheapest(run, verdict_on, operands, options)

    def backward(
        self, operands: Operands, cotangents: Cotangents, options: Options, with_dbias: bool
    ) -> Gradients:
        def verdict_on(operands: Operands, options: Options) -> Verdict:
            return judge(operands, options, self.hardware, True, with_dbias, self.site.devices)

        def launch(operands: Operands, cotangents: Cotangents, options: Options) -> Gradients:
            facts = verdict_on(operands, options).facts
            return _rewrites.backward(operands, cotangents, options, facts, self.site, with_dbias)

        def run(operands: Operands, options: Options) -> Gradients:
            if verdict_on(operands, options).refusals:
                return _blockwise_backward.backward(operands, cotangents, options, with_dbias)
            grads = launch(operands, cotangents, options)
            if cotangents.dresidual is None:
                return grads
            extra = launch(*_residual_problem(operands, cotangents, options))
            # That problem's value is another array, and the residual depends on neither.
            return Gradients(
                grads.query + extra.query,
                grads.key + extra.key,
                grads.value,
                jax.tree.map(jnp.add, grads.bias, extra.bias),
            )

        if packing := packing_for(operands, options, self.hardware, True, self.site.devices):
            differentiate = functools.partial(self.backward, with_dbias=with_dbias)
            return packing.backward(differentiate, operands, cotangents, options)
        if cotangents.dresidual is None and (
            both := for_any_ids(operands, options, self.hardware, verdict_on)
        ):
            return launch(both, cotangents, options)
        return self._cheapest(run, verdict_on, operands, options)

    def _cheapest(
        self,
        run: Callable[[Operands, Options], Result],
        verdict_on: Callable[[Operands, Options], Verdict],
        operands: Operands,
        options: Options,
    ) -> Result:
        """Runs the first variant that equals the problem, chosen on the device.

        This happens while lowering, after vmap, so the choice is one branch and never a select.
        """
        variants = fused_variants(operands, options, verdict_on)
        verdict = verdict_on(operands, options)
        if verdict.refusals and (not variants or options.implementation == "cudnn"):
            report_refusal(verdict, options, self.hardware)
        if not variants:
            return run(operands, options)
        index = jnp.int32(len(variants))
        for position, variant in reversed(list(enumerate(variants))):
            index = jnp.where(variant.is_equal, position, index)
        problems = [*(variant[1:] for variant in variants), (operands, options)]
        return lax.switch(index, [functools.partial(run, *problem) for problem in problems])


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
