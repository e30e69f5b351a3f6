"""How each pass of tangents cuts its work."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax_fattn._engines.native.config import Config
from jax_fattn._engines.portable import tilings
from jax_fattn._ffi import native

_HOLD_KEYS = ("tdkey", "tdvalue", "tdkeys")
_SHORT_WALK = 512
_MOST_REGISTERS = 255


@dataclasses.dataclass(frozen=True)
class Tiling(tilings.Tiling):
    chunks: int = 1  # A product takes so many at once.


@functools.lru_cache(1024)
def tiling_for(config: Config, q_len: int, kv_len: int, shared_bytes: int) -> Tiling | None:
    """Gives None if no tile fits."""
    held, passing = (kv_len, q_len) if config.pass_ in _HOLD_KEYS else (q_len, kv_len)
    # Other blocks hide a block's start, and arithmetic that outlasts its products.
    has_gaps = passing <= _SHORT_WALK or (config.pass_ == "tangent" and config.features <= 128)
    enough = 16 if config.uses_wgmma and has_gaps else 8
    fitting = (_fitted(config, x, shared_bytes) for x in _cuts(config, held))
    return max(filter(None, fitting), key=lambda x: min(x.warps * x.blocks, enough), default=None)


def _cuts(config: Config, held_tokens: int) -> Iterator[Tiling]:
    """They come in the order of their speed, were all equally many warps resident."""
    if config.uses_wgmma:
        for tile, chunks, stages in ((64, 2, 2), (64, 1, 2), (32, 1, 2), (32, 1, 1)):
            yield from (Tiling(x, 1, tile, stages, 0, 0, chunks=chunks) for x in (4, 8))
        return
    for stages, slabs, warps in itertools.product((2, 1), (2, 1), (4, 8, 2, 1)):
        if warps * slabs <= 4 or tilings.SLAB_TOKENS * warps * slabs < 2 * held_tokens:
            yield Tiling(warps, slabs, tilings.CHUNK_TOKENS, stages, 0, 0)


def _least_registers(config: Config, cut: Tiling) -> int:
    makes_heads = config.pass_ not in ("tangent", "tdvalue")
    makes_values = config.pass_ not in ("tdquery", "tdkey")
    sums = (makes_heads * config.head_size + makes_values * config.value_size) // 2
    arrays = 2 + 2 * makes_heads + (makes_heads and makes_values) / 2
    arrays += bool(config.constants) * (1 + makes_heads) + (config.bias is not None) / 2
    arrays += bool({"bias", "slopes"} & set(config.moves) or config.score_mod)
    arrays += (config.element == "float32") + 2 * config.is_exact
    others = 8 * config.has_dropout + 4 * (
        config.has_mask + config.has_slopes + bool(config.mask_mod)
    )
    return math.ceil(52 + others + cut.slabs * (sums + 8 + 16 * arrays * cut.chunks))


def _fitted(config: Config, cut: Tiling, shared_bytes: int) -> Tiling | None:
    """It runs as many blocks as fit, and the registers that are left hold vectors."""
    least = _least_registers(config, cut)
    if least > _MOST_REGISTERS and cut.slabs * cut.chunks > 1:
        return None
    for blocks in range(tilings.blocks_that_fit(cut.warps, least, 0, shared_bytes), 0, -1):
        spare = max(tilings.registers_for(cut.warps, blocks) - least, 0) // (4 * cut.slabs)
        head, value = _steps_in_registers(config, spare)
        tiling = dataclasses.replace(cut, head_steps=head, value_steps=value, blocks=blocks)
        size = native.portable_shared_bytes(config.replace(tiling=tiling).source())
        if tilings.blocks_that_fit(cut.warps, 1, size, shared_bytes) >= blocks:
            return tiling
    return None


def _steps_in_registers(config: Config, spare: int) -> tuple[int, int]:
    """The vectors come before their tangents, since each is in two products."""
    holds_keys, holds_values = (
        config.pass_ in _HOLD_KEYS,
        config.pass_ not in ("tangent", "tdvalue"),
    )
    names = ("key", "value") if holds_keys else ("query", "dout")
    sizes = config.head_size, config.value_size * holds_values
    taken = [0, 0]
    for of_tangent, side in itertools.product((False, True), range(2)):
        if not of_tangent or names[side] in config.moves:
            steps = min(math.ceil(sizes[side] / 16) * config.element_bytes // 2, spare)
            taken[side], spare = taken[side] + steps, spare - steps
    return taken[0], taken[1]


def has_room_for_both(config: Config) -> bool:
    """Whether one pass over the queries should make the tangents of both dkey and dvalue."""
    cut = Tiling(4, 1, tilings.CHUNK_TOKENS, 2, 0, 0)
    most = _MOST_REGISTERS + (8 if config.uses_wgmma else -16)  # wgmma loads no fragments.
    return _least_registers(config.replace(pass_="tdkeys"), cut) <= most
