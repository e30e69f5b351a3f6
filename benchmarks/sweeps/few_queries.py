"""The sweep that decides where a few queries over many keys are packed."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fattn
from benchmarks.harness.race import Race
from benchmarks.harness.workloads import Inputs
from jax_fattn._engines import tuning

# Rows, queries, keys, query heads, key/value heads, and the head size.
Shape = tuple[int, int, int, int, int, int]
_SERVING: list[Shape] = [
    (1, 4, 8192, 32, 8, 128),
    (16, 4, 8192, 32, 8, 128),
    (16, 16, 8192, 32, 8, 128),
    (16, 64, 8192, 32, 8, 128),
    (4, 32, 2048, 32, 8, 128),
    (1, 2, 2048, 28, 4, 128),
    (64, 4, 512, 32, 8, 128),
    (2, 48, 8192, 16, 16, 64),
    (32, 8, 2048, 16, 16, 64),
    (3, 64, 4096, 20, 20, 64),
    (8, 5, 4096, 8, 4, 256),
    (8, 7, 4096, 16, 4, 96),
    (8, 3, 4096, 16, 1, 40),
]
_TRAINING: list[Shape] = [
    (8, 32, 4096, 32, 8, 128),
    (8, 512, 4096, 32, 8, 128),
    (2, 256, 4096, 32, 4, 128),
    (32, 64, 512, 16, 2, 64),
    (1, 512, 32768, 16, 1, 64),
    (16, 128, 1024, 8, 4, 256),
]


def few_query_races() -> Iterator[Race]:
    for shape in _SERVING:
        yield _race("full", shape, _serve)
        yield _race("causal", shape, functools.partial(_serve, is_causal=True))
    for shape in _TRAINING:
        yield _race("training", shape, _train)


def _race(kind: str, shape: Shape, step: Any) -> Race:
    def context(entrant: str) -> Any:
        return tuning.use(tuning.Tuning(without=("cudnn packing",) * (entrant == "as given")))

    return Race(
        f"few queries/{kind} {'x'.join(map(str, shape))}",
        functools.partial(_inputs, *shape),
        {"as given": functools.partial(step), "packed": functools.partial(step)},
        copies=8,
        lowering_context=context,
    )


def _inputs(rows: int, queries: int, keys: int, heads: int, kv_heads: int, size: int) -> Inputs:
    shapes = [(rows, queries, heads, size), *[(rows, keys, kv_heads, size)] * 2]
    arrays = [jax.random.normal(jax.random.key(i), s, jnp.bfloat16) for i, s in enumerate(shapes)]
    return {"arrays": arrays, "lengths": jnp.full(rows, keys - 3)}


def _serve(x: Inputs, is_causal: bool = False) -> Any:
    return jax_fattn.attention(
        *x["arrays"],
        key_value_seq_lengths=x["lengths"],
        is_causal=is_causal,
        causal_alignment="bottom_right",
        implementation="cudnn",
    )


def _train(x: Inputs) -> Any:
    out, pullback = jax.vjp(
        functools.partial(jax_fattn.attention, implementation="cudnn"), *x["arrays"]
    )
    return out, pullback(x["arrays"][0])
