"""How the serving kernel cuts its work: the tilings that fit, best first."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_fattn._engines.hopper.tilings import UNIT, tile_bytes

_TILE_BYTES = {1: 110 << 10, 2: 224 << 10}  # Of a block by its warpgroups, less barriers and lists.


class Tiling(NamedTuple):
    """As in xla_ffi/kernels/sm90/decode/params.h."""

    warpgroups: int
    keys: int
    query_slots: int
    key_slots: int
    value_slots: int
    stored_slots: int


class Cache(NamedTuple):
    head_size: int
    value_size: int
    is_fp8: bool
    shares_pool: bool


def tiling_for(cache: Cache, has_one_unit: bool) -> Tiling:
    """`has_one_unit` promises that no sequence has more vectors for a key/value head."""
    return next(x for x in _candidates(cache, has_one_unit) if _fits(cache, x))


def _candidates(cache: Cache, has_one_unit: bool) -> Iterator[Tiling]:
    # Memory feeds such small vectors faster than one warpgroup attends them. Two blocks do.
    if has_one_unit and cache.is_fp8 and max(cache.head_size, cache.value_size) <= 64:
        yield Tiling(1, 64, 1, 2, 0 if cache.shares_pool else 2, 6)
    queries = 1 if cache.value_size > 256 else 2
    if cache.is_fp8:
        slots = [(2, 2, 8), (2, 2, 4), (2, 2, 3), (1, 1, 6), (1, 1, 4), (1, 1, 2)]
    else:
        slots = [(4, 4, 0), (3, 3, 0), (3, 2, 0), (2, 2, 0)]
    # As the registers allow.
    most_keys = 128 if cache.value_size <= 128 else 64
    for keys in (32,) if cache.is_fp8 and cache.head_size > 256 else (most_keys, 64, 32):
        for key_slots, value_slots, stored_slots in slots:
            value_slots *= not cache.shares_pool
            yield Tiling(2, keys, queries, key_slots, value_slots, stored_slots)
    yield Tiling(2, 32, queries, 1, int(not cache.shares_pool), int(cache.is_fp8))


def _fits(cache: Cache, tiling: Tiling) -> bool:
    keys = UNIT * tiling.query_slots + tiling.keys * tiling.key_slots
    total = tile_bytes(2 * cache.head_size, keys)
    total += tile_bytes(2 * cache.value_size, tiling.keys * tiling.value_slots)
    total += tile_bytes(max(cache.head_size, cache.value_size), tiling.keys * tiling.stored_slots)
    total += 2 * UNIT * tiling.keys * (cache.value_size > 256)  # The weights that are handed on.
    return total <= _TILE_BYTES[tiling.warpgroups]
