"""The calls of the portable kernels: one for a forward, and up to three for a backward."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.native.call import Call, shape_of
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.limits import is_sliced
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.portable.shares import dbias_layout, splits_for, summed_dbias
from jax_fattn._engines.portable.tilings import CHUNK_TOKENS, HOLD_KEYS, resident_blocks, tiling_for
from jax_fattn._ffi import native
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.targets import PORTABLE
from jax_fattn._problem import Gradients, Results

_SPLIT_STEPS = 4  # A split costs so many beside its own.
_LEAD_OF_A_SPLIT = 4  # The vectors that pass by, for each that a split writes.
_LEAST_STEPS_TO_SPLIT = 12  # A shorter walk ends before a second kernel would have.


class Kernel(NamedTuple):
    target: str
    config: Config
    held: int  # A block holds so many tokens, and tiles of the other side pass by.
    tile: int
    resident_blocks: int


FasterDBias = Callable[[Call, Config], Kernel | None]


def with_ids_as_mask(request: NativeRequest) -> NativeRequest:
    return request.replace(
        operands=request.operands._replace(kv_segment_ids=request.operands.key_ids)
    )


def config_of(request: NativeRequest, pass_: str) -> Config:
    asks_mask = request.operands.has_any_mask
    config = Config.of(request, pass_=pass_, asks_mask=asks_mask, ptx=request.ptx)
    return config.summing_terms(request) if pass_ == "dquery" else config


def has_one_pass(request: NativeRequest) -> bool:
    """Above head size 256 a block has so few keys that the additions to dquery would bound it."""
    return not request.is_wide and not is_sliced(request)


def takes_one_pass(request: NativeRequest) -> bool:
    """It makes five products where two passes make seven, but adds to dquery in any order."""
    operands = request.operands
    if not has_one_pass(request) or request.options.reproducible:
        return False
    # Only a pass that holds queries can sum along their rows.
    sums_rows = request.with_dslopes or operands.has_wide_key_bias
    return operands.q_len >= CHUNK_TOKENS and not sums_rows and not request.trained_terms


class Passes(Call):
    """`faster_dbias` may give another kernel for the last pass."""

    def __init__(self, request: NativeRequest, faster_dbias: FasterDBias):
        super().__init__(with_ids_as_mask(request))
        self._faster_dbias = faster_dbias

    def attend(self) -> Results:
        kernel, splits = self._split_kernel("forward")
        # Only a call that has a workspace can join XLA's CUDA graphs.
        row_bytes = (
            native.portable_bytes(shape_of(self.request, rows=1), splits) if splits > 1 else 1
        )
        return self.forward(PORTABLE, kernel.config, row_bytes, splits=splits)

    def backward(self) -> Gradients:
        if takes_one_pass(self.request):
            got = self._all_gradients()
        else:
            got = self.query_gradient()
            got |= self._key_gradients(got["scalars"])
        dbias = self.bias_gradient(got["scalars"]) if self.request.with_dbias else None
        return self.gradients(got)._replace(bias=dbias, slopes=self.slope_gradient(got["scalars"]))

    def query_gradient(self) -> dict[str, Array]:
        """It also gives the "scalars" that the other passes need, and the sums for the terms."""
        (kernel, splits), layouts = self._split_kernel("dquery"), self.layouts
        results = {
            "dquery": self._by_split(layouts.like_gradients()[0], splits),
            "scalars": self._by_split(layouts.like_query_scalars(), splits, axis=2),
        } | self.term_sums(kernel.config)
        unused = layouts.workspace_by_row(1)
        got = self.launch(PORTABLE, kernel.config, self.saved(), results, unused, splits=splits)
        return got | {
            "dquery": self._summed(got["dquery"], splits).astype(self.operands.query.dtype),
            "scalars": self._summed(got["scalars"], splits, axis=2),
        }

    def bias_gradient(self, scalars: Array) -> Array:
        operands, kernel, bias = self.operands, self._kernel("dbias"), self.operands.bias
        assert bias is not None
        kernel = self._faster_dbias(self, kernel.config) or kernel
        leading, has_lines = self.layouts.leading_of_gradient(bias), bias.shape[-2] > 1
        strips = math.ceil(operands.q_len / kernel.held)
        tiles = math.ceil(operands.kv_len / kernel.tile) / self.layouts.devices
        blocks = math.prod(leading) * (strips if has_lines else 1) * tiles
        steps = math.prod(operands.batch) * operands.q_heads * strips * tiles / blocks
        splits = self._splits(kernel, blocks, steps)
        lines = splits * (operands.q_len if has_lines else kernel.config.tiling.warps)
        results = {"dbias": dbias_layout(operands, leading, lines)}
        return summed_dbias(operands, self._after_dquery(kernel, scalars, results, splits)["dbias"])

    def _all_gradients(self) -> dict[str, Array]:
        (kernel, splits), layouts = self._split_kernel("backward"), self.layouts
        dquery, scalars = layouts.like_gradients()[0], layouts.like_query_scalars()
        *heads, q_len, _ = scalars.shape
        padded = (q_len + -q_len % CHUNK_TOKENS, 16 * math.ceil(kernel.config.head_size / 16))
        results = {
            "dquery": dquery,
            "scalars": scalars,
            "dquery_sum": dataclasses.replace(scalars, shape=(*heads, *padded)),
        } | self._key_shares(splits)
        unused = layouts.workspace_by_row(1)
        got = self.launch(PORTABLE, kernel.config, self.saved(), results, unused, splits=splits)
        return got | self._summed_keys(got, splits)

    def _key_gradients(self, scalars: Array) -> dict[str, Array]:
        kernel, splits = self._split_kernel("dkeys")
        shares = self._after_dquery(kernel, scalars, self._key_shares(splits), splits)
        return self._summed_keys(shares, splits)

    def _key_shares(self, splits: int) -> dict[str, Layout]:
        _, dkey, dvalue = self.layouts.like_gradients()
        return {"dkey": self._by_split(dkey, splits), "dvalue": self._by_split(dvalue, splits)}

    def _summed_keys(self, shares: dict[str, Array], splits: int) -> dict[str, Array]:
        dtype = self.operands.key.dtype
        return {x: self._summed(shares[x], splits).astype(dtype) for x in ("dkey", "dvalue")}

    def _by_split(self, whole: Layout, splits: int, axis: int = 0) -> Layout:
        """Each split has its own tokens, `axis` places after the batch."""
        shape = list(whole.shape)
        shape[len(self.operands.batch) + axis] *= splits
        dtype = jnp.float32 if splits > 1 else whole.dtype
        return dataclasses.replace(whole, shape=tuple(shape), dtype=dtype)

    def _summed(self, x: Array, splits: int, axis: int = 0) -> Array:
        axis += len(self.operands.batch)
        return (
            x
            if splits == 1
            else x.reshape(*x.shape[:axis], splits, -1, *x.shape[axis + 1 :]).sum(axis)
        )

    def _after_dquery(
        self, kernel: Kernel, scalars: Array, results: dict[str, Layout], splits: int
    ) -> dict[str, Array]:
        layouts = self.layouts
        saved = {
            "dout": self.saved()["dout"],
            "scalars": (scalars, layouts.like_query_scalars().order),
        }
        unused = layouts.workspace_by_row(1)
        return self.launch(kernel.target, kernel.config, saved, results, unused, splits=splits)

    def _split_kernel(self, pass_: str) -> tuple[Kernel, int]:
        """A long walk is split if its blocks would not fill the GPU."""
        request, operands = self.request, self.operands
        if pass_ in HOLD_KEYS:
            heads, held, walk = operands.kv_heads, operands.kv_len, operands.q_len
            rows, walks = request.rows_on_a_device, self.layouts.group
            lead = walks * walk / held
        else:
            heads, held, walk = operands.q_heads, operands.q_len, operands.kv_len
            rows, walks, lead = request.rows_to_fill_with, 1, walk / held / self.layouts.group
        kernel = self._kernel(pass_)
        blocks = rows * heads * math.ceil(held / kernel.held)
        steps = walks * math.ceil(walk / kernel.tile)
        if steps >= _LEAST_STEPS_TO_SPLIT and blocks < 2 * request.multiprocessors:
            splits = self._splits(kernel, blocks, steps)
            # Any batch then gets them, so they must be small beside a row.
            if request.options.reproducible:
                splits = min(splits, int(lead / _LEAD_OF_A_SPLIT))
            if splits > 1:
                return kernel._replace(config=kernel.config.replace(is_split=True)), splits
        # Smaller blocks fill it too, but each reads all the tiles.
        return self._kernel(pass_, request.multiprocessors / (rows * heads)), 1

    def _kernel(self, pass_: str, blocks_in_a_head: float = 0) -> Kernel:
        request, operands = self.request, self.operands
        assert request.hardware is not None
        asks_mask = any(name in ("bits", "ranges", "blocks", "ids") for name, _ in self.named)
        config = config_of(request, pass_).replace(asks_mask=asks_mask or bool(operands.mask_mod))
        room = request.hardware.shared_bytes
        fitting = tiling_for(config, operands.q_len, operands.kv_len, room, blocks_in_a_head)
        assert fitting is not None
        tiling = request.tuning.instead_of(fitting)
        config = config.replace(tiling=tiling)
        return Kernel(PORTABLE, config, tiling.held, tiling.tile, resident_blocks(config, room))

    def _splits(self, kernel: Kernel, blocks: float, steps: float) -> int:
        wave = self.request.multiprocessors * kernel.resident_blocks
        return splits_for(blocks, steps, wave, _SPLIT_STEPS)
