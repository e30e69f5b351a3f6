"""Context parallelism on one GPU: every rank's kernels, one after another, beside the whole call.

The ranks are a mapped axis, so their collectives are copies. Those, the ring's merges and the plans
of masks are XLA's kernels, and are the column "Rest".
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching

import jax_fattn
from benchmarks.harness import measure
from jax_fattn._transforms.primitives import backward_p, forward_p

STRATEGIES = ("ring", "all_gather", "all_to_all")
_OWN_KERNELS = ("hopper_", "portable_")


def documents(kind: str, tokens: int, seed: int = 0) -> np.ndarray:
    """Segment ids. `skewed` has one document with 40% of the tokens among short ones."""
    rng = np.random.default_rng(seed)
    mean, deviation = (8, 1.3) if kind == "lognormal" else (6.4, 1)
    lengths = rng.lognormal(mean, deviation, tokens // 16).astype(int).clip(min=1)
    if kind == "skewed":
        lengths[np.searchsorted(lengths.cumsum(), rng.uniform(0, 0.6) * tokens)] = 0.4 * tokens
    return np.searchsorted(lengths.cumsum(), np.arange(tokens), "right").astype(np.int32)[None]


@contextlib.contextmanager
def one_rank_at_a_time() -> Iterator[None]:
    """Makes a mapped call a loop, where it would be one kernel for all ranks."""

    def loop(primitive: Any, arrays: Sequence[Array], axes: Any, **params: Any) -> Any:
        mapped = {
            i: jnp.moveaxis(x, axes[i], 0) for i, x in enumerate(arrays) if axes[i] is not None
        }
        results = lax.map(
            lambda own: primitive.bind(*(own.get(i, x) for i, x in enumerate(arrays)), **params),
            mapped,
        )
        return results, [0] * len(results)

    rules = {x: functools.partial(loop, x) for x in (forward_p, backward_p)}
    with mock.patch.dict(batching.fancy_primitive_batchers):
        for primitive, rule in rules.items():
            batching.primitive_batchers[primitive] = rule
        yield


def train(strategy: Any, ranks: int, arrays: Sequence[Array], ids: Array | None) -> Any:
    def on_rank(arrays: Any, ids: Array | None) -> Array:
        return jax_fattn.context_parallel_attention(
            *arrays, axis_name="ranks", strategy=strategy, is_causal=True, segment_ids=ids
        )

    def attend(*arrays: Array) -> Array:
        if strategy is None:
            return jax_fattn.attention(*arrays, is_causal=True, segment_ids=ids)
        shares = jax.tree.map(lambda x: x.reshape(ranks, 1, -1, *x.shape[2:]), (arrays, ids))
        return jax.vmap(on_rank, axis_name="ranks")(*shares).reshape(arrays[0].shape)

    out, pullback = jax.vjp(attend, *arrays[:3])
    return out, *pullback(arrays[3])


@jax.jit
def _difference(results: Any, expected: Any) -> Array:
    norm = functools.partial(jnp.linalg.vector_norm, ord=2)
    pairs = zip(*jax.tree.map(jnp.float32, (results, expected)), strict=True)
    return jnp.stack([norm(x - y) / norm(y) for x, y in pairs]).max()


def seconds_by_rank(call: measure.Call, ranks: int) -> tuple[np.ndarray, float]:
    """In our kernels, [forward or backward, rank], and in all others.

    The launches of each kernel go round the ranks.
    """
    totals, others = np.zeros((2, ranks)), 0.0
    launches, direction = collections.Counter[str](), 0
    for name, seconds in measure.kernel_launches(call, 1):
        if name.startswith(_OWN_KERNELS):
            direction = 1 if "backward" in name else direction
            totals[direction, launches[name] % ranks] += seconds
            launches[name] += 1
        else:
            others += seconds
    return totals, others


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.ranks", description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--heads", type=int, nargs=2, default=(28, 4), metavar=("N", "K"))
    kinds = ("causal", "lognormal", "skewed", "short")
    parser.add_argument("--rows", nargs="+", choices=kinds, default=kinds)
    given = parser.parse_args()
    if min(given.tokens, given.ranks, *given.heads) < 1 or given.tokens % given.ranks:
        parser.error("the counts must be positive, and --ranks must divide --tokens")

    shapes = [(1, given.tokens, given.heads[i], 128) for i in (0, 1, 1, 0)]
    arrays = [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]
    rows = {
        x: None if x == "causal" else jnp.asarray(documents(x, given.tokens)) for x in given.rows
    }
    with concurrent.futures.ThreadPoolExecutor() as pool, one_rank_at_a_time():
        steps = {
            (strategy, ids is None): pool.submit(
                jax.jit(functools.partial(train, strategy, given.ranks)).lower(arrays, ids).compile
            )
            for ids in {x is None: x for x in rows.values()}.values()
            for strategy in (None, *STRATEGIES)
        }

    print(f"{jax.devices()[0].device_kind}. Times are in ms.\n")
    print("| Row | Strategy | Forward | Backward | Rest | Sum / whole | Slowest / mean | Differs |")
    print("|---" * 8 + "|")
    for row, ids in rows.items():
        for strategy in (None, *STRATEGIES):
            call = functools.partial(steps[strategy, ids is None].result(), arrays, ids)
            results = jax.block_until_ready(call())
            times, others = seconds_by_rank(call, given.ranks if strategy else 1)
            if strategy is None:
                expected, whole = results, times.sum()
            ratios = times.sum() / whole, times.sum(0).max() / times.sum(0).mean()
            cells = [f"{1e3 * x:.1f}" for x in (*times.sum(1), others)]
            cells += [f"{x:.2f}" for x in ratios]
            cells.append(f"{_difference(results, expected):.2%}")
            print(f"| {row} | {strategy or 'none'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
