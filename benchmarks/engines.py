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
from jax_fattn._engines.hopper import backward, forward

_MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": (255, 0)},
    "padded": {"layout": "padded"},
    "packed": {"causal": True, "layout": "packed"},
    "skewed padded": {"layout": "padded", "is_skewed": True},
    "skewed causal": {"causal": True, "layout": "padded", "is_skewed": True},
    "skewed packed": {"causal": True, "layout": "packed", "is_skewed": True},
}
# Rows, tokens, key/value heads, and query heads in a group.
_SHAPES = [
    (256, 128, 2, 1),
    (32, 128, 8, 16),
    (16, 512, 8, 1),
    (16, 512, 4, 4),
    (2, 512, 8, 4),
    (2, 2048, 1, 4),
    (1, 2048, 8, 1),
    (1, 2048, 8, 2),
    (1, 2048, 8, 4),
    (1, 4096, 2, 4),
    (1, 4096, 8, 4),
    (3, 3000, 4, 1),
    (2, 4096, 2, 8),
    (2, 4096, 5, 2),
    (4, 4096, 4, 8),
    (2, 4352, 4, 1),
    (8, 4096, 1, 4),
    (1, 8192, 1, 4),
    (1, 8192, 1, 16),
    (4, 8192, 2, 1),
    (1, 16384, 3, 4),
]


def engine_races() -> Iterator[Race]:
    for size, mask, (rows, tokens, heads, group) in itertools.product((64, 128), _MASKS, _SHAPES):
        name = f"engines/{size} {mask} {rows}x{tokens}x{heads}x{group}"
        w = Workload(name, rows, tokens, (heads * group, heads), (size, size), **_MASKS[mask])
        race = race_of(w, {"cuDNN": ours, "own": ours}, training=True)
        race.lowering_context = _only_the_backward_differs
        if w.window and w.flops(training=True) < 3e10:
            race.copies = 16  # Four of these take no longer than their dispatch.
        yield race


@contextlib.contextmanager
def _only_the_backward_differs(entrant: str) -> Iterator[None]:
    with (
        mock.patch.object(forward, "_is_faster", return_value=False),
        mock.patch.object(backward, "_is_faster", return_value=entrant == "own"),
    ):
        yield
