"""The problems for our own backward: the table's that it takes, and those that test its queue."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.support.cases import CASES
from tests.support.problems import Case, packing

_LARGE = {"lengths": (1500, 1500), "heads": (8, 4), "batch": (4,)}  # More items than workers.
_DOCUMENTS = packing([700, 1, 63, 64, 129, 500], [1500], [], [40] * 30, tokens=1500)
_ROWS = np.arange(4)[:, None]
# Rows 1 and 3 cannot be cut into runs, and the others can.
_SOME_RETURN = np.where(_ROWS % 2, np.arange(1500) // 90 % 4 - 1, _DOCUMENTS)
_MANY_TILES = [
    Case("many tiles, ids that return", **_LARGE, ids=_SOME_RETURN, causal=True),
    Case(
        "many tiles, ids that return and lengths",
        **_LARGE,
        ids=_SOME_RETURN,
        q_lengths=[1500, 1201, 0, 1500],
        kv_lengths=[800, 1500, 0, 333],
    ),
    Case(
        "many tiles, odd rows",
        lengths=(1499, 1499),
        heads=(6, 3),
        batch=(4,),
        q_lengths=[1, 1499, 0, 77],
    ),
    Case("many tiles, odd tokens", lengths=(1499, 1499), heads=(8, 4), batch=(3,), causal=True),
    Case("many tiles, causal and lengths", **_LARGE, causal=True, kv_lengths=[1500, 300, 901, 0]),
    Case("many tiles", **_LARGE, causal=True),
    Case("many tiles, window", **_LARGE, window=(300, 70), dtype=jnp.float16),
    Case(
        "many tiles, window and lengths", **_LARGE, window=(200, 0), kv_lengths=[1500, 300, 900, 0]
    ),
    Case("many tiles, none hidden", **_LARGE),
    Case(
        "many tiles, tiny documents", **_LARGE, ids=np.arange(1500) // (_ROWS * 13 + 1), causal=True
    ),
    Case("many tiles, packed", **_LARGE, ids=_DOCUMENTS, causal=True),
    Case(
        "many tiles, lengths", **_LARGE, q_lengths=[0, 64, 1500, 700], kv_lengths=[9, 0, 65, 1400]
    ),
]

_LONG = {"lengths": (1100, 1100), "heads": (8, 1)}  # So few tiles that their queries are split.
_SPLIT_TILES = [
    Case("split tiles", **_LONG, dtype=jnp.float16),
    Case("split tiles, causal", **_LONG, causal=True),
    Case("split tiles, window", **_LONG, window=(200, 70)),
    Case("split tiles, skewed", **_LONG, q_lengths=[1100, 70], kv_lengths=[1001, 90]),
    Case(
        "split tiles, two long",
        **_LONG,
        batch=(3,),
        kv_lengths=[900, 1100, 0],
        q_lengths=[700, 1100, 5],
    ),
    Case("split tiles, packed", **_LONG, ids=packing([1000, 99], [100] * 9, tokens=1100)),
    Case("split tiles, ids that return", **_LONG, ids=_SOME_RETURN[:2, :1100], causal=True),
    Case(
        "split tiles, bottom right",
        lengths=(1300, 700),
        heads=(12, 2),
        causal=True,
        bottom_right=True,
        kv_lengths=[700, 555],
    ),
]

_DRAW = np.random.default_rng(0).integers
SEVERAL_LAUNCHES = Case(
    "several launches",
    (1025,),
    (129, 129),
    (1, 1),
    (8, 8),
    ids=np.sort(_DRAW(0, 3, (1025, 129))),
    kv_lengths=_DRAW(0, 99, 1025),
    residual=True,
)


def _at_size(case, size):
    changes = {"sizes": (size, size), "kernel": "", "forward_kernel": ""}
    return dataclasses.replace(case, name=f"{case.name} {size}", **changes)


# Both kernels get every case. A narrower head is padded to one of them.
HOPPER_CASES = [
    *(_at_size(case, size) for case in CASES + _MANY_TILES + _SPLIT_TILES for size in (64, 128)),
    *(case for case in CASES if case.sizes not in ((64, 64), (128, 128))),
]
