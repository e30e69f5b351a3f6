"""Hopper's kernel for the gradient of a shared bias. It replaces the last portable pass."""

import dataclasses
import math

from jax_fattn._engines.hopper.forward_tilings import UNIT
from jax_fattn._engines.hopper.slices import slice_count
from jax_fattn._engines.native.call import Call
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.portable.passes import Kernel
from jax_fattn._ffi.targets import HOPPER_DBIAS

_STEP_OVERHEAD = 128  # A step costs as much beside its pairs as so many keys of one strip.


@dataclasses.dataclass(frozen=True)
class Tiling:
    query_tile: int
    key_tile: int


def faster_kernel(call: Call, config: Config) -> Kernel | None:
    """It is the faster for all but the rarer options and the shortest rows."""
    request, operands = call.request, call.operands
    if not request.is_on_hopper or request.options.implementation == "portable":
        return None
    is_rare = any(name in ("ids", "ranges", "blocks", "scales") for name, _ in call.named)
    is_rare |= bool(config.score_mod or config.mask_mod)
    is_rare |= slice_count(config.head_size, config.value_size) > 1
    if is_rare or request.is_wide or not request.options.score.is_linear:
        return None
    if not config.bias_has_lines or operands.q_len <= UNIT:
        return None
    tiling = request.tuning.instead_of(tiling_for(config, operands.q_len, operands.kv_len))
    config = config.replace(tiling=tiling, pass_=None)
    return Kernel(HOPPER_DBIAS, config, tiling.query_tile, tiling.key_tile, resident_blocks=1)


def tiling_for(config: Config, q_len: int, kv_len: int) -> Tiling:
    """A tile is two strips by two halves of the keys, or three strips. A mask makes them cells."""
    widths = (64,) if config.has_mask else (16, 32, 48, 64, 80)
    halves = [x for x in widths if x in (48, 64) and config.features <= 128]
    choices = [Tiling(2 * UNIT, 2 * x) for x in halves] + [Tiling(3 * UNIT, x) for x in widths]

    def time(x: Tiling) -> int:
        steps = math.ceil(q_len / x.query_tile) * math.ceil(kv_len / x.key_tile)
        return steps * (x.query_tile // UNIT * x.key_tile + _STEP_OVERHEAD)

    return min(choices, key=time)
