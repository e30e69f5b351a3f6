"""What a mask costs, beside the same call with no mask or with the option that it spells out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fattn
from benchmarks.harness.race import Race
from benchmarks.harness.races import race_of
from benchmarks.harness.workloads import Inputs, Workload

# Gives keywords of `attention`. Its `stored` arrays are made beforehand, and the rest in the call.
Options = Callable[[Inputs], Mapping[str, Any]]

SHARES = (0.03, 0.1, 0.25, 0.5, 0.75, 1.0)
_SHAPES = [
    Workload("128", 2, 8192, (16, 4), (128, 128)),
    Workload("64", 3, 6144, (14, 14), (64, 64)),
]


def mask_cost_races() -> Iterator[Race]:
    for w in _SHAPES:
        for family in (_density, _patterns, _windows):
            yield from family(w)
    yield from _one_sees_all(Workload("128", 1, 16384, (8, 2), (128, 128)))
    yield from _key_masks()


def _races(
    family: str, w: Workload, stored: Callable[[], Inputs], entrants: Mapping[str, Options]
) -> Iterator[Race]:
    def attend(options: Options, _: Workload, x: Inputs) -> Array:
        return jax_fattn.attention(x["query"], x["key"], x["value"], **options(x))

    def inputs() -> Inputs:
        return w.inputs() | stored()

    named = dataclasses.replace(w, name=f"mask costs, {family}/{w.name}")
    contenders = {name: functools.partial(attend, options) for name, options in entrants.items()}
    for training in (False, True) if w.queries > 64 else (False,):
        race = race_of(named, contenders, training)
        # One sparse call alone would time its dispatch. Each copy makes its own pass.
        yield dataclasses.replace(race, make_inputs=inputs, tolerance=None, flops=None, copies=4)


def _random(shape: tuple[int, ...], share: float) -> Array:
    return jax.random.uniform(jax.random.key(1), shape) < share


def _indices(w: Workload) -> tuple[Array, ...]:
    return jnp.ix_(jnp.arange(w.queries), jnp.arange(w.tokens))


def _density(w: Workload) -> Iterator[Race]:
    def stored() -> Inputs:
        count = w.tokens // 128
        blocks = {f"blocks {s}": _random((w.batch, 1, count, count), s) for s in SHARES}
        masks = {f"mask {s}": blocks[f"blocks {s}"].repeat(128, 2).repeat(128, 3) for s in SHARES}
        return blocks | masks | {"small": _random((1, w.heads[0], 2 * count, 2 * count), 0.1)}

    def given(argument: str, name: str, x: Inputs) -> Mapping[str, Any]:
        return {argument: x[name]}

    entrants: dict[str, Options] = {"unmasked": lambda x: {}}
    for share in SHARES:
        entrants[f"block_mask {share}"] = functools.partial(given, "block_mask", f"blocks {share}")
        entrants[f"mask {share}"] = functools.partial(given, "mask", f"mask {share}")
    entrants["blocks of 64, 0.1"] = lambda x: {"block_mask": x["small"], "block_size": 64}
    return _races("density", w, stored, entrants)


def _patterns(w: Workload) -> Iterator[Race]:
    shape = (w.batch, 1, w.tokens, w.tokens)

    def causal() -> Array:
        query, key = _indices(w)
        return key <= query

    entrants: dict[str, Options] = {
        "unmasked": lambda x: {},
        "noise": lambda x: {"mask": x["noise"]},
        "is_causal": lambda x: {"is_causal": True},
        "causal mask": lambda x: {"mask": x["causal"]},
        "causal expression": lambda x: {"mask": causal()},
        "causal ranges": lambda x: {"key_ranges": [(0, jnp.arange(w.tokens) + 1)]},
    }
    return _races(
        "patterns",
        w,
        lambda: {"noise": _random(shape, 0.5), "causal": jnp.broadcast_to(causal(), shape)},
        entrants,
    )


def _windows(w: Workload) -> Iterator[Race]:
    def window(left: int, is_traced: bool, x: Inputs) -> Mapping[str, Any]:
        return {"local_window_size": (x[str(left)] if is_traced else left, 0)}

    def packed(is_traced: bool, x: Inputs) -> Mapping[str, Any]:
        return {**window(1023, is_traced, x), "segment_ids": jnp.arange(w.tokens) // 1700}

    lefts = (127, 1023, 4095)
    entrants: dict[str, Options] = {
        f"{kind} {left}": functools.partial(window, left, kind == "traced")
        for left in lefts
        for kind in ("static", "traced")
    }
    entrants["static, packed"] = functools.partial(packed, False)
    entrants["traced, packed"] = functools.partial(packed, True)
    return _races("windows", w, lambda: {str(n): jnp.int32(n) for n in lefts}, entrants)


def _one_sees_all(w: Workload) -> Iterator[Race]:
    def ranges(has_global: bool, x: Inputs) -> Mapping[str, Any]:
        query = jnp.arange(w.tokens)
        ends = jnp.where(query == 0, w.tokens, 1) * has_global
        return {"key_ranges": [(query - 256, query + 256), (0, ends)]}

    entrants = {"local": False, "and a global token": True}
    return _races(
        "balance", w, dict, {n: functools.partial(ranges, x) for n, x in entrants.items()}
    )


def _key_masks() -> Iterator[Race]:
    """Padding and flax's decoding, which cuDNN can turn into lengths."""
    shapes = [(128, 512, 512, 16, 1, 64), (8, 128, 128, 12, 1, 64), (32, 1, 8192, 8, 4, 128)]
    shapes += [(1, 1, 32768, 8, 4, 128), (8, 1, 1024, 12, 1, 64), (16, 1, 4096, 2, 16, 128)]
    shapes += [(16, 8, 4096, 8, 4, 128)]
    for rows, queries, keys, heads, group, size in shapes:
        name = f"{rows}x{queries}x{keys}x{heads}x{group}x{size}"
        w = Workload(name, rows, keys, (heads * group, heads), (size, size), cross_queries=queries)

        def stored(w: Workload = w) -> Inputs:
            lengths = jnp.linspace(w.tokens, w.tokens // 4, w.batch).astype(jnp.int32)
            return {"mask": jnp.arange(w.tokens) < lengths[:, None, None, None]}

        def on(engine: str, x: Inputs) -> Mapping[str, Any]:
            return {"mask": x["mask"], "implementation": engine}

        engines = {name: functools.partial(on, name) for name in ("cudnn", "hopper")}
        yield from _races("keys", w, stored, engines)
