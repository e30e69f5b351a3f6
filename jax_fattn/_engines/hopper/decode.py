"""How Hopper's decoding kernel cuts its work: the tilings that fit, best first."""

import dataclasses
from collections.abc import Iterator

from jax_fattn._engines.hopper.forward_tilings import UNIT, tile_bytes
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.decoding import Kernel
from jax_fattn._ffi.targets import HOPPER_DECODE

# A block has so many bytes by its warpgroups, less barriers and lists.
_TILE_BYTES = {1: 110 << 10, 2: 224 << 10}


@dataclasses.dataclass(frozen=True)
class Tiling:
    warpgroups: int
    key_tile: int
    query_stages: int
    key_stages: int
    value_stages: int
    stored_stages: int  # These hold tiles of FP8 that are yet to be widened.

    @property
    def blocks(self) -> int:
        return 2 // self.warpgroups

    @property
    def item_vectors(self) -> int:
        return UNIT * self.warpgroups


def tiling_for(config: Config, vectors: float, _: object = None) -> Tiling:
    return next(x for x in _candidates(config, vectors <= UNIT) if _fits(config, x))


KERNEL = Kernel("hopper", HOPPER_DECODE, tiling_for)


def _candidates(config: Config, has_one_unit: bool) -> Iterator[Tiling]:
    is_fp8 = config.stored != config.element
    # Memory feeds such small vectors faster than one warpgroup attends them. Two blocks do.
    if has_one_unit and is_fp8 and max(config.head_size, config.value_size) <= 64:
        yield Tiling(1, 64, 1, 2, 0 if config.shares_pool else 2, 6)
    is_wide = config.element == "float32"
    if has_one_unit and is_wide:  # So it is in float32, where a warp multiplies alone.
        yield from (Tiling(1, x, 1, 2, 0 if config.shares_pool else 2, 0) for x in (64, 32))
    queries = 1 if config.value_size > 256 else 2
    if is_fp8:
        stages = [(2, 2, 8), (2, 2, 4), (2, 2, 3), (1, 1, 6), (1, 1, 4), (1, 1, 2)]
    else:
        stages = [(4, 4, 0), (3, 3, 0), (3, 2, 0), (2, 2, 0)]
    # A tile is as wide as the registers allow.
    bias_bytes = config.bias_bytes * (1 if config.has_few_vectors else 2)
    most_keys = 128 if config.value_size <= 128 and not is_wide and bias_bytes <= 2 else 64
    most_keys = 64 if config.score_mod and config.score_mod.operations > 8 else most_keys
    most_keys = 32 if config.value_size > 128 and (is_wide or bias_bytes >= 4) else most_keys
    for keys in (32,) if is_fp8 and config.head_size > 256 else (most_keys, min(most_keys, 64), 32):
        for key_stages, value_stages, stored_stages in stages:
            value_stages *= not config.shares_pool
            yield Tiling(2, keys, queries, key_stages, value_stages, stored_stages)
    yield Tiling(2, 32, queries, 1, int(not config.shares_pool), int(is_fp8))


def _fits(config: Config, tiling: Tiling) -> bool:
    keys = UNIT * tiling.query_stages + tiling.key_tile * tiling.key_stages
    itemsize = config.element_bytes
    total = tile_bytes(itemsize * config.head_size, keys)
    total += tile_bytes(itemsize * config.value_size, tiling.key_tile * tiling.value_stages)
    total += tile_bytes(
        max(config.head_size, config.value_size), tiling.key_tile * tiling.stored_stages
    )
    # The consumers hand P on under a wide value.
    total += 2 * UNIT * tiling.key_tile * (config.value_size > 256)
    return total <= _TILE_BYTES[tiling.warpgroups]
