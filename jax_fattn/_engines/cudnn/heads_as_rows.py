"""A ragged call whose heads are dealt into several rows, so that offsets in each stay small."""

import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.cudnn.call import HandlerCall
from jax_fattn._engines.cudnn.facts import Facts
from jax_fattn._engines.plan import Request
from jax_fattn._problem import Cotangents, Gradients, Operands


class HeadsAsRows:
    """Used like a `HandlerCall`. The new rows are one more batch dimension, the last."""

    def __init__(self, request: Request, facts: Facts):
        operands = request.operands
        self.parts, self.rank = facts.head_parts, len(operands.batch)
        spans, seeds = operands.spans, operands.seeds
        assert spans is not None
        query, key, value = (
            self._deal(x, 1) for x in (operands.query, operands.key, operands.value)
        )
        spans = jnp.repeat(jnp.expand_dims(spans, self.rank), self.parts, self.rank)
        seeds = None if seeds is None else self._deal(seeds, 0)
        dealt = Operands(query, key, value, spans=spans, seeds=seeds)
        self.call = HandlerCall(request.replace(operands=dealt), [], facts)

    def forward(self, with_residual: bool) -> tuple[Array, Array | None]:
        out, residual = self.call.forward(with_residual)
        return self._collect(out, 1), None if residual is None else self._collect(residual, 0)

    def backward(self, cotangents: Cotangents, dbias_shape: tuple[int, ...] | None) -> Gradients:
        out, residual, dout = cotangents[:3]
        dealt = Cotangents(self._deal(out, 1), self._deal(residual, 0), self._deal(dout, 1))
        dquery, dkey, dvalue = (
            self._collect(x, 1) for x in self.call.backward(dealt, dbias_shape)[:3]
        )
        return Gradients(dquery, dkey, dvalue)

    def _deal(self, x: Array, after_batch: int) -> Array:
        """The heads are `after_batch` places after the batch."""
        axis = self.rank + after_batch
        x = x.reshape(*x.shape[:axis], self.parts, -1, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, self.rank)

    def _collect(self, x: Array, after_batch: int) -> Array:
        axis = self.rank + after_batch
        return lax.collapse(jnp.moveaxis(x, self.rank, axis), axis, axis + 2)
