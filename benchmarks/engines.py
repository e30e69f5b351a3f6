"""The sweep that decides where our own Hopper backward is the default."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.contenders import ours
from benchmarks.race import Race
from benchmarks.races import race_of
from benchmarks.workloads import Workload
from jax_fattn._engines.hopper import backward

_KINDS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": (255, 0)},
    "padded": {"layout": "padded"},
    "packed": {"causal": True, "layout": "packed", "is_skewed": True},
}
_SIZES = [(32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (160, 160), (256, 256)]
# Rows, tokens, key/value heads, and query heads in a group.
_SHAPES = [(1, 128, 12, 1), (512, 40, 4, 1), (4, 600, 3, 4), (1, 4096, 1, 1), (2, 3000, 10, 1)]
# The same with keys for tokens, by the number of queries.
_CROSS = {
    1: [(16, 4096, 8, 4), (64, 256, 12, 1)],
    16: [(16, 4096, 8, 4), (1, 16384, 8, 1), (64, 256, 2, 4)],
    64: [(8, 2048, 16, 1), (16, 4096, 8, 4)],
    256: [(2, 8192, 8, 1)],
    4096: [(8, 77, 8, 1), (4, 16, 8, 2)],
    65536: [(1, 128, 1, 1)],
}


def engine_races() -> Iterator[Race]:
    # A Latin square: each size meets every kind and every shape.
    for (i, kind), (j, sizes) in itertools.product(enumerate(_KINDS), enumerate(_SIZES)):
        yield _race(f"{sizes[0]}", kind, _SHAPES[(i + j) % len(_SHAPES)], sizes, **_KINDS[kind])
    for (queries, shapes), size in itertools.product(_CROSS.items(), (64, 128)):
        for shape in shapes:
            family = f"{size} with {'few' if queries < 64 else 'more'} queries"
            yield _race(family, f"{queries}", shape, (size, size), cross_queries=queries)


def _race(
    family: str, kind: str, shape: tuple[int, ...], sizes: tuple[int, int], **options: Any
) -> Race:
    rows, tokens, heads, group = shape
    name = f"engines, backward {family}/{kind} {rows}x{tokens}x{heads}x{group}"
    w = Workload(name, rows, tokens, (heads * group, heads), sizes, **options)
    race = race_of(w, {"cuDNN": ours, "own": ours}, training=True)
    race.lowering_context = _only_the_backward_differs
    race.copies = 12 if rows * tokens * heads < 2**16 else 4  # Fewer would time their dispatch.
    return race


@contextlib.contextmanager
def _only_the_backward_differs(entrant: str) -> Iterator[None]:
    with mock.patch.object(backward, "_is_faster", return_value=entrant == "own"):
        yield
