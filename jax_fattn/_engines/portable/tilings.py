"""How each pass of the portable kernels cuts its work."""

import dataclasses
import math
from typing import NamedTuple

from jax_fattn._engines.native.config import Config
from jax_fattn._ffi import native

SLAB_TOKENS, CHUNK_TOKENS = 16, 32
HOLD_KEYS = ("dkeys", "backward")  # Two warps share each slab in these passes.
_REGISTERS = 65536  # A multiprocessor has so many, on every GPU.
_MOST_BLOCKS = 16
_RESERVED_SHARED_BYTES = 1024  # The driver keeps so much for each block.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """xla_ffi/kernels/sm80/params.h describes the fields."""

    warps: int
    slabs: int
    tile: int
    stages: int
    head_steps: int
    value_steps: int
    blocks: int = 1

    @property
    def held(self) -> int:
        return self.warps * self.slabs * SLAB_TOKENS


class _Choice(NamedTuple):
    most_warps: int
    slabs: int
    tile: int
    holds_fragments: bool
    registers: int


def _choice(config: Config, held_tokens: int) -> _Choice:
    """Each was the fastest of those that were timed on an H200."""
    features, is_wide = config.features, config.element == "float32"
    if config.pass_ == "dbias":
        if features <= 64:
            return _Choice(4, 1, 64, not config.is_exact, 168 if is_wide else 128)
        tile = 128 if features <= 128 and not is_wide else 64
        return _Choice(8, 1, tile, features <= 128 and not config.is_exact, 255)
    if not is_wide:
        registers = 128 if features <= 64 else 168 if features <= 128 else 255
        return _Choice(4, 1, 64 if features <= 256 else 32, features <= 128, registers)
    # Two slabs halve the reads of shared memory, if their sums fit the registers.
    has_room = features <= 128 or config.pass_ == "forward"
    slabs = 2 if has_room and held_tokens > 64 else 1
    if features <= 64:
        slabs = 1 if config.reads_score_arrays else slabs
        return _Choice(4, slabs, 64, False, 255 if config.is_exact else 168)
    return _Choice(4 if features <= 128 else 8, slabs, 32, False, 255)


def tiling_for(
    config: Config, q_len: int, kv_len: int, shared_bytes: int, blocks_in_a_head: float = 0
) -> Tiling | None:
    """Gives None if no tile fits. `blocks_in_a_head` would give each multiprocessor one."""
    tokens = kv_len if config.pass_ in HOLD_KEYS else q_len
    choice = _choice(config, tokens)
    most_warps, tile = choice.most_warps, choice.tile
    slabs = math.ceil(tokens / (SLAB_TOKENS * choice.slabs))
    if config.pass_ == "dbias":
        tile = CHUNK_TOKENS * _even_share(math.ceil(kv_len / CHUNK_TOKENS), tile // CHUNK_TOKENS)
    else:
        while most_warps > 2 and slabs / most_warps < blocks_in_a_head / 2:
            most_warps //= 2
    while most_warps:
        tiling = Tiling(
            _even_share(slabs, most_warps),
            choice.slabs,
            tile,
            2,
            *[32 * choice.holds_fragments] * 2,
        )
        if native.portable_shared_bytes(config.replace(tiling=tiling).source()) <= shared_bytes:
            by_registers = _REGISTERS // (32 * tiling.warps * choice.registers)
            return dataclasses.replace(tiling, blocks=max(min(by_registers, _MOST_BLOCKS), 1))
        most_warps //= 1 if tile > CHUNK_TOKENS else 2
        tile = CHUNK_TOKENS
    return None


def short_tiling(config: Config, tile: int) -> Tiling:
    """Blocks hide each other's loads, so each gets no more registers than it needs."""
    registers = 8 + (tile + max(config.head_size, config.value_size)) * 5 // 8
    if config.pass_ == "short_backward":
        registers = max(registers + 24 + tile // 4, 96)
        registers += (tile * config.stores_dbias + config.features * config.has_steps) // 2
    registers += 16 * (config.keeps_remainders and not config.backward_sums_delta)
    registers += 20 * (config.reads_score_arrays or config.asks_mask)
    registers += tile // 2 * bool(config.constants)
    registers += 64 * (config.element == "float32")
    warps, holds_fragments = (
        tile // SLAB_TOKENS,
        tile > CHUNK_TOKENS and config.element != "float32",
    )
    blocks = _REGISTERS // (32 * warps * min(registers, 256))
    return Tiling(warps, 1, tile, 1, *[32 * holds_fragments] * 2, min(blocks, _MOST_BLOCKS))


def blocks_that_fit(warps: int, registers: int, size: int, shared_bytes: int) -> int:
    """A block has `size` bytes, on a multiprocessor that gives one up to `shared_bytes`."""
    by_memory = (shared_bytes + _RESERVED_SHARED_BYTES) // (size + _RESERVED_SHARED_BYTES)
    return min(_REGISTERS // (32 * warps * min(registers, 256)), by_memory, _MOST_BLOCKS)


def resident_blocks(config: Config, shared_bytes: int) -> int:
    """So many run at once on a multiprocessor that gives a block up to `shared_bytes`."""
    size = native.portable_shared_bytes(config.source()) + _RESERVED_SHARED_BYTES
    return max(min(config.tiling.blocks, (shared_bytes + _RESERVED_SHARED_BYTES) // size), 1)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))
