"""Shows a problem's arrays to a handler, so that XLA can split them by row and by head."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._ffi import hardware
from jax_fattn._ffi.custom_call import Layout, Site, custom_call
from jax_fattn._ffi.targets import OWN, target_name, unstaged, versioned
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import aligned_keys

Shown = tuple[Array, tuple[int, ...]]  # An array, and the order in which its dimensions are shown.

# A call that needs more runs long enough to hide its launch, and is faster outside a CUDA graph.
_RECORDABLE_WORKSPACE_BYTES = 64 << 20
_SMALL_BYTES = 8 << 20
_SMALL_RESULT_BYTES = 1 << 20


class Layouts:
    def __init__(self, operands: Operands, site: Site):
        self.operands, self.batch, self.kv_heads = operands, operands.batch, operands.kv_heads
        self.group = operands.group
        self.is_paged = operands.page_table is not None
        is_static = all(isinstance(n, int) for n in operands.query.shape + operands.key.shape)
        self.devices = site.devices if is_static else 1
        # A flat workspace cannot follow the partitioner, nor the library that loads an export.
        self.may_be_recorded = operands.is_static and site.devices == 1 and not site.is_export

    def order(self, heads_axis: int, inner_rank: int) -> tuple[int, ...]:
        """Shows the key/value heads, `heads_axis` places after the batch, beside the batch."""
        rank = len(self.batch)
        batch, heads = list(range(rank)), [rank + heads_axis]
        inner = [rank + axis for axis in range(inner_rank) if axis != heads_axis]
        if heads_axis == 1 and inner_rank > 2:
            # [tokens, group, ...] are shown as [group, tokens, ...].
            inner[:2] = inner[1::-1]
        return tuple((heads + batch if self.is_paged else batch + heads) + inner)

    def split(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], self.kv_heads, self.group, shape[-1])

    def like_query(self, x: Array) -> Shown:
        return x.reshape(self.split(x.shape)), self.order(1, 4)

    def query_key_value(self) -> list[Shown]:
        rank = len(self.batch)
        order = (2, 0, 1, 3) if self.is_paged else (*range(rank), rank + 1, rank, rank + 2)
        query, key, value = self.operands[:3]
        return [self.like_query(query), (key, order), (value, order)]

    def copies(self, size: int) -> int:
        """The length of an axis along which an operand is shared.

        XLA splits every operand as it splits the queries, and how is not known until later. With
        one copy for each device that could get a part, no shard is left without one.
        """
        return 1 if self.devices == 1 else min(self.devices, size)

    def per_row(self, x: Array) -> Shown:
        rank = len(self.batch)
        shape = (*x.shape[:rank], self.copies(self.kv_heads), *x.shape[rank:])
        return jnp.broadcast_to(jnp.expand_dims(x, rank), shape), self.order(0, x.ndim - rank + 1)

    def like_logits(self, x: Array) -> Shown:
        """Shows [*B, N, ., .], which may share the batch and the heads."""
        heads = (1, 1) if x.shape[-3] == 1 else (self.kv_heads, self.group)
        x = x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])
        full = (*self.batch, self.kv_heads)
        leading = [n if n == size else self.copies(size) for n, size in zip(x.shape, full)]  # noqa: B905
        return jnp.broadcast_to(x, (*leading, *x.shape[-3:])), tuple(range(x.ndim))

    def leading_of_gradient(self, x: Array) -> tuple[int, ...]:
        """These replace a bias's [*B, N], so that each shard has its own share of the gradient."""
        *shown, group = self.like_logits(x)[0].shape[:-2]
        # An uneven split pads shards with garbage, which must not be summed with the rest.
        sizes = zip(shown, (*self.batch, self.kv_heads), strict=True)
        return *(size if size % self.devices else n for n, size in sizes), group

    def like_terms(self, x: Array) -> Shown:
        """Shows [*B, N, .], which has all the rows or one, and all the heads or one."""
        rank = len(self.batch)
        if not self.is_paged and any(n != 1 for n in x.shape[:rank]):
            x = jnp.broadcast_to(x, (*self.batch, *x.shape[rank:]))
        if not self.is_paged:
            return self.like_logits(x[..., None, :])[0][..., 0, :], self.order(0, 3)
        heads = (self.copies(self.kv_heads), 1) if x.shape[-2] == 1 else (self.kv_heads, self.group)
        x = x.reshape(x.shape[0], -1, heads[1], x.shape[-1])
        return jnp.broadcast_to(x, (x.shape[0], *heads, x.shape[-1])), self.order(0, 3)

    def leading_of_term_gradient(self, x: Array) -> tuple[int, ...]:
        """As for a bias, but it has all the rows or one."""
        *rows, kv_heads, group = self.leading_of_gradient(x)
        if self.devices > 1:
            return *self.batch, kv_heads, self.group if kv_heads == self.kv_heads else group
        return *(rows if math.prod(rows) == 1 else self.batch), kv_heads, group

    def like_all_pairs(self) -> Layout:
        operands = self.operands
        keys = aligned_keys(operands.kv_len)
        shape = (*self.batch, self.kv_heads, self.group, operands.q_len, keys)
        return Layout(shape, operands.query.dtype, self.order(0, 4))

    def like_query_scalars(self) -> Layout:
        """Each query's `QueryScalars`, as one of our kernels leaves them for the next."""
        shape = (*self.batch, self.kv_heads, self.group, self.operands.q_len, 4)
        return Layout(shape, jnp.float32, self.order(0, 4))

    def like_residual(self, x: Array) -> Shown:
        """Shows [*B, N, T]."""
        return x.reshape(*self.batch, self.kv_heads, self.group, -1), self.order(0, 3)

    def like_gradients(self) -> list[Layout]:
        return [Layout(x.shape, x.dtype, order) for x, order in self.query_key_value()]

    def row_values(self, ids_by_side: bool = True) -> list[tuple[str, Shown]]:
        """The operands that have a few numbers for each row, by the handlers' names for them."""
        operands, ids = self.operands, self.operands.segment_ids
        if ids is not None and operands.key_ids is not None and ids_by_side:
            # Keys, then queries. Padding gets a different id on each side, so it matches nothing.
            sides = [jnp.where(x < 0, pad, x) for x, pad in ((operands.key_ids, -1), (ids, -2))]
            is_square = operands.kv_segment_ids is None
            ids = jnp.stack(sides, -2) if is_square else jnp.concatenate(sides, -1)
        if (window := operands.window) is not None:
            window = jnp.broadcast_to(window[..., 0, 0, :], (*operands.sequences, 2))
        if (scales := operands.scales) is not None:
            scales = jnp.broadcast_to(scales[..., 0, 0, 0], operands.sequences)
        named = {
            "q_lengths": operands.q_lengths,
            "kv_lengths": operands.kv_lengths,
            "spans": operands.spans,
            "window": window,
            "ids": ids,
            "scales": scales,
            "descale": operands.descale,
            "page_table": operands.page_table,
            "new_token_mask": operands.new_token_mask,
        }
        return [(name, self.per_row(x)) for name, x in named.items() if x is not None]

    def head_values(self) -> list[tuple[str, Shown]]:
        """The operands that have a few numbers for each row and head."""
        operands, rank = self.operands, len(self.batch)

        def shown(x: Array) -> Shown:
            shape = (*x.shape[:rank], self.kv_heads, self.group, *x.shape[rank + 1 :])
            return x.reshape(shape), self.order(0, len(shape) - rank)

        if (slopes := operands.slopes) is not None:
            slopes = jnp.broadcast_to(slopes[..., 0, 0], (*operands.sequences, operands.q_heads))
        named = {
            "sinks": None if operands.sinks is None else operands.sinks.astype(jnp.float32),
            "cache_factors": operands.cache_factors,
            "slopes": slopes,
            "seeds": operands.seeds,
        }
        return [(name, shown(x)) for name, x in named.items() if x is not None]

    def like_results(self, value_size: int) -> tuple[Layout, Layout]:
        """A forward's layouts: the output, and the residual."""
        query = self.operands.query
        out = Layout(self.split((*query.shape[:-1], value_size)), query.dtype, self.order(1, 4))
        shape = (*self.batch, self.kv_heads, self.group, self.operands.q_len)
        return out, Layout(shape, jnp.float32, self.order(0, 3))

    def recordable_workspace(self, size: int | None) -> Layout | None:
        """A workspace of `size` bytes, if the call is to take its workspace as a result."""
        if not self.may_be_recorded or size is None or size > _RECORDABLE_WORKSPACE_BYTES:
            return None
        return Layout((size,), jnp.uint8, (0,))

    def workspace_by_row(self, size: int) -> Layout:
        """XLA splits this workspace with the queries, so that a sharded call is recordable too."""
        return Layout((*self.batch, self.copies(self.kv_heads), size), jnp.uint8, self.order(0, 2))

    def workspace_by_head(self, size: int) -> Layout:
        """Each row's key/value heads get so many bytes each."""
        return Layout((*self.batch, self.kv_heads, size), jnp.uint8, self.order(0, 2))

    def call(
        self,
        target: str,
        saved: Sequence[Shown],
        named: Sequence[tuple[str, Shown]],
        results: Sequence[Layout],
        attributes: dict[str, Any],
        workspace: Layout | None,
    ) -> list[Array]:
        """With a workspace, the call can join XLA's CUDA graphs. Else the handler allocates one."""
        # In a loop, XLA would point the call at slices of stacked arrays and record it again for
        # each. Small arrays are cheaper to copy, and barriers make it do that.
        is_small = (
            workspace and sum(x.nbytes for x in jax.tree.leaves(self.operands)) <= _SMALL_BYTES
        )
        # Without barriers, results may lie over operands, and a CUDA graph needs a node for that.
        has_own_results = bool(
            is_small or (workspace and sum(x.nbytes for x in results) <= _SMALL_RESULT_BYTES)
        )
        attributes = attributes | ({"has_own_results": has_own_results} if workspace else {})
        shown = [*self.query_key_value(), *saved, *(shown for _, shown in named)]
        sharded_dims = 1 if self.is_paged else len(self.batch) + 1
        name = target_name(target, is_recordable=bool(workspace))
        # Such a call takes no scratch memory, and an only GPU loads it when it is compiled.
        if has_own_results and target in OWN and len(hardware.cuda_devices()) == 1:
            name = unstaged(name)
        outputs = custom_call(
            name,
            [(lax.optimization_barrier(x) if is_small else x, order) for x, order in shown],
            [workspace, *results] if workspace else results,
            sharded_dims if self.devices > 1 else 0,
            versioned(name, {"operands": ",".join(x for x, _ in named), **attributes}),
        )
        return [
            lax.optimization_barrier(x) if has_own_results else x for x in outputs[-len(results) :]
        ]


def scale_and_band(options: Options, open_side: int) -> dict[str, Any]:
    """The attributes that every target takes."""
    return {
        "scale": np.float64(options.scale),
        "left": np.int64(open_side if options.left is None else options.left),
        "right": np.int64(open_side if options.right is None else options.right),
        "bottom_right": options.bottom_right,
    }
