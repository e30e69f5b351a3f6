"""The calls of the portable kernels: one for a forward, and up to three for a backward."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.native.call import DSLOPE, Call
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.request import NativeRequest, is_exact
from jax_fattn._engines.portable.tilings import resident_blocks, tiling_for
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.targets import PORTABLE
from jax_fattn._problem import Gradients, Results, resize, sum_to_shape
from jax_fattn._problem.mask_forms import aligned_keys

_LEAST_STEPS_OF_A_SPLIT = 4
_OVERHEAD_STEPS = 4  # A split also starts, and writes results that are read again.
_MOST_WAVES = 4  # More splits than fill these gain nothing.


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
    return Config.of(request, pass_=pass_, is_exact=is_exact(request), asks_mask=asks_mask)


class Passes(Call):
    """`faster_dbias` may give another kernel for the last pass."""

    def __init__(self, request: NativeRequest, faster_dbias: FasterDBias):
        super().__init__(with_ids_as_mask(request))
        self._faster_dbias = faster_dbias

    def attend(self) -> Results:
        # There is no workspace, but only a call that has one can join XLA's CUDA graphs.
        return self.forward(PORTABLE, self._kernel("forward").config, row_bytes=1)

    def backward(self) -> Gradients:
        got = self.query_gradient()
        dbias = self.bias_gradient(got["scalars"]) if self.request.with_dbias else None
        grads = self.gradients(got | self._key_gradients(got["scalars"]))
        return grads._replace(bias=dbias, slopes=self.slope_gradient(got["scalars"]))

    def query_gradient(self) -> dict[str, Array]:
        """It also gives the "scalars" that the other passes need."""
        results = {
            "dquery": self.layouts.like_gradients()[0],
            "scalars": self.layouts.like_query_scalars(),
        }
        unused = self.layouts.workspace_by_row(1)
        return self.launch(PORTABLE, self._kernel("dquery").config, self.saved(), results, unused)

    def slope_gradient(self, scalars: Array) -> Array | None:
        operands = self.operands
        if not self.request.with_dslopes or operands.slopes is None:
            return None
        shares = scalars[..., DSLOPE].reshape(*operands.batch, operands.q_heads, operands.q_len, 1)
        return sum_to_shape(shares, operands.slopes.shape)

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
        width = aligned_keys(operands.kv_len)
        is_final = math.prod(leading) * lines == math.prod(bias.shape[:-1]) and bias.itemsize == 2
        shape = (*leading, lines, width)
        result = Layout(shape, bias.dtype if is_final else jnp.float32, tuple(range(len(shape))))
        shares = self._after_dquery(kernel, scalars, {"dbias": result}, splits)["dbias"]
        shares = shares.reshape(*leading[:-2], math.prod(leading[-2:]), -1, bias.shape[-2], width)
        total = sum_to_shape(shares, (*bias.shape[:-2], 1, bias.shape[-2], width))
        return resize(total[..., 0, :, :], -1, operands.kv_len).astype(bias.dtype)

    def _key_gradients(self, scalars: Array) -> dict[str, Array]:
        request, operands, kernel, splits = self.request, self.operands, self._kernel("dkeys"), 1
        blocks = (
            request.rows_on_a_device * operands.kv_heads * math.ceil(operands.kv_len / kernel.held)
        )
        if request.is_wide and blocks < 2 * request.multiprocessors:
            steps = math.ceil(operands.q_len / kernel.tile) * self.layouts.group
            splits = self._splits(kernel, blocks, steps)
        results = {
            name: Layout(
                (*operands.batch, splits * operands.kv_len, *x.shape[-2:]), x.dtype, x.order
            )
            for name, x in zip(("dkey", "dvalue"), self.layouts.like_gradients()[1:], strict=True)
        }
        shares = self._after_dquery(kernel, scalars, results, splits)
        return {
            name: x.reshape(*operands.batch, splits, -1, *x.shape[-2:]).sum(-4)
            for name, x in shares.items()
        }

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

    def _kernel(self, pass_: str) -> Kernel:
        request, operands = self.request, self.operands
        assert request.hardware is not None
        asks_mask = any(name in ("bits", "ranges", "blocks", "ids") for name, _ in self.named)
        config = config_of(request, pass_).replace(asks_mask=asks_mask)
        room = request.hardware.shared_bytes
        heads = operands.kv_heads if pass_ == "dkeys" else operands.q_heads
        spread = request.multiprocessors / (request.rows_on_a_device * heads)
        fitting = tiling_for(config, operands.q_len, operands.kv_len, room, spread)
        assert fitting is not None
        tiling = request.tuning.instead_of(fitting)
        config = config.replace(tiling=tiling)
        return Kernel(PORTABLE, config, tiling.held, tiling.tile, resident_blocks(config, room))

    def _splits(self, kernel: Kernel, blocks: float, steps: float) -> int:
        """Each of so many blocks is split so often, to fill the GPU in whole waves."""
        wave = self.request.multiprocessors * kernel.resident_blocks
        most = min(int(steps) // _LEAST_STEPS_OF_A_SPLIT, math.ceil(_MOST_WAVES * wave / blocks))
        return min(
            range(1, max(most, 1) + 1),
            key=lambda n: math.ceil(blocks * n / wave) * (steps / n + _OVERHEAD_STEPS),
        )
