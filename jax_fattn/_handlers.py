"""Packs a problem that cuDNN accepts into the operands and attributes of our FFI handlers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn import _custom_call, _hopper
from jax_fattn._custom_call import Layout, Site
from jax_fattn._facts import Facts
from jax_fattn._problem import Cotangents, Gradients, Operands, Options, sum_to_shape

_Shown = tuple[Array, tuple[int, ...]]

# A call that needs more runs long enough to hide its launch, and takes an exact workspace instead.
_RECORDABLE_WORKSPACE_BYTES = 64 << 20
_SMALL_BYTES = 8 << 20


class HandlerCall:
    """`addends` are added to the logits in place of the operands' bias and mask."""

    def __init__(
        self,
        operands: Operands,
        options: Options,
        addends: Sequence[Array],
        facts: Facts,
        site: Site,
    ):
        self.operands, self.options, self.addends = operands, options, list(addends)
        self.facts = facts
        self.batch, self.kv_heads = operands.batch, operands.kv_heads
        self.group = operands.q_heads // operands.kv_heads
        self.is_paged = operands.page_table is not None
        is_static = all(isinstance(n, int) for n in operands.query.shape + operands.key.shape)
        self.devices = site.devices if is_static else 1
        # A workspace result cannot follow the partitioner, nor the cuDNN that loads an export.
        self.may_be_recorded = is_static and site.devices == 1 and not site.is_export
        # XLA records every branch in the second call, and none may be left to plan by then.
        self.may_be_recorded &= not options.capacities or facts.plans_dense_twin

    def forward(self, with_residual: bool) -> tuple[Array, Array | None]:
        query, value = self.operands.query, self.operands.value
        out_shape = (*query.shape[:-1], value.shape[-1])
        results = [Layout(self._split(out_shape), query.dtype, self._order(1, 4))]
        if with_residual:
            results.append(self._residual_layout())
        out, *rest = self._call("paged" if self.is_paged else "forward", [], results)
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
            self._like_query(cotangents.out),
            (residual, self._residual_layout().order),
            self._like_query(cotangents.dout),
        ]
        results = [Layout(x.shape, x.dtype, order) for x, order in self._query_key_value()]
        if dbias_shape is not None:
            self.addends[0] = self._expand_where_uneven(self.addends[0])
            shown, order = self._like_logits(self.addends[0])
            results.append(Layout(shown.shape[:-2] + dbias_shape[-2:], results[0].dtype, order))
        dquery, dkey, dvalue, *rest = self._call("backward", saved, results)
        dbias = None
        if dbias_shape is not None:
            dbias = rest[0].reshape(*rest[0].shape[:-4], -1, *dbias_shape[-2:])
            dbias = sum_to_shape(dbias, dbias_shape)
        return Gradients(dquery.reshape(self.operands.query.shape), dkey, dvalue, dbias)

    def _order(self, heads_axis: int, inner_rank: int) -> tuple[int, ...]:
        """Shows the key/value heads, `heads_axis` places after the batch, beside the batch."""
        rank = len(self.batch)
        batch, heads = list(range(rank)), [rank + heads_axis]
        inner = [rank + axis for axis in range(inner_rank) if axis != heads_axis]
        if heads_axis == 1 and inner_rank > 2:
            # [tokens, group, ...] are shown as [group, tokens, ...].
            inner[:2] = inner[1::-1]
        return tuple((heads + batch if self.is_paged else batch + heads) + inner)

    def _split(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], self.kv_heads, self.group, shape[-1])

    def _like_query(self, x: Array) -> _Shown:
        return x.reshape(self._split(x.shape)), self._order(1, 4)

    def _query_key_value(self) -> list[_Shown]:
        rank = len(self.batch)
        order = (2, 0, 1, 3) if self.is_paged else (*range(rank), rank + 1, rank, rank + 2)
        query, key, value = self.operands[:3]
        return [self._like_query(query), (key, order), (value, order)]

    def _residual_layout(self) -> Layout:
        heads, q_len = (self.kv_heads, self.group), self.operands.q_len
        if self.operands.spans is None:
            return Layout((*self.batch, *heads, q_len), jnp.float32, self._order(0, 3))
        return Layout((*self.batch, q_len, *heads), jnp.float32, self._order(1, 3))

    def _copies(self, size: int) -> int:
        """The length of an axis along which an operand is shared.

        XLA splits every operand as it splits the queries, and how is not known until later. With
        one copy for each device that could get a part, no shard is left without one.
        """
        return 1 if self.devices == 1 else min(self.devices, size)

    def _per_row(self, x: Array) -> _Shown:
        rank = len(self.batch)
        shape = (*self.batch, self._copies(self.kv_heads), *x.shape[rank:])
        return jnp.broadcast_to(jnp.expand_dims(x, rank), shape), self._order(0, x.ndim - rank + 1)

    def _like_logits(self, x: Array) -> _Shown:
        heads = (1, 1) if x.shape[-3] == 1 else (self.kv_heads, self.group)
        x = x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])
        full = (*self.batch, self.kv_heads)
        leading = [n if n == size else self._copies(size) for n, size in zip(x.shape, full)]  # noqa: B905
        return jnp.broadcast_to(x, (*leading, *x.shape[-3:])), tuple(range(x.ndim))

    def _expand_where_uneven(self, bias: Array) -> Array:
        """An uneven split pads shards with garbage rows, which must not be summed into dbias."""
        if self.devices == 1:
            return bias
        shape = list(bias.shape)
        for axis, size in enumerate((*self.batch, self.kv_heads)):
            if size > 1 and size % self.devices != 0:
                shape[axis] = (*self.batch, self.operands.q_heads)[axis]
        return jnp.broadcast_to(bias, shape)

    def _optional_operands(self) -> list[tuple[str, _Shown]]:
        operands, ids = self.operands, None
        if (segment_ids := operands.segment_ids) is not None:
            # Keys, then queries. Padding gets a different id on each side, so it matches nothing.
            sides = [jnp.where(segment_ids < 0, padding, segment_ids) for padding in (-1, -2)]
            ids = jnp.stack(sides, -2)
        per_row = {
            "q_lengths": operands.q_lengths,
            "kv_lengths": operands.kv_lengths,
            "spans": operands.spans,
            "ids": ids,
            "descale": operands.descale,
            "page_table": operands.page_table,
        }
        named = [(name, self._per_row(x)) for name, x in per_row.items() if x is not None]
        if operands.seeds is not None:
            seeds = operands.seeds.reshape(self._split(operands.seeds.shape))
            named.append(("seeds", (seeds, self._order(0, 3))))
        return named + [("bias", self._like_logits(x)) for x in self.addends]

    def _launch_blocks(self) -> tuple[int, tuple[int, ...]]:
        """Leading batch dimensions to loop over, and the rows and heads of a launch (0 for any).

        cuDNN's dropout mask depends on the launch, and XLA may partition the backward unlike the
        forward. Launches no larger than the smallest possible shard are the same either way.
        """
        if self.operands.seeds is None or self.devices == 1:
            return self.options.mapped_dims, (0, 0)
        looped = max(self.options.mapped_dims, len(self.batch) - 1)
        sizes = (math.prod(self.batch[looped:]), self.kv_heads)
        return looped, tuple(1 if n % self.devices else n // self.devices for n in sizes)

    def _attributes(self, names: list[str]) -> dict[str, Any]:
        options = self.options
        looped, block = self._launch_blocks()
        return {
            "operands": ",".join(names),
            "shared_axes": tuple(
                sum(1 << axis for axis, size in enumerate(x.shape[:-2]) if size == 1)
                for x in self.addends
            )
            or (0,),
            "scale": np.float64(options.scale),
            "left": np.int64(-1 if options.left is None else options.left),
            "right": np.int64(-1 if options.right is None else options.right),
            "bottom_right": options.bottom_right,
            "soft_cap": np.float64(options.soft_cap or 0),
            "dropout_rate": np.float64(options.dropout_rate),
            "reproducible": options.reproducible,
            "mask_padding": self.facts.padding_mask,
            "prefers_hopper": self.facts.prefers_hopper,
            "trusts_padding": self.facts.trusts_padding,
            "other_capacities": options.capacities or (0,),
            "mapped_dims": np.int64(looped),
            "launch_block": block,
        }

    def _workspace_estimate(self, is_backward: bool, with_dbias: bool) -> int:
        """Generous. Should cuDNN want more still, the handler allocates it."""
        operands, spans = self.operands, self.operands.spans
        is_ours = is_backward and self.facts.prefers_hopper
        if is_ours and (exact := _hopper.workspace_bytes(operands, self.facts)):
            return exact
        sizes = (operands.q_len, operands.kv_len, operands.key.shape[-1], operands.value.shape[-1])
        q_len, kv_len, size, v_size = (-(-n // 128) * 128 for n in sizes)
        sequences = 1 if spans is None else spans.shape[-2]
        per_head = 8 * q_len + 256 * sequences
        if is_backward:
            per_head += 4 * (q_len * size + kv_len * (size + v_size))
            if with_dbias or self.options.reproducible:
                per_head += 8 * sequences * q_len * kv_len
        return (1 << 20) + math.prod(self.batch) * (operands.q_heads * per_head + 1024 * sequences)

    def _call(self, what: str, saved: list[_Shown], results: list[Layout]) -> list[Array]:
        optional = self._optional_operands()
        sharded_dims = 1 if self.is_paged else len(self.batch) + 1
        workspace = []
        attributes = self._attributes([name for name, _ in optional])
        if self.may_be_recorded:
            estimate = self._workspace_estimate(what == "backward", with_dbias=len(results) > 3)
            if estimate <= _RECORDABLE_WORKSPACE_BYTES:
                workspace = [Layout((estimate,), jnp.uint8, (0,))]
        if workspace and self.facts.plans_dense_twin:
            attributes["dense_twin_has_lengths"] = self.options.had_lengths
        # In a loop, XLA would point the call at slices of stacked arrays and record it again for
        # each. Small arrays are cheaper to copy, and barriers make it do that.
        is_small = (
            bool(workspace)
            and sum(x.nbytes for x in jax.tree.leaves(self.operands)) <= _SMALL_BYTES
        )
        isolate = lax.optimization_barrier if is_small else lambda x: x
        shown = [*self._query_key_value(), *saved, *(shown for _, shown in optional)]
        outputs = _custom_call.custom_call(
            _custom_call.target_name(what, is_recordable=bool(workspace)),
            [(isolate(x), order) for x, order in shown],
            workspace + results,
            sharded_dims if self.devices > 1 else 0,
            attributes,
        )
        return [isolate(x) for x in outputs[len(workspace) :]]
