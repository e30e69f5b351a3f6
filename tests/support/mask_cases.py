"""Problems with a mask, ranges, blocks, the keys' own ids or a traced window."""

import jax.numpy as jnp
import numpy as np

from tests.support.problems import Case


def _long(name, **fields):
    shape = {"batch": (1,), "lengths": (2100, 2100), "heads": (2, 1), "sizes": (16, 16)}
    return Case(name, **shape | fields)


_QUERY, _KEY = np.ogrid[:2100, :2100]
_ROW = np.arange(2100)
_NEAR = abs(_QUERY - _KEY) < 40
_GLOBAL = [(_ROW - 40, _ROW + 40), (0, np.where(_ROW == 70, 2100, 1))]

# Long enough for the XLA route to skip tiles, and for the Hopper engine to split jobs.
LONG = [
    _long("one far pair", mask=_NEAR | ((_QUERY == 33) & (_KEY == 2071))),
    _long("only one pair", mask=(_QUERY == 2099) & (_KEY == 130), sinks=True),
    _long("nothing visible", mask=np.zeros((1, 2100), bool), residual=True),
    _long("one far range", key_ranges=[(_ROW, _ROW + 9), (5, np.where(_ROW == 2000, 6, 0))]),
    _long("a global token", key_ranges=_GLOBAL, heads=(6, 1), sinks=True, max_logits=True),
    _long(
        "a global token and lengths",
        batch=(2,),
        key_ranges=_GLOBAL,
        q_lengths=[2100, 100],
        kv_lengths=[1999, 2100],
        dtype=jnp.float16,
        residual=True,
    ),
    _long("blocks by head", blocks=(1, 4, 17, 17), heads=(4, 2)),
    _long("small blocks", blocks=(33, 33), block_size=(64, 64), causal=True),
    _long("a traced window", window=(300, 0), traces_window=True, ids=[_ROW // 900]),
    _long("a static window", window=(100, 20), heads=(2, 2)),
    _long("long causal", causal=True, lengths=(1300, 1300)),
    _long("ids of keys", lengths=(300, 2100), ids=[_ROW[:300] // 99], kv_ids=[2 - _ROW // 600]),
    _long(
        "few queries", batch=(2,), lengths=(3, 5000), mask=(2, 1, 3, 5000), kv_lengths=[700, 4999]
    ),
    _long(
        "one query",
        batch=(3,),
        lengths=(1, 5000),
        mask=np.arange(5000) < 600,
        kv_lengths=[9, 0, 999],
    ),
]

_SHORT = {"lengths": (400, 400), "heads": (4, 2)}
WINDOWS = [
    Case("causal", **_SHORT, window=(130, 50), causal=True),
    Case("wide open", **_SHORT, window=(2**31 - 1, 399), causal=True),
    Case("behind the diagonal", **_SHORT, window=(200, -70)),
    Case("ahead of it", lengths=(300, 500), window=(-70, 200), q_lengths=[300, 90]),
    Case("empty", **_SHORT, window=(9, -20), residual=True),
    Case("packed", **_SHORT, window=(60, 0), ids=[_ROW[:400] // 150, _ROW[:400] % 3]),
    Case(
        "packed and shifted",
        **_SHORT,
        window=(90, -3),
        ids=[_ROW[:400] // 150] * 2,
        kv_lengths=[400, 333],
        bottom_right=True,
    ),
    Case(
        "bottom right",
        lengths=(150, 600),
        window=(99, 9),
        causal=True,
        bottom_right=True,
        kv_lengths=[600, 70],
    ),
    Case("half the row", (1,), (1500, 1500), (2, 1), window=(700, 0)),
]
