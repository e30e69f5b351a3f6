"""Functions of indices, each of which takes another way through the compiler or the kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._check.functions import Functions
from tests.support.problems import Case, packing


def bucket(distance):
    far = 8 + (jnp.log(jnp.maximum(abs(distance), 1) / 8.25) / np.log(16) * 8).astype(jnp.int32)
    return jnp.where(abs(distance) < 8, abs(distance), jnp.minimum(far, 15)) + 16 * (distance > 0)


@jax.custom_jvp
def rounded_with_a_slope(x):
    return x + 0.25 * jnp.sin(x)


rounded_with_a_slope.defjvp(lambda x, dx: (rounded_with_a_slope(*x), 0.5 * dx[0]))


def score(function, **shapes):
    return Functions(score=function, shapes=shapes)


SCORES = {
    "relative": score(
        lambda t, s, b, h, q, k: s + t["w"][h, jnp.clip(k - q, -20, 20) + 20], w=("N", 41)
    ),
    "buckets": score(lambda t, s, b, h, q, k: s + t["w"][bucket(k - q)][h], w=(32, "N")),
    "grid": score(
        lambda t, s, b, h, q, k: s + t["w"][h, q // 17 % 9 - k // 17 % 9 + 8, q % 17 - k % 17 + 16],
        w=("N", 17, 33),
    ),
    "forgetting": score(
        lambda t, s, b, h, q, k: s + t["c"][b, h, q] - t["c"][b, h, k], c=("B", "N", "S")
    ),
    "keys alone": score(lambda t, s, b, h, q, k: s + t["c"][b, k], c=("B", "S")),
    "slopes": score(lambda t, s, b, h, q, k: s - t["w"][h] ** 2 / 64 * abs(q - k), w=("N",)),
    "temperature": score(lambda t, s, b, h, q, k: s * jnp.exp(t["w"][h] / 4), w=("N",)),
    "squashed": score(
        lambda t, s, b, h, q, k: -5 * jnp.tanh(s * (t["w"][h] / 4 - 1) / 5), w=("N",)
    ),
    "learned cap": score(
        lambda t, s, b, h, q, k: (3 + t["w"] ** 2) * jnp.tanh(s / (3 + t["w"] ** 2)), w=()
    ),
    "three at once": score(
        lambda t, s, b, h, q, k: (
            jnp.tanh(s * t["a"][q] / 2 + t["c"][h, k]) * 2 + t["w"][(q - k) % 7] * s / 4
        ),
        a=("T",),
        c=("N", "S"),
        w=(7,),
    ),
    "rules": score(
        lambda t, s, b, h, q, k: rounded_with_a_slope(s) + jax.nn.softplus(s + t["c"][k]), c=("S",)
    ),
    "capped with a table": score(
        lambda t, s, b, h, q, k: 4 * jnp.tanh(s / 4) + t["w"][h, abs(q - k) // 5], w=("N", 30)
    ),
    "hiding": score(
        lambda t, s, b, h, q, k: jnp.where((q % 5 > 0) & ((q + k + h) % 3 > 0), s, -jnp.inf)
    ),
    "by the logit": score(
        lambda t, s, b, h, q, k: s + t["w"][(s > 1e9).astype(jnp.int32) + (q + k) % 3], w=(4,)
    ),
    "outlying": score(
        lambda t, s, b, h, q, k: (
            s
            + t["w"].at[q * 3 - k * 2].get(mode="fill", fill_value=0.5)
            + t["w"].at[q - 2 * k].get(mode="clip")
        ),
        w=(50,),
    ),
    "branches": score(
        lambda t, s, b, h, q, k: jax.lax.cond(q > k, lambda: s + t["w"][q - k], lambda: s / 2),
        w=("T",),
    ),
    "small logarithms": score(lambda t, s, b, h, q, k: jnp.log(jax.nn.softplus(s - 20))),
    "points": score(
        lambda t, s, b, h, q, k: s - jnp.square(t["x"][q] - t["x"][k]).sum() / 4, x=("S", 3)
    ),
}


def neighbours(_, b, h, q, k):
    rows, columns = jnp.clip(q // 20, 2, 17) - k // 20, jnp.clip(q % 20, 3, 16) - k % 20
    return (abs(rows) <= 2) & (abs(columns) <= 3)


DOCUMENTS = np.repeat(np.arange(40), np.random.default_rng(0).integers(20, 200, 40))
ALLOWED = np.random.default_rng(1).random((20, 20)) < 0.4
MASKS = {
    "window": lambda _, b, h, q, k: (k <= q) & (q - k < 150),
    "prefix": lambda _, b, h, q, k: (k <= q) | (k < 70 + 64 * b),
    "by head": lambda _, b, h, q, k: abs(q - k) < 30 + 70 * h,
    "neighbours": neighbours,
    "documents": lambda _, b, h, q, k: jnp.asarray(DOCUMENTS)[q] == jnp.asarray(DOCUMENTS)[k],
    "dilated": lambda _, b, h, q, k: ((q - k) % 3 == 0) & (abs(q - k) < 200),
    "frames": lambda _, b, h, q, k: jnp.asarray(ALLOWED)[q // 100, k // 100],
    "unbounded": lambda _, b, h, q, k: abs(jnp.minimum((q ^ k) - 200, 3)) <= 5,
    "wrapping": lambda _, b, h, q, k: q * 9_000_000 + k * 3_000_001 > 0,
}

BASE = Case("", lengths=(333, 333), heads=(4, 2))
BY_FUNCTION = [dataclasses.replace(BASE, name=name, functions=x) for name, x in SCORES.items()] + [
    dataclasses.replace(BASE, name=f"mask {name}", functions=Functions(mask=x))
    for name, x in MASKS.items()
]

_IDS = packing([100, 3, 131, 60], [333], tokens=333)
_RAGGED = {"batch": (), "ragged": ([101, 0, 7, 190], [101, 0, 7, 190])}
OPTIONS = {
    "causal at 128": {"causal": True, "sizes": (128, 128), "residual": True},
    "a window at 192": {"window": (77, 9), "sizes": (192, 128), "heads": (2, 2)},
    "256": {"sizes": (256, 256), "heads": (2, 1), "batch": (1,), "causal": True},
    "float16 with sinks": {"dtype": jnp.float16, "sinks": True, "max_logits": True},
    "float32": {"dtype": jnp.float32, "sizes": (32, 32), "causal": True},
    "lengths": {
        "q_lengths": [200, 61],
        "kv_lengths": [333, 97],
        "bottom_right": True,
        "causal": True,
    },
    "packed": {"ids": _IDS, "causal": True},
    "a mask": {"mask": (2, 1, 333, 333), "traces_scale": True},
    "a bias": {"bias": (1, 4, 333, 333), "mask": (2, 1, 1, 333), "cap": 5.0},
    "a bias of queries": {"bias": (2, 1, 333, 1), "batch": (2,)},
    "alibi": {"alibi": (4,), "trains_alibi": True},
    "dropout": {"dropout": 0.25, "sizes": (128, 128), "lengths": (200, 200)},
    "reproducible": {"reproducible": True, "causal": True},
    "ragged": _RAGGED | {"causal": True},
    "ragged apart": _RAGGED
    | {"ragged": ([101, 5, 7, 90], [30, 0, 150, 131]), "bottom_right": True},
    "ragged alibi": _RAGGED | {"alibi": (4,)},
    "decoding": {
        "lengths": (3, 700),
        "kv_lengths": [700, 411],
        "bottom_right": True,
        "causal": True,
    },
    "masked decoding": {"lengths": (1, 900), "mask": (2, 1, 1, 900), "bottom_right": True},
    "short": {"lengths": (49, 49), "batch": (2, 3), "sizes": (32, 32)},
}
_MIXES = [
    ("relative", "neighbours"),
    ("forgetting", None),
    ("temperature", "by head"),
    ("three at once", None),
    ("grid", "prefix"),
    ("slopes", None),
]


def mixed(name, mask):
    return dataclasses.replace(SCORES[name], mask=MASKS.get(mask))


def by_option(mixes):
    """Each option meets so many of the mixes, and each a different few."""
    return [
        dataclasses.replace(
            BASE, name=f"{mix[0]}, {mix[1]}, {name}", functions=mixed(*mix), **options
        )
        for place, (name, options) in enumerate(OPTIONS.items())
        for mix in (_MIXES[(place + i) % len(_MIXES)] for i in range(mixes))
    ]
