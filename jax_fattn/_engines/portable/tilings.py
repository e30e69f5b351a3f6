"""How each pass of the portable kernels cuts its work."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.limits import WIDEST_SLICE
from jax_fattn._engines.native.mod_source import ModSource
from jax_fattn._ffi import native

SLAB_TOKENS, CHUNK_TOKENS = 16, 32
HOLD_KEYS = ("dkeys", "backward")  # Two warps share each slab in these passes.
_REGISTERS = 65536  # A multiprocessor has so many, on every GPU.
_MOST_REGISTERS = 256  # These are of a thread.
_ALL_STEPS = 32  # No vector has more.
_MOST_BLOCKS, _MOST_WARPS = 16, 48
# With so many warps on a multiprocessor, or blocks, a smaller tile would gain nothing.
_ENOUGH_WARPS, _ENOUGH_BLOCKS = 8, 2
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
    slices: int = 1

    @property
    def held(self) -> int:
        return self.warps * self.slabs * SLAB_TOKENS


class _Cut(NamedTuple):
    """A tiling, but for its registers."""

    warps: int
    slabs: int
    tile: int
    stages: int = 2
    slices: int = 1


def tiling_for(
    config: Config, q_len: int, kv_len: int, shared_bytes: int, blocks_in_a_head: float = 0
) -> Tiling | None:
    """Gives None if no tile fits. `blocks_in_a_head` would give each multiprocessor one."""
    if max(config.head_size, config.value_size) > WIDEST_SLICE:
        tokens = kv_len if config.pass_ in HOLD_KEYS else q_len
        return _fastest_of_slices(config, min(math.ceil(tokens / SLAB_TOKENS), 4), shared_bytes)
    best = _best_cut(config, q_len, kv_len, blocks_in_a_head)
    return _fastest(config, best, shared_bytes)


@functools.lru_cache(1024)
def _fastest(config: Config, best: _Cut, shared_bytes: int) -> Tiling | None:
    def rank(x: Tiling) -> tuple[bool, int]:
        # Shared memory's bandwidth bounds float32, so a second slab counts as another warp.
        slabs = x.slabs if config.element == "float32" else best.slabs
        enough = min(best.warps * _ENOUGH_BLOCKS, _ENOUGH_WARPS // _roles(config)) * best.slabs
        # With one stage, the pass for dbias would wait for plain loads at every step.
        return x.stages > 1 or config.pass_ != "dbias", min(x.blocks * x.warps * slabs, enough)

    fitting = (_fitted(config, cut, shared_bytes) for cut in _no_larger_than(best))
    return max(filter(None, fitting), key=rank, default=None)


@functools.lru_cache(1024)
def _fastest_of_slices(config: Config, most_warps: int, shared_bytes: int) -> Tiling | None:
    """L2 bounds these, so each tile should meet as many held tokens as fit."""
    cuts = (
        _Cut(warps, 1, CHUNK_TOKENS, stages, slices)
        for slices in (2, 4)
        for warps in range(most_warps, 0, -1)
        for stages in (2, 1)
    )
    fitting = filter(None, (_fitted(config, cut, shared_bytes) for cut in cuts))
    return max(fitting, key=lambda x: x.held * (x.stages + 1), default=None)


def _best_cut(config: Config, q_len: int, kv_len: int, blocks_in_a_head: float) -> _Cut:
    """Two slabs halve the reads of shared memory, if their sums fit the registers."""
    if config.pass_ == "dbias":
        is_large = config.element == "float32" or not 64 < config.features <= 128
        chunks = _even_share(math.ceil(kv_len / CHUNK_TOKENS), 2 if is_large else 4)
        warps = _even_share(math.ceil(q_len / SLAB_TOKENS), 4 if config.features <= 64 else 8)
        return _Cut(warps, 1, CHUNK_TOKENS * chunks)
    tokens = kv_len if config.pass_ in HOLD_KEYS else q_len
    slabs = 2 if tokens > 64 and max(_least_registers(config, 2)) <= _MOST_REGISTERS - 16 else 1
    count = math.ceil(tokens / (SLAB_TOKENS * slabs))
    vector_bytes = config.features * config.element_bytes
    warps = 8 if vector_bytes > 640 and config.pass_ not in HOLD_KEYS else 4
    while warps > 2 and count / warps < blocks_in_a_head / 2:
        warps //= 2
    has_long_tiles = config.pass_ not in HOLD_KEYS and vector_bytes <= (128 if slabs > 1 else 1024)
    return _Cut(_even_share(count, warps), slabs, 64 if has_long_tiles else CHUNK_TOKENS)


def _no_larger_than(best: _Cut) -> Iterator[_Cut]:
    """They come in the order of their speed, were all equally many warps resident."""
    tiles = dict.fromkeys(min(best.tile, x * CHUNK_TOKENS) for x in (4, 2, 1))
    for warps in dict.fromkeys(math.ceil(best.warps / x) for x in (1, 2, 4, 8)):
        for slabs in range(best.slabs, 0, -1):
            yield from (_Cut(warps, slabs, tile) for tile in tiles)
            yield _Cut(warps, slabs, CHUNK_TOKENS, stages=1)


def _least_registers(config: Config, slabs: int) -> tuple[int, int]:
    """These are of the warps that hold vectors of the head's size, and of the value's."""
    options = 12 * (config.bias is not None) + 6 * config.has_slopes + 8 * config.has_dropout
    options += 2 * config.has_mask + 24 * config.is_exact + 4 * config.finds_max
    options += 8 * bool(config.constants and config.pass_ != "forward")
    options += 8 * bool(config.mask_mod) + _registers_of(config.score_mod, config.pass_)
    head, value = config.head_size // 2, config.value_size // 2
    if config.pass_ == "forward":
        return (40 + slabs * (value + 22 + options),) * 2
    if config.pass_ in HOLD_KEYS:
        headroom = 6 * (config.element == "float16")
        return 32 + slabs * (value + 16 + options), 32 + slabs * (head + 16 + headroom)
    sums = head if config.pass_ == "dquery" else 32
    return (36 + slabs * (sums + 38 + options),) * 2


def _registers_of(mod: ModSource | None, pass_: str | None) -> int:
    return 0 if mod is None else 8 + 8 * (not mod.adds and pass_ != "forward") + 12 * bool(mod.sums)


def _fitted(config: Config, cut: _Cut, shared_bytes: int) -> Tiling | None:
    """It runs as many blocks as fit, and the registers that are left hold vectors."""
    warps, own = cut.warps * _roles(config) * cut.slices, config.of_a_slice(cut.slices)
    # With an option, two slabs spill in the registers that one more block would leave them.
    has_options = config.has_mask or bool(config.constants) or config.reads_score_arrays
    least = max(_least_registers(own, cut.slabs)) + 24 * (has_options and cut.slabs > 1)
    most = blocks_that_fit(warps, least, 0, shared_bytes)
    for blocks in range(most, 0, -1):
        may_spill = blocks == 1 and (cut.slices == 1 or (cut.slices, cut.warps) == (4, 1))
        for steps in _held_steps(own, cut.slabs, registers_for(warps, blocks), may_spill):
            tiling = Tiling(cut.warps, cut.slabs, cut.tile, cut.stages, *steps, blocks, cut.slices)
            size = native.portable_shared_bytes(config.replace(tiling=tiling).source())
            if blocks_that_fit(warps, 1, size, shared_bytes) >= blocks:
                return tiling
    return None


def _held_steps(
    config: Config, slabs: int, registers: int, may_spill: bool
) -> list[tuple[int, int]]:
    """The first pair is the fastest. The others take less shared memory."""
    spare = [registers - x for x in _least_registers(config, slabs)]
    if config.pass_ in ("dquery", "dbias"):  # One warp holds both vectors.
        spare = [x // 2 for x in spare]
    sizes = config.head_size, config.value_size if config.pass_ != "forward" else 0
    whole = [math.ceil(x / 16) * config.element_bytes // 2 for x in sizes]

    def steps(kept_free: int) -> tuple[int, int]:
        head, value = (
            min(max(x - kept_free, 0) // (4 * slabs), n) for x, n in zip(spare, whole, strict=True)
        )
        return head, value

    # Loads need room to run ahead of the products.
    ahead = (28 if slabs > 1 else 40) if config.pass_ in HOLD_KEYS else 8 * (slabs - 1)
    best, most = steps(ahead), steps(0)
    choices = [best, (best[0], most[1]), most]
    if may_spill and (slabs == 1 or config.pass_ in HOLD_KEYS):
        head, value = (min(x, 16 // slabs) for x in whole)
        choices += [(best[0], max(value, most[1])), (head, value)]
    return choices


def _roles(config: Config) -> int:
    return 2 if config.pass_ in HOLD_KEYS else 1


def registers_for(warps: int, blocks: int) -> int:
    """Each of a multiprocessor's four quarters has its own, and deals them out by eights."""
    return min(_REGISTERS // 4 // 32 // math.ceil(warps * blocks / 4) // 8 * 8, _MOST_REGISTERS)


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
    warps, is_held = tile // SLAB_TOKENS, tile > CHUNK_TOKENS and config.element != "float32"
    blocks = _REGISTERS // (32 * warps * min(registers, 256))
    steps = _ALL_STEPS * is_held
    return Tiling(warps, 1, tile, 1, steps, steps, min(blocks, _MOST_BLOCKS))


def blocks_that_fit(warps: int, registers: int, size: int, shared_bytes: int) -> int:
    """A block has `size` bytes, on a multiprocessor that gives one up to `shared_bytes`."""
    by_memory = (shared_bytes + _RESERVED_SHARED_BYTES) // (size + _RESERVED_SHARED_BYTES)
    registers = min(registers + -registers % 8, _MOST_REGISTERS)
    by_registers = 4 * (_REGISTERS // 4 // 32 // registers) // warps
    return min(by_registers, by_memory, _MOST_BLOCKS, _MOST_WARPS // warps)


def resident_blocks(config: Config, shared_bytes: int) -> int:
    """So many run at once on a multiprocessor that gives a block up to `shared_bytes`."""
    size = native.portable_shared_bytes(config.source()) + _RESERVED_SHARED_BYTES
    return max(min(config.tiling.blocks, (shared_bytes + _RESERVED_SHARED_BYTES) // size), 1)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))
