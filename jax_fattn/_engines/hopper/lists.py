"""What Hopper's kernels for lists of keys take, and their calls. docs/internals/lists.md says how
they work.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.hopper.forward_tilings import UNIT
from jax_fattn._engines.hopper.list_tilings import (
    LEAST_BLOCK,
    block_tiling,
    chunk_tokens,
    is_latent,
    piece_size,
)
from jax_fattn._engines.native import key_lists
from jax_fattn._engines.native.call import Call, rewrites, shape_of
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.limits import MOST_VECTORS, TOO_LARGE, is_sliced
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._ffi import native
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.targets import HOPPER_LISTS
from jax_fattn._problem import Cotangents, Gradients, Results, resize
from jax_fattn._problem.key_lists import visible_listed_keys
from jax_fattn._problem.remainders import delta_of, less_dresidual, sink_gradients

_WARPS = 4  # Each gives its own share of a latent's key weights.
_FORMS = Finding(
    "key_indices",
    "it takes key_indices in two forms: single keys, with value=None, value_head_size=512 and a "
    f"head size of 512 or 576; or a key_block_size with a divisor from {LEAST_BLOCK} to {UNIT}, "
    f"with head sizes up to 256, groups of up to {UNIT} heads and no pages.",
)
_TOO_LONG = Finding(
    "size", "these lists are too long for its workspace. Split them, and use merge."
)


def plan(request: NativeRequest) -> Answer:
    if request.operands.key_indices is None:
        return Refusal((key_lists.NO_LISTS,))
    findings = list(key_lists.list_limits(request, "return_max_logits", "return_key_weights"))
    if findings := findings or list(_limits(request)):
        return Refusal(tuple(findings))
    run = _backward if request.is_backward else _forward
    texts = rewrites(request, shares_pool=is_latent(request))
    return Plan("hopper", functools.partial(run, request), texts)


def _limits(request: NativeRequest) -> Iterator[Finding]:
    operands = request.operands
    fits_blocks = operands.page_table is None and operands.group <= UNIT and not is_sliced(request)
    if not (is_latent(request) or (fits_blocks and piece_size(request))):
        yield _FORMS
    elif not chunk_tokens(request):
        yield _TOO_LONG
    elif max(math.prod(x.shape[:-1]) for x in operands[:2]) > MOST_VECTORS:
        yield TOO_LARGE


class _Lists:
    """A call, with the lists as its kernels read them: see KeyLists in sm90/lists/params.h."""

    def __init__(self, request: NativeRequest):
        given, self.is_latent = request.operands, is_latent(request)
        operands, options = key_lists.without_lists(given, request.options)
        arrays = _of_latent(request) if self.is_latent else _of_blocks(request)
        if given.page_table is not None:
            rows = given.batch[0]
            scales = None if given.scales is None else given.scales[:: given.sequences[0] // rows]
            table = jnp.zeros((rows, 1), jnp.int32)  # The kernel only needs to know of the pool.
            operands = operands._replace(page_table=table, scales=scales)
        plain = request.replace(operands=operands, options=options)
        self.call = Call(plain, has_cells=False, shares_pool=self.is_latent)

        config = Config.of(
            plain,
            pass_="backward" if request.is_backward else "forward",
            shares_pool=self.is_latent,
            is_ordered=request.is_backward and options.reproducible,
            finds_key_weights=options.return_key_weights,
        )
        if not self.is_latent:
            config = config.replace(tiling=request.tuning.instead_of(block_tiling(request, config)))
        self.config = config
        self.indices, self.chunk_tokens = arrays["indices"], chunk_tokens(request)
        if config.is_ordered or not self.is_latent:
            arrays |= _sorted(self.indices, self.chunk_tokens)
        self.shown = {name: self._for_each_head(x) for name, x in arrays.items()}

    def _for_each_head(self, x: Array) -> tuple[Array, tuple[int, ...]]:
        layouts = self.call.layouts
        own = x.shape[len(layouts.batch) + 1 :]
        order = layouts.order(0, 1 + len(own))
        return jnp.broadcast_to(x, (*layouts.batch, layouts.kv_heads, *own)), order

    def launch(self, operands: dict[str, Any], results: dict[str, Layout]) -> dict[str, Array]:
        sizes = {"list_entries": self.indices.shape[-1], "chunk_tokens": self.chunk_tokens}
        size = native.list_bytes(shape_of(self.call.request, self.config, **sizes))
        workspace = (
            self.call.layouts.recordable_workspace(size)
            if size
            else self.call.layouts.workspace_by_row(1)
        )
        return self.call.launch(
            HOPPER_LISTS,
            self.config,
            self.shown | operands,
            results,
            workspace,
            chunk_tokens=self.chunk_tokens,
        )


def _of_latent(request: NativeRequest) -> dict[str, Array]:
    given = request.operands
    keys = visible_listed_keys(given, request.options)
    if given.page_table is not None:
        sequence = key_lists.sequence_of_tokens(given)[..., None, :, None]
        keys = key_lists.in_pool(given, sequence, keys)
    count = keys.shape[-1]
    indices = resize(keys + 1, -1, count + -count % UNIT) - 1
    ends = jnp.where(keys < 0, 0, lax.broadcasted_iota(jnp.int32, keys.shape, keys.ndim - 1) + 1)
    return {"indices": indices, "list_ends": ends.max(-1)}


def _of_blocks(request: NativeRequest) -> dict[str, Array]:
    blocks = key_lists.visible_blocks(request.operands, request.options, piece_size(request))
    return {"indices": blocks.indices, "list_bits": blocks.bits}


def _sorted(indices: Array, chunk: int) -> dict[str, Array]:
    *leading, tokens, count = indices.shape
    chunks = (resize(indices + 1, -2, tokens + -tokens % chunk) - 1).reshape(
        *leading, -1, chunk * count
    )
    entries = lax.broadcasted_iota(jnp.int32, chunks.shape, chunks.ndim - 1)
    ascending, entries = lax.sort((chunks.astype(jnp.uint32), entries), num_keys=1)
    return {"sorted_indices": ascending.astype(jnp.int32), "sorted_entries": entries}


def _forward(request: NativeRequest) -> Results:
    lists, given = _Lists(request), request.operands
    call, layouts = lists.call, lists.call.layouts
    wanted = call.like_results(lists.config)
    if request.options.return_key_weights:
        parts = _WARPS * math.ceil(given.group / UNIT) if lists.is_latent else 1
        shape = (*given.batch, given.kv_heads, given.q_len, parts, lists.indices.shape[-1])
        wanted["key_weights"] = Layout(shape, jnp.float32, layouts.order(0, 4))
    got = lists.launch({}, wanted)
    results = call.results(lists.config, got)
    if "key_weights" not in got or given.key_indices is None:
        return results
    # A latent's are not written past the end of a list.
    weights = jnp.where(lists.indices < 0, 0, got["key_weights"].sum(-2)).swapaxes(-3, -2)
    count = given.key_indices.shape[-1]
    if lists.is_latent:
        return results._replace(key_weights=weights[..., :count])
    return results._replace(key_weights=weights.reshape(*weights.shape[:-1], count, -1).sum(-1))


def _backward(request: NativeRequest) -> Gradients:
    lists, cotangents = _Lists(request), request.cotangents
    call, layouts = lists.call, lists.call.layouts
    assert cotangents is not None
    # Fused with what follows, XLA's sum would take five times as long.
    delta = lax.optimization_barrier(less_dresidual(delta_of(cotangents), cotangents.dresidual))
    operands = {
        "dout": layouts.like_query(resize(cotangents.dout, -1, call.value_size)),
        "scalars": layouts.like_query(_scalars(request, cotangents, delta)),
    }
    wanted = call.like_gradients()
    if lists.is_latent:  # The key's gradient has the value's in it.
        del wanted["dvalue"]
    got = {"dvalue": jnp.zeros_like(request.operands.value)} | lists.launch(operands, wanted)
    return Gradients(*call.vector_gradients(got), sinks=sink_gradients(cotangents, delta))


def _scalars(request: NativeRequest, cotangents: Cotangents, delta: Array) -> Array:
    """Each query's `QueryScalars`, [*B, T, N, 4]. They end in the inverse of a factor on P."""
    residual, remainders = cotangents.residual, cotangents.remainders
    assert remainders is not None
    is_dead, exponent = residual == -jnp.inf, jnp.zeros_like(residual, jnp.int32)
    if cotangents.dout.dtype == jnp.float16:
        exponent += _float16_exponent(request, cotangents)
    columns = (
        jnp.where(is_dead, jnp.inf, residual),
        jnp.where(is_dead, 0, delta),
        jnp.where(is_dead, 0, exponent - remainders.residual * math.log2(math.e)),
        jnp.ldexp(jnp.float32(1), -exponent),
    )
    return jnp.stack([x.mT for x in columns], -1).astype(jnp.float32)


def _float16_exponent(request: NativeRequest, cotangents: Cotangents) -> Array:
    """Its power of two about undoes the scale in dS, unless a group's dS would then overflow."""
    operands, (out, residual, dout, dresidual, _, _) = request.operands, cotangents
    reach = (abs(dout).astype(jnp.float32) * jnp.maximum(abs(out), 1)).sum(-1).mT
    reach = lax.optimization_barrier(reach if dresidual is None else reach + abs(dresidual))
    reach = jnp.where(residual == -jnp.inf, 0, reach).reshape(
        *operands.batch, operands.kv_heads, -1
    )
    scale = request.options.scale * (1 if operands.scales is None else operands.scales[..., 0])
    shrinking = scale * jnp.maximum(reach.max(-1, keepdims=True) / 2**14, 1)
    return jnp.repeat(-jnp.frexp(shrinking.clip(2**-14, 2**14))[1], operands.group, -2)
