"""How each pass of the portable kernels cuts its work."""

import enum
import math
from typing import NamedTuple

from jax_fattn._engines.hopper.terms import Kinds
from jax_fattn._ffi import native

_SLAB = 16
_REGISTERS = 65536
# What a block may have, where that is more than every GPU's 99 KiB.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class Pass(enum.IntEnum):
    """As in xla_ffi/kernels/sm80/params.h, like the next."""

    FORWARD, DQUERY, DKEYS, DBIAS = range(4)


class Tiling(NamedTuple):
    warps: int
    slabs: int
    tile: int
    stages: int
    holds_fragments: bool
    blocks: int

    @property
    def held(self) -> int:
        return self.warps * self.slabs * _SLAB


class Shape(NamedTuple):
    q_len: int
    kv_len: int
    dtype: str
    head_size: int
    value_size: int
    is_exact: bool
    has_cap: bool
    has_mask: bool
    terms: Kinds

    def kernel(self, which: Pass, tiling: Tiling) -> native.PortableKernel:
        return native.PortableKernel(which, *self[2:], tiling)


class _Choice(NamedTuple):
    most_warps: int
    slabs: int
    tile: int
    stages: int
    holds_fragments: bool
    registers: int


def _choice(which: Pass, shape: Shape) -> _Choice:
    row_bytes = (shape.head_size + shape.value_size) * (4 if shape.dtype == "float32" else 2)
    holds = row_bytes <= 512 and not shape.is_exact
    if which == Pass.DBIAS:
        return _Choice(8, 1, 128 if row_bytes <= 256 else 64, 2, holds, 255)
    tile = 64 if row_bytes <= 256 else 32
    return _Choice(4, 1, tile, 2, holds, 128 if row_bytes <= 128 else 255)


def tiling_for(which: Pass, shape: Shape, architecture: int) -> Tiling:
    choice, room = _choice(which, shape), _SHARED_KIB.get(architecture, 99) << 10
    tokens = shape.kv_len if which == Pass.DKEYS else shape.q_len
    most_warps, tile = choice.most_warps, choice.tile
    if which == Pass.DBIAS:
        tile = 32 * _even_share(math.ceil(shape.kv_len / 32), tile // 32)
    while True:
        warps = _even_share(math.ceil(tokens / (_SLAB * choice.slabs)), most_warps)
        tiling = Tiling(warps, choice.slabs, tile, choice.stages, choice.holds_fragments, 1)
        if shape.kernel(which, tiling).shared_bytes(tiling.stages) <= room:
            by_registers = _REGISTERS // (32 * warps * choice.registers)
            return tiling._replace(blocks=max(min(by_registers, 16), 1))
        most_warps, tile = (most_warps, 32) if tile > 32 else (most_warps // 2, tile)


def dbias_on_hopper(shape: Shape) -> Tiling:
    """Two warpgroups. Under a mask, their tiles lie in whole cells."""
    unit = 64 if shape.has_mask else 16
    return Tiling(
        8, 1, unit * _even_share(math.ceil(shape.kv_len / unit), 128 // unit), 2, False, 1
    )


def resident_blocks(which: Pass, shape: Shape, tiling: Tiling) -> int:
    """On one multiprocessor of an H100."""
    size = shape.kernel(which, tiling).shared_bytes(tiling.stages) + 1024
    return max(min(tiling.blocks, (228 << 10) // size), 1)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))
