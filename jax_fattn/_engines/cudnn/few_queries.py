"""Packs a few queries over many keys, as in speculative decoding, so that they share their reads.

cuDNN gives each head a tile of 128 queries, which reads all the keys. Packed, the queries of a
whole group read them once. docs/internals/cudnn.md has the rules.
"""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.cudnn.review import judge
from jax_fattn._engines.plan import Plan, Planner, Refusal, Request
from jax_fattn._problem import Cotangents, Operands, Options
from jax_fattn._problem.merging import merge_wide
from jax_fattn._problem.visibility import clamped_lengths, visible_keys

Form = Literal["heads", "tokens"]


@dataclasses.dataclass(frozen=True)
class Packing:
    """The queries become heads of a single token, or else the group's heads become tokens."""

    form: Form
    q_len: int
    kv_heads: int
    group: int

    def __str__(self) -> str:
        how = "the heads of one token" if self.form == "heads" else "one head for each group"
        return f"{self.q_len} queries would each read all the keys: they are packed as {how}"

    def pack(self, x: Array) -> Array:
        """Packs [*B, T, N, D]."""
        batch, size = x.shape[:-3], x.shape[-1]
        x = x.reshape(*batch, self.q_len, self.kv_heads, self.group, size)
        if self.form == "heads":
            return x.swapaxes(-4, -3).reshape(*batch, 1, -1, size)
        return x.swapaxes(-3, -2).reshape(*batch, -1, self.kv_heads, size)

    def unpack(self, x: Array) -> Array:
        batch, size = x.shape[:-3], x.shape[-1]
        if self.form == "heads":
            x = x.reshape(*batch, self.kv_heads, self.q_len, self.group, size).swapaxes(-4, -3)
        else:
            x = x.reshape(*batch, self.q_len, self.group, self.kv_heads, size).swapaxes(-3, -2)
        return x.reshape(*batch, self.q_len, -1, size)

    def packed(self, request: Request) -> Request:
        """The packed request, without the band. As heads, without the queries' lengths too."""
        operands, q_lengths = request.operands, None
        if operands.q_lengths is not None and self.form == "tokens":
            q_lengths = jnp.clip(operands.q_lengths, 0, self.q_len) * self.group
        packed = operands._replace(query=self.pack(operands.query), q_lengths=q_lengths)
        unbanded = request.options.replace(right=None, bottom_right=False)
        return request.replace(operands=packed, options=unbanded)

    def plan(self, request: Request, plan_part: Planner) -> Plan | None:
        if request.cotangents is None:
            return self._plan_forward(request, plan_part)
        out, residual, dout, dresidual, _, _ = request.cotangents
        cotangents = Cotangents(
            self.pack(out),
            self._pack_scalars(residual),
            self.pack(dout),
            None if dresidual is None else self._pack_scalars(dresidual),
        )
        part = plan_part(self.packed(request).replace(cotangents=cotangents))
        if isinstance(part, Refusal):
            return None
        return part.then(lambda grads: grads._replace(query=self.unpack(grads.query)), str(self))

    def _pack_scalars(self, x: Array) -> Array:
        return _heads_first(self.pack(_tokens_first(x)))

    def _plan_forward(self, request: Request, plan_part: Planner) -> Plan | None:
        operands, options, packed = request.operands, request.options, self.packed(request)
        last_key = visible_keys(operands, options)[1]
        newest = None
        if options.has_band:
            # All queries see the keys before the first one's last. The rest are few, and go apart.
            shared = jnp.broadcast_to(jnp.maximum(last_key[..., 0], 0), operands.batch)
            packed = packed.replace(
                operands=packed.operands._replace(kv_lengths=shared), with_residual=True
            )
            newest = plan_part(_newest(request, shared))
        older = plan_part(packed)
        if isinstance(older, Refusal) or isinstance(newest, Refusal):
            return None

        def finish(results: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            out, residual = results
            out = self.unpack(out)
            total = None if residual is None else self.unpack(_tokens_first(residual))
            if newest is not None:
                rest, its_residual = newest.run()
                assert total is not None
                out, rest = out.astype(total.dtype), rest.astype(total.dtype)
                out, total = merge_wide((out, total), (rest, _tokens_first(its_residual)))
            is_live = (last_key >= 0)[..., None, None]
            out = jnp.where(is_live, out, 0).astype(operands.query.dtype)
            if total is None or not request.with_residual:
                return out, None
            return out, _heads_first(jnp.where(is_live, total, -jnp.inf))

        return older.then(finish, str(self))


def packing_for(request: Request) -> Packing | None:
    """The packing that is faster than the problem as it stands, if there is one."""
    operands, options = request.operands, request.options
    if not (request.is_on_hopper and operands.is_static and _is_packable(operands, options)):
        return None
    if "cudnn packing" in request.tuning.without:
        return None
    choose = _for_backward if request.is_backward else _for_forward
    heads = math.prod(operands.batch) * operands.kv_heads / request.site.devices
    group = operands.group
    if (form := choose(request, heads, group)) is None:
        return None
    packing = Packing(form, operands.q_len, operands.kv_heads, group)
    packed = packing.packed(request)
    # A rule that adds a query would undo it.
    return packing if judge(packed).facts.q_len == packed.operands.q_len else None


def _is_packable(operands: Operands, options: Options) -> bool:
    extras = (operands.bias, operands.segment_ids, operands.spans, operands.seeds)
    is_key_mask = operands.mask is None or operands.mask.shape[-3:-1] == (1, 1)
    return (
        all(x is None for x in extras)
        and is_key_mask
        and options.left is None
        and not options.reproducible
    )


def _for_forward(request: Request, heads: float, group: int) -> Form | None:
    """`heads` counts key/value heads over all rows."""
    operands, options = request.operands, request.options
    waves = math.ceil(heads * group / request.multiprocessors)
    if not 1 < operands.q_len <= 64 or operands.kv_len < 512:
        return None
    if options.right is not None:
        is_at_the_end = options.bottom_right or 2 * options.right > operands.kv_len
        # The newest keys take several small kernels, which only a long call makes up for.
        if operands.mask is not None or not is_at_the_end or waves * operands.kv_len < 8192:
            return None
    # One token takes the decoding kernel, which also splits the keys when there are few heads.
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    decodes = operands.mask is None and options.score.is_linear and sizes[0] == sizes[1] <= 256
    if decodes and operands.q_len * group <= (32 if heads >= 64 else 128):
        return "heads"
    return "tokens" if group > 1 and waves > 1 else None


def _for_backward(request: Request, heads: float, group: int) -> Form | None:
    operands, options = request.operands, request.options
    # The backward spreads over tiles of keys, of which there are then fewer.
    is_wide = operands.kv_len >= 8 * operands.q_len and heads * operands.kv_len / 128 >= 256
    is_few = group > 1 and operands.q_len <= 512
    return "tokens" if is_few and is_wide and not options.has_band else None


def _tokens_first(residual: Array) -> Array:
    return residual.swapaxes(-2, -1)[..., None]


def _heads_first(residual: Array) -> Array:
    return residual[..., 0].swapaxes(-2, -1)


def _newest(request: Request, first: Array) -> Request:
    """The problem of the keys from `first` [*B] on, of which the queries see one each at most."""
    operands, options = request.operands, request.options
    shape = (*operands.batch, operands.q_len)
    offset = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    kv_lengths = clamped_lengths(operands)[1] - first[..., None]
    is_filled = offset < kv_lengths
    index = jnp.where(is_filled, first[..., None] + offset, 0)

    def take(x: Array) -> Array:
        if (table := operands.page_table) is None:
            x = jnp.take_along_axis(x, index[..., None, None], -3, mode="promise_in_bounds")
        else:
            x = x[jnp.take_along_axis(table, index // x.shape[1], -1), index % x.shape[1]]
        return jnp.where(is_filled[..., None, None], x, 0)  # An unused page may hold NaN.

    key, value = take(operands.key), take(operands.value)
    newest = operands._replace(key=key, value=value, kv_lengths=kv_lengths[..., 0], page_table=None)
    options = options if options.bottom_right else options.replace(right=0)
    return request.replace(operands=newest, options=options, with_residual=True)
