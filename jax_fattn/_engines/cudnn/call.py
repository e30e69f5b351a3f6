"""Packs a problem that cuDNN accepts into the operands and attributes of the stored targets."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fattn._engines.cudnn.facts import Facts
from jax_fattn._engines.plan import Request
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts, Shown, scale_and_band
from jax_fattn._ffi.targets import BACKWARD_V1, FORWARD_V1, FORWARD_V2, PAGED_V1
from jax_fattn._problem import Cotangents, Gradients, sum_to_shape


class HandlerCall(Layouts):
    """`addends` are added to the logits in place of the operands' bias and mask."""

    def __init__(self, request: Request, addends: Sequence[Array], facts: Facts):
        super().__init__(request.operands, request.site)
        self.request, self.options = request, request.options
        self.addends, self.facts = list(addends), facts

    def forward(self, with_residual: bool) -> tuple[Array, Array | None]:
        query, value = self.operands.query, self.operands.value
        out_shape = (*query.shape[:-1], value.shape[-1])
        results = [self.like_results(value.shape[-1])[0]]
        if with_residual:
            results.append(self._residual_layout())
        # The two versions differ only under a bias, and earlier releases run the first too.
        target = PAGED_V1 if self.is_paged else FORWARD_V2 if self.addends else FORWARD_V1
        out, *rest = self._call(target, [], results)
        if not rest:
            return out.reshape(out_shape), None
        residual = rest[0] if self.operands.spans is None else jnp.moveaxis(rest[0], -3, -1)
        return out.reshape(out_shape), residual.reshape(*self.batch, query.shape[-2], -1)

    def backward(self, cotangents: Cotangents, dbias_shape: tuple[int, ...] | None) -> Gradients:
        """`dbias_shape` is the bias's. The first addend may have one row in place of them all."""
        residual = cotangents.residual.reshape(*self.batch, self.kv_heads, self.group, -1)
        if self.operands.spans is not None:
            residual = jnp.moveaxis(residual, -1, -3)
        saved = [
            self.like_query(cotangents.out),
            (residual, self._residual_layout().order),
            self.like_query(cotangents.dout),
        ]
        results = self.like_gradients()
        if dbias_shape is not None:
            self.addends[0] = self._expand_where_uneven(self.addends[0])
            shown, order = self.like_logits(self.addends[0])
            results.append(Layout(shown.shape[:-2] + dbias_shape[-2:], results[0].dtype, order))
        dquery, dkey, dvalue, *rest = self._call(BACKWARD_V1, saved, results)
        dbias = None
        if dbias_shape is not None:
            dbias = rest[0].reshape(*rest[0].shape[:-4], -1, *dbias_shape[-2:])
            dbias = sum_to_shape(dbias, dbias_shape)
        return Gradients(dquery.reshape(self.operands.query.shape), dkey, dvalue, dbias)

    def _residual_layout(self) -> Layout:
        heads, q_len = (self.kv_heads, self.group), self.operands.q_len
        if self.operands.spans is None:
            return Layout((*self.batch, *heads, q_len), jnp.float32, self.order(0, 3))
        return Layout((*self.batch, q_len, *heads), jnp.float32, self.order(1, 3))

    def _expand_where_uneven(self, bias: Array) -> Array:
        """An uneven split pads shards with garbage rows, which must not be summed into dbias."""
        if self.devices == 1:
            return bias
        shape = list(bias.shape)
        for axis, size in enumerate((*self.batch, self.kv_heads)):
            if size > 1 and size % self.devices != 0:
                shape[axis] = (*self.batch, self.operands.q_heads)[axis]
        return jnp.broadcast_to(bias, shape)

    def _named_operands(self) -> list[tuple[str, Shown]]:
        operands, named = self.operands, self.row_values()
        if operands.seeds is not None:
            seeds = operands.seeds.reshape(self.split(operands.seeds.shape))
            named.append(("seeds", (seeds, self.order(0, 3))))
        return named + [("bias", self.like_logits(x)) for x in self.addends]

    def _launch_blocks(self) -> tuple[int, tuple[int, ...]]:
        """Leading batch dimensions to loop over, and the rows and heads of a launch (0 for any).

        cuDNN's dropout mask depends on the launch, and XLA may partition the backward unlike the
        forward. Launches no larger than the smallest possible shard are the same either way.
        """
        if self.operands.seeds is None or self.devices == 1:
            return self.request.mapped_dims, (0, 0)
        looped = max(self.request.mapped_dims, len(self.batch) - 1)
        sizes = (math.prod(self.batch[looped:]), self.kv_heads)
        return looped, tuple(1 if n % self.devices else n // self.devices for n in sizes)

    def _attributes(self) -> dict[str, Any]:
        options = self.options
        looped, block = self._launch_blocks()
        return scale_and_band(options, open_side=-1) | {
            "shared_axes": tuple(
                sum(1 << axis for axis, size in enumerate(x.shape[:-2]) if size == 1)
                for x in self.addends
            )
            or (0,),
            "soft_cap": np.float64(options.score.logits_soft_cap or 0),
            "dropout_rate": np.float64(options.dropout_rate),
            "reproducible": options.reproducible,
            "mask_padding": self.facts.padding_mask,
            "prefers_hopper": self.request.prefers_hopper,
            "trusts_padding": self.facts.trusts_padding,
            "other_capacities": (0,),  # v1 has it, and nothing reads it.
            "mapped_dims": np.int64(looped),
            "launch_block": block,
        }

    def _workspace_estimate(self, is_backward: bool, with_dbias: bool) -> int:
        """Generous. Should cuDNN want more still, the handler allocates it."""
        operands, spans = self.operands, self.operands.spans
        sizes = (operands.q_len, operands.kv_len, operands.key.shape[-1], operands.value.shape[-1])
        q_len, kv_len, size, v_size = (-(-n // 128) * 128 for n in sizes)
        sequences = 1 if spans is None else spans.shape[-2]
        per_head = 8 * q_len + 256 * sequences
        if is_backward:
            per_head += 4 * (q_len * size + kv_len * (size + v_size))
            if with_dbias or self.options.reproducible:
                per_head += 8 * sequences * q_len * kv_len
        return (1 << 20) + math.prod(self.batch) * (operands.q_heads * per_head + 1024 * sequences)

    def _call(self, target: str, saved: list[Shown], results: list[Layout]) -> list[Array]:
        attributes, workspace = self._attributes(), None
        if self.may_be_recorded:
            estimate = self._workspace_estimate(target == BACKWARD_V1, with_dbias=len(results) > 3)
            workspace = self.recordable_workspace(estimate)
        return self.call(target, saved, self._named_operands(), results, attributes, workspace)
