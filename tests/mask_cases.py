"""Problems with a mask, ranges, blocks, the keys' own ids or a traced window."""

import jax.numpy as jnp
import numpy as np

from tests.problems import Case


def _patchy(rng, shape):
    """Empty, full and noisy rectangles, whose edges miss the tiles'."""
    *leading, queries, keys = shape
    kinds = rng.integers(0, 4, (*leading, queries // 150 + 1, keys // 170 + 1))
    kinds = kinds.repeat(150, -2).repeat(170, -1)[..., :queries, :keys]
    return (kinds == 2) | ((kinds == 3) & (rng.random(shape) < 0.5))


def _ranges(rng, batch, queries, keys, count):
    """Slanted, level and random ones, of which some are reversed or leave the row."""
    query = np.arange(queries)
    kinds = [
        lambda: (query - rng.integers(300), query + rng.integers(-20, 200)),
        lambda: (int(rng.integers(-9, keys // 2)), rng.integers(0, keys + 99, (*batch, 1))),
        lambda: tuple(rng.integers(-50, keys + 50, (2, *batch, queries))),
        lambda: (query // 100 * 130, query // 100 * 130 + 200),
    ]
    return [kinds[kind]() for kind in rng.integers(0, len(kinds), count)]


def drawn(seed, longest=700):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def maybe_shared(*sizes):
        return tuple(pick(1, size, size) for size in sizes)

    batch, heads = pick((), (2,), (3,), (2, 2)), pick((1, 1), (2, 2), (4, 2), (3, 1), (5, 1))
    queries, keys = (int(pick(rng.integers(1, 130), *rng.integers(130, longest, 3))) for _ in "qk")
    uses = rng.random(5) < 0.35
    uses[seed % 5] = True
    fields = {}
    if uses[0]:
        shape = (*maybe_shared(*batch, heads[0]), pick(1, queries, queries, queries), keys)
        fields["mask"] = _patchy(rng, shape)
    if uses[1]:
        fields["key_ranges"] = _ranges(rng, batch, queries, keys, rng.integers(1, 5))
    if uses[2]:
        size = pick((64, 64), (128, 128), (64, 128), (192, 64), (32, 32), (50, 7), (1, 100))
        counts = (pick(1, *[-(-n // side)] * 5) for n, side in zip((queries, keys), size))  # noqa: B905
        shape = (*maybe_shared(*batch, heads[0]), *counts)
        fields |= {"blocks": rng.random(shape) < 0.6, "block_size": size}
    if uses[3]:
        order = pick(np.arange(-1, 9), rng.permutation(10) - 1, np.arange(10) % 2)
        ids = (np.sort(rng.integers(0, 4, (*batch, n))) for n in (queries, keys))
        fields |= {name: order[x] for name, x in zip(("ids", "kv_ids"), ids, strict=True)}
    if uses[4] or rng.random() < 0.2:
        window = pick((200, 0), (70, 130), (None, 33), (300, None), (-5, 250), (2**31 - 1, 0))
        fields |= {"window": window, "traces_window": bool(uses[4])}
    for name, size in (("q_lengths", queries), ("kv_lengths", keys)):
        fields[name] = pick(None, None, rng.integers(size // 3, size + 9, batch))
    return Case(
        f"drawn {seed}",
        batch,
        (queries, keys),
        heads,
        pick((64, 64), (64, 64), (128, 128), (40, 72)),
        pick(jnp.bfloat16, jnp.bfloat16, jnp.float16),
        causal=pick(False, False, True),
        bottom_right=pick(False, True),
        sinks=pick(False, False, True),
        residual=pick(False, True),
        max_logits=pick(False, False, False, True),
        **fields,
    )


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
        heads=(8, 2),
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
