"""How each pass of the portable kernels cuts its work."""

import enum
import math
from typing import NamedTuple

from jax_fattn._engines.hopper.terms import Kinds
from jax_fattn._ffi import native

_SLAB = 16
_REGISTERS = 65536
_DBIAS_STEP_OVERHEAD = 128  # In the time of one key of one strip.
# What a block may have, where that is more than every GPU's 99 KiB.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class Pass(enum.IntEnum):
    """As in xla_ffi/kernels/sm80/params.h, like the next."""

    FORWARD, DQUERY, DKEYS, DBIAS = range(4)


class Tiling(NamedTuple):
    warps: int
    slabs: int
    tile: int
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
    holds_fragments: bool
    registers: int


def _choice(which: Pass, shape: Shape) -> _Choice:
    """The fastest of those that were timed on an H200."""
    features = shape.head_size + shape.value_size
    is_wide = shape.dtype == "float32"
    if which == Pass.DBIAS:
        if features <= 64:
            return _Choice(4, 1, 64, not shape.is_exact, 168 if is_wide else 128)
        tile = 128 if features <= 128 and not is_wide else 64
        return _Choice(8, 1, tile, features <= 128 and not shape.is_exact, 255)
    if not is_wide:
        registers = 128 if features <= 64 else 168 if features <= 128 else 255
        return _Choice(4, 1, 64 if features <= 256 else 32, features <= 128, registers)
    # Two slabs halve the reads of shared memory, if their sums fit the registers.
    has_room = features <= 128 or which == Pass.FORWARD
    slabs = 2 if has_room and (shape.kv_len if which == Pass.DKEYS else shape.q_len) > 64 else 1
    if features <= 64:
        slabs = slabs if shape.terms == Kinds() else 1
        return _Choice(4, slabs, 64, False, 255 if shape.is_exact else 168)
    return _Choice(4 if features <= 128 else 8, slabs, 32, False, 255)


def shared_bytes_of(architecture: int) -> int:
    return _SHARED_KIB.get(architecture, 99) << 10


def tiling_for(which: Pass, shape: Shape, architecture: int, blocks_in_a_head: float) -> Tiling:
    """`blocks_in_a_head` would give each multiprocessor one."""
    choice, room = _choice(which, shape), shared_bytes_of(architecture)
    tokens = shape.kv_len if which == Pass.DKEYS else shape.q_len
    most_warps, tile = choice.most_warps, choice.tile
    slabs = math.ceil(tokens / (_SLAB * choice.slabs))
    while which != Pass.DBIAS and most_warps > 2 and slabs / most_warps < blocks_in_a_head / 2:
        most_warps //= 2
    if which == Pass.DBIAS:
        tile = 32 * _even_share(math.ceil(shape.kv_len / 32), tile // 32)
    while True:
        warps = _even_share(slabs, most_warps)
        tiling = Tiling(warps, choice.slabs, tile, choice.holds_fragments, 1)
        if shape.kernel(which, tiling).shared_bytes() <= room:
            by_registers = _REGISTERS // (32 * warps * choice.registers)
            return tiling._replace(blocks=max(min(by_registers, 16), 1))
        most_warps, tile = (most_warps, 32) if tile > 32 else (most_warps // 2, tile)


def dbias_on_hopper(shape: Shape) -> Tiling:
    """Two strips by two halves of the keys, or three strips. With a mask, each is one cell."""
    widths = (64,) if shape.has_mask else (16, 32, 48, 64, 80)
    halves = [x for x in widths if x in (48, 64) and shape.head_size + shape.value_size <= 128]
    choices = [(2, 2 * x) for x in halves] + [(3, x) for x in widths]

    def time(strips: int, keys: int) -> int:
        steps = math.ceil(shape.q_len / (64 * strips)) * math.ceil(shape.kv_len / keys)
        return steps * (strips * keys + _DBIAS_STEP_OVERHEAD)

    strips, keys = min(choices, key=lambda choice: time(*choice))
    return Tiling(4 * strips, 1, keys, False, 1)


def resident_blocks(which: Pass, shape: Shape, tiling: Tiling) -> int:
    """On one multiprocessor of an H100."""
    size = shape.kernel(which, tiling).shared_bytes() + 1024
    return max(min(tiling.blocks, (228 << 10) // size), 1)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))
