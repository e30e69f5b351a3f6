"""What the portable kernels take, where they are the faster, and their calls."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fattn._engines.hopper import portable_tilings
from jax_fattn._engines.hopper.common import (
    SUPPORTED,
    SUPPORTED_FORWARD,
    aligned,
    attributes,
    forward_attributes,
    forward_layouts,
    forward_results,
    gradients,
    limits,
    rewrites,
    saved_beside_residual,
)
from jax_fattn._engines.hopper.masks import mask_arguments
from jax_fattn._engines.hopper.portable_tilings import Pass, Shape, Tiling
from jax_fattn._engines.hopper.terms import Kinds, term_arguments
from jax_fattn._engines.hopper.tilings import LONG_CACHE, MULTIPROCESSORS, UNIT, rows_on_a_device
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal, Request
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts, Shown
from jax_fattn._ffi.targets import PORTABLE
from jax_fattn._problem import Gradients, Results, resize, sum_to_shape
from jax_fattn._problem.mask_forms import aligned_keys
from jax_fattn._problem.precision import EXACT, TF32, precision_names
from jax_fattn._problem.visibility import with_band_in_window

_LEAST_STEPS_OF_A_PART = 4


def plan(request: Request) -> Answer:
    supported = SUPPORTED if request.is_backward else SUPPORTED_FORWARD
    if findings := request.beyond(supported) or list(_limits(request)):
        return Refusal(tuple(findings))
    run = functools.partial(_backward if request.is_backward else _forward, request)
    return Plan("hopper", run, rewrites(request.operands))


def _limits(request: Request) -> Iterator[Finding]:
    operands, options = request.operands, request.options
    is_wide = operands.query.dtype == jnp.float32
    # With dropout both directions must get this engine, and vmap may have mapped only one.
    mapped = request.mapped_dims if options.dropout_rate else 0
    yield from limits(request, mapped)
    if not operands.is_static:
        return
    if is_wide and not precision_names(options.precision) <= TF32 | EXACT:
        text = f"it has no products of precision {options.precision}"
        yield Finding("precision", f'{text}. Use "default" or "highest".')
    vectors = max(operands.q_len * operands.q_heads, operands.kv_len * operands.kv_heads)
    vectors *= math.prod(operands.batch[mapped:])
    if max(operands.q_len, operands.kv_len) > 2**28 or vectors > 2**30:
        yield Finding("size", "it takes up to 2**30 vectors, in rows of 2**28. Split the call.")
    features = operands.query.shape[-1] + operands.value.shape[-1]
    room = portable_tilings.shared_bytes_of(getattr(request.hardware, "arch", None) or 90)
    if is_wide and operands.bias is not None and features > 192 and room < 128 << 10:
        text = "this GPU's shared memory holds float32 heads of up to 96 beside a bias"
        yield Finding("shared memory", f"{text}. Cast query, key and value to bfloat16.")
    if is_wide and options.implementation is None and _is_a_long_cache(request):
        text = "a few float32 queries over many keys would leave most of the GPU idle"
        yield Finding("cache", f"{text}. Cast query, key and value to bfloat16.")


def _is_a_long_cache(request: Request) -> bool:
    """A block walks all the keys of its queries, where XLA spreads them over the GPU."""
    operands = request.operands
    if request.options.dropout_rate or operands.q_len > 64 or operands.kv_len < LONG_CACHE:
        return False
    return rows_on_a_device(request) * operands.q_heads < MULTIPROCESSORS


def is_exact(request: Request) -> bool:
    is_wide = request.operands.query.dtype == jnp.float32
    return is_wide and bool(precision_names(request.options.precision) & EXACT)


def is_faster(request: Request) -> bool:
    """Than the kernels for Hopper alone, whose tiles are too large for small problems."""
    operands = request.operands
    if operands.bias is None or not operands.is_static:
        return False
    features = operands.query.shape[-1] + operands.value.shape[-1]
    most = 192 if request.is_backward and features <= 64 else UNIT if features <= 128 else 0
    return max(operands.q_len, operands.kv_len) <= most


class Passes:
    """What the calls of one direction have in common."""

    def __init__(self, request: Request):
        operands, self.options = with_band_in_window(request.operands, request.options)
        self.request, self.operands = request, aligned(operands)
        self.layouts = Layouts(
            self.operands._replace(kv_segment_ids=operands.key_ids), request.site
        )
        mask = mask_arguments(self.layouts, self.options)
        terms = term_arguments(self.layouts, self.options)
        self._named = self.layouts.row_values() + mask.named + terms.named
        self._attributes = attributes(self.operands, self.options) | mask.attributes
        self._attributes |= terms.attributes
        assert request.hardware is not None
        self._architecture = request.hardware.arch or 90
        query, _, value = self.operands[:3]
        self._shape = Shape(
            operands.q_len,
            operands.kv_len,
            query.dtype.name,
            query.shape[-1],
            value.shape[-1],
            is_exact(request),
            self.options.soft_cap is not None,
            bool(mask.named),
            Kinds.of(operands),
        )

    def tiling(self, which: Pass) -> Tiling:
        if self._is_for_hopper(which):
            return portable_tilings.dbias_on_hopper(self._shape)
        heads = self.operands.kv_heads if which == Pass.DKEYS else self.operands.q_heads
        spread = MULTIPROCESSORS / (rows_on_a_device(self.request) * heads)
        return portable_tilings.tiling_for(which, self._shape, self._architecture, spread)

    def _is_for_hopper(self, which: Pass) -> bool:
        """dbias has a faster kernel there, for all but the rarer options and the shortest rows."""
        shape, names = self._shape, {name for name, _ in self._named}
        is_usual = not (
            shape.has_cap
            or shape.dtype == "float32"
            or names & {"ids", "ranges", "blocks", "scales"}
        )
        fills_tiles = shape.terms.bias_has_lines and shape.q_len > UNIT
        return which == Pass.DBIAS and self._architecture == 90 and is_usual and fills_tiles

    def call(
        self,
        which: Pass,
        named: Sequence[tuple[str, Shown]],
        results: Sequence[Layout],
        parts: int = 1,
    ) -> list[Array]:
        configuration = {
            "pass": np.int64(which),
            "tiling": tuple(map(int, self.tiling(which))),
            "parts": np.int64(parts),
            "is_for_hopper": self._is_for_hopper(which),
            "is_exact": self._shape.is_exact,
            **forward_attributes(self.request),
        }
        named, all_attributes = [*self._named, *named], self._attributes | configuration
        # There is no workspace, but only a call that has one can join XLA's CUDA graphs.
        unused = self.layouts.workspace_by_row(1)
        return self.layouts.call(PORTABLE, [], named, results, all_attributes, unused)

    def parts(self, which: Pass, blocks: float, steps: float) -> int:
        """Into which to split each of so many blocks, so that they fill the GPU in whole waves."""
        wave = MULTIPROCESSORS * portable_tilings.resident_blocks(
            which, self._shape, self.tiling(which)
        )
        most = max(min(int(steps) // _LEAST_STEPS_OF_A_PART, math.ceil(4 * wave / blocks)), 1)
        # In steps. A part also starts, and writes results that are read again.
        return min(range(1, most + 1), key=lambda n: math.ceil(blocks * n / wave) * (steps / n + 4))

    def query_gradient(self) -> tuple[Array, Array | None, list[tuple[str, Shown]]]:
        """With that of the slopes if it is wanted, and the operands of the other passes."""
        layouts, cotangents, slopes = self.layouts, self.request.cotangents, self.operands.slopes
        assert cotangents is not None
        out, dout = (
            (name, layouts.like_query(resize(x, -1, self.operands.value.shape[-1])))
            for name, x in (("out", cotangents.out), ("dout", cotangents.dout))
        )
        residual = ("residual", layouts.like_residual(cotangents.residual))
        dquery, scalars = self.call(
            Pass.DQUERY,
            [out, dout, residual, *saved_beside_residual(layouts, cotangents)],
            [layouts.like_gradients()[0], for_scalars := layouts.like_row_scalars()],
        )
        dslopes = None
        if self.request.with_dslopes and slopes is not None:
            shares = scalars[..., -1].reshape(*cotangents.residual.shape, 1)
            dslopes = sum_to_shape(shares, slopes.shape)
        return dquery, dslopes, [dout, ("scalars", (scalars, for_scalars.order))]

    def key_gradients(self, saved: list[tuple[str, Shown]]) -> list[Array]:
        operands, tiling, parts = self.operands, self.tiling(Pass.DKEYS), 1
        if operands.key.dtype == jnp.float32:
            heads = rows_on_a_device(self.request) * operands.kv_heads
            steps = math.ceil(operands.q_len / tiling.tile) * self.layouts.group
            blocks = heads * math.ceil(operands.kv_len / tiling.held)
            parts = self.parts(Pass.DKEYS, blocks, steps) if blocks < 2 * MULTIPROCESSORS else 1
        results = [
            Layout((*operands.batch, parts * operands.kv_len, *x.shape[-2:]), x.dtype, x.order)
            for x in self.layouts.like_gradients()[1:]
        ]
        shares = self.call(Pass.DKEYS, saved, results, parts)
        return [x.reshape(*operands.batch, parts, -1, *x.shape[-2:]).sum(-4) for x in shares]

    def bias_gradient(self, saved: list[tuple[str, Shown]]) -> Array:
        operands, tiling, bias = self.operands, self.tiling(Pass.DBIAS), self.operands.bias
        assert bias is not None
        leading, has_lines = self.layouts.leading_of_gradient(bias), bias.shape[-2] > 1
        strips = math.ceil(operands.q_len / tiling.held)
        tiles = math.ceil(operands.kv_len / tiling.tile) / self.layouts.devices
        blocks = math.prod(leading) * (strips if has_lines else 1) * tiles
        steps = math.prod(operands.batch) * operands.q_heads * strips * tiles / blocks
        parts = self.parts(Pass.DBIAS, blocks, steps)

        lines = parts * (operands.q_len if has_lines else tiling.warps)
        width = aligned_keys(operands.kv_len)
        is_final = math.prod(leading) * lines == math.prod(bias.shape[:-1]) and bias.itemsize == 2
        shape = (*leading, lines, width)
        result = Layout(shape, bias.dtype if is_final else jnp.float32, tuple(range(len(shape))))
        (shares,) = self.call(Pass.DBIAS, saved, [result], parts)
        shares = shares.reshape(*leading[:-2], math.prod(leading[-2:]), -1, bias.shape[-2], width)
        total = sum_to_shape(shares, (*bias.shape[:-2], 1, bias.shape[-2], width))
        return resize(total[..., 0, :, :], -1, operands.kv_len).astype(bias.dtype)


def _forward(request: Request) -> Results:
    passes = Passes(request)
    results = forward_layouts(request, passes.layouts, passes.operands.value.shape[-1])
    return forward_results(request, passes.call(Pass.FORWARD, [], results))


def _backward(request: Request) -> Gradients:
    passes = Passes(request)
    dquery, dslopes, saved = passes.query_gradient()
    dbias = passes.bias_gradient(saved) if request.with_dbias else None
    return gradients(request, dquery, *passes.key_gradients(saved))._replace(
        bias=dbias, slopes=dslopes
    )
