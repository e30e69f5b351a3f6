"""The sweep that decides where our own Hopper forward is the default."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from benchmarks.harness.race import Race
from benchmarks.harness.races import race_of
from benchmarks.harness.workloads import Workload
from benchmarks.peers.contenders import Contender, ours

_KINDS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": (255, 0)},
    "padded": {"layout": "padded"},
    "packed": {"causal": True, "layout": "packed", "is_skewed": True},
}
_SIZES = (32, 64, 96, 128, 256)
# Rows, tokens, key/value heads, and query heads in a group.
_SHAPES = [(1, 128, 12, 1), (512, 40, 4, 1), (4, 600, 3, 4), (1, 4096, 1, 1), (2, 3000, 10, 1)]
# Rows, keys, key/value heads, and query heads in a group; and the head size.
_CACHES = {
    (1, 16384, 8, 4): 128,
    (16, 4096, 8, 4): 128,
    (8, 2048, 16, 1): 64,
    (64, 256, 2, 8): 64,
    (2, 8192, 8, 1): 128,
}
_QUERIES = (1, 4, 32, 56, 72)


def forward_engine_races() -> Iterator[Race]:
    # A Latin square: each pair of a kind, a size and a shape occurs.
    for (i, kind), (j, size) in itertools.product(enumerate(_KINDS), enumerate(_SIZES)):
        for shape in (_SHAPES[(i + j + k) % len(_SHAPES)] for k in (0, 2)):
            yield _race(f"{kind}, {'wide' if size > 96 else 'narrow'}", shape, size, **_KINDS[kind])
    for (shape, size), queries in itertools.product(_CACHES.items(), _QUERIES):
        yield _race(f"{queries} new tokens", shape, size, layout="cache", new_tokens=queries)
        if queries > 1:
            yield _race(f"{queries} cross queries", shape, size, cross_queries=queries)
        if queries in (4, 56):
            window = {"layout": "cache", "new_tokens": queries, "window": (shape[1] // 4, 0)}
            yield _race(f"{queries} new tokens in a window", shape, size, **window)


def _race(family: str, shape: tuple[int, int, int, int], size: int, **options: Any) -> Race:
    rows, tokens, heads, group = shape
    name = f"engines, forward {family}/{size} {rows}x{tokens}x{heads}x{group}"
    w = Workload(name, rows, tokens, (heads * group, heads), (size, size), **options)
    contenders: dict[str, Contender] = {
        "cuDNN": functools.partial(ours, implementation="cudnn"),
        "own": functools.partial(ours, implementation="hopper"),
    }
    race = race_of(w, contenders, training=False)
    race.copies = 24  # Fewer would time their dispatch.
    return race
