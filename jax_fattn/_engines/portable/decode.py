"""How the portable decoding kernel cuts its work."""

import dataclasses
import math

import jax.numpy as jnp

from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.decoding import Kernel
from jax_fattn._engines.portable.tilings import SLAB_TOKENS, blocks_that_fit
from jax_fattn._ffi import native
from jax_fattn._ffi.hardware import Hardware
from jax_fattn._ffi.targets import PORTABLE_DECODE

_MOST_WARPS = 8
_ITEM_BYTES = 128  # The kernel keeps its item in shared memory too.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """xla_ffi/kernels/sm80/decode/params.h describes the fields."""

    warps: int
    sharers: int
    key_tile: int
    stages: int
    blocks: int = 1

    @property
    def item_vectors(self) -> int:
        return self.warps * SLAB_TOKENS


def tiling_for(config: Config, vectors: float, hardware: Hardware) -> Tiling:
    """Small blocks hide each other's starts, and keep the most bytes under way."""
    stored_bytes = jnp.dtype(config.stored).itemsize
    registers = config.head_size * config.element_bytes // 8 + config.value_size // 2
    sharers = 1 if registers <= 128 else 2 if registers <= 256 else 4
    warps = min(1 if vectors <= 16 else 2 if vectors <= 32 else 4, _MOST_WARPS // sharers)
    key_bytes = stored_bytes * (config.head_size + config.value_size * (not config.shares_pool))
    key_tile = 64 if key_bytes <= 256 * warps and config.bias is None else 32

    def fitted(key_tile: int, stages: int) -> Tiling:
        tiling = Tiling(warps, sharers, key_tile, stages)
        size = native.portable_decode_shared_bytes(config.replace(tiling=tiling).source())
        own = math.ceil(registers / sharers) + key_tile + 80
        blocks = blocks_that_fit(warps * sharers, own, size + _ITEM_BYTES, hardware.shared_bytes)
        return dataclasses.replace(tiling, blocks=blocks)

    # Four warps keep the memory busy, but arithmetic bounds FP8 and many vectors.
    enough = 4 if warps * sharers == 1 and stored_bytes > 1 else 8
    choices = (fitted(*x) for x in ((key_tile, 2), (32, 2), (32, 1)))
    return max(choices, key=lambda x: min(x.blocks * warps * sharers, enough))


KERNEL = Kernel("portable", PORTABLE_DECODE, tiling_for)
