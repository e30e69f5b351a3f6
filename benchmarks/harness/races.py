"""Makes races of the rows, and holds the smaller races beside them."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.harness.race import Race
from benchmarks.harness.results import COPY, MATMUL, OURS, UNCOUNTED
from benchmarks.harness.runners import Runner
from benchmarks.harness.workloads import TRAINED, Inputs, Workload, without_padding
from benchmarks.peers.contenders import (
    Contender,
    jax_nn,
    ours,
    ours_from_boundaries,
    ours_in_16_bits,
)
from benchmarks.peers.support import PEERS
from benchmarks.suites.rows import DECODE


def row_races(groups: Mapping[str, list[Workload]], peers: Collection[str]) -> Iterator[Race]:
    for group, rows in groups.items():
        for w in rows:
            for training in (False,) if w.layout == "cache" or w.has_eight_bits else (False, True):
                race = race_with_peers(w, peers, training)
                if w.layout == "cache":
                    # These differ by less than the 0.5 ms that a slow host takes to start a sample.
                    race.sample_seconds *= 5
                elif w.has_eight_bits:
                    # The card takes tens of ms to settle on a clock, and gives these a higher one.
                    race.sample_seconds *= 25
                labels = {"group": group, **w.describe()}
                if w.is_fp8 and w.layout == "cache":
                    labels[UNCOUNTED] = "the peers widen the pool"
                yield dataclasses.replace(race, labels=labels)


def race_with_peers(w: Workload, peers: Collection[str], training: bool) -> Race:
    contenders: dict[str, Contender] = {OURS: ours}
    if w.layout == "packed":
        contenders[f"{OURS} ragged"] = ours_from_boundaries
    if w.has_eight_bits and w.layout != "cache":
        contenders[f"{OURS} 16 bits"] = ours_in_16_bits
    outside_jax, absent, modules = {}, {}, list[str]()
    # Every forward is reproducible.
    asked = w if training else dataclasses.replace(w, reproducible=False)
    for name in peers:
        peer = PEERS[name]
        if reason := peer.refusal(asked, training):
            absent[name] = reason
            continue
        modules += peer.modules
        if isinstance(peer.attend, str):
            outside_jax[name] = functools.partial(torch_runner, peer.attend, asked, training)
        else:
            contenders[name] = peer.attend
    race = race_of(w, contenders, training)
    return dataclasses.replace(race, outside_jax=outside_jax, absent=absent, modules=(*modules,))


def torch_runner(function: str, w: Workload, training: bool) -> Runner:
    from benchmarks.peers.torch_runner import TorchRunner

    return TorchRunner(function, w, training, _copies(w, training))


def _copies(w: Workload, training: bool) -> int:
    """A slow host takes 0.3 ms for a dispatch, so a call that may be as short gets several."""
    if w.is_fp8:  # Each copy of a peer would widen the whole pool.
        return 1
    # A mask's pairs are slow to count, and it may hide most of them.
    seconds = dataclasses.replace(w, mask=None).flops(training) / 6e14
    seconds += w.cache_bytes() / 3e12 if w.layout == "cache" else 0
    return 32 if seconds < 1e-5 else 6 if seconds < 5e-4 or w.mask else 1


def race_of(w: Workload, contenders: Mapping[str, Contender], training: bool) -> Race:
    step = _train if training else _forward
    return Race(
        f"{w.name}/{'training' if training else 'forward'}",
        w.inputs,
        {name: functools.partial(step, contender, w) for name, contender in contenders.items()},
        flops=functools.partial(w.flops, training),
        bytes_read=w.cache_bytes() if w.layout == "cache" and w.queries <= 64 else None,
        copies=_copies(w, training),
        # Each library draws its own dropout mask.
        tolerance=None if w.dropout else 0.1 if w.has_eight_bits else 0.03,
        compared=_live_only,
    )


def _forward(contender: Contender, w: Workload, x: Inputs) -> dict[str, Array]:
    results = contender(w, x)
    named = results if isinstance(results, tuple) else [results]
    return dict(zip(("out", "key_weights"), named, strict=False))


def _train(contender: Contender, w: Workload, x: Inputs) -> dict[str, Array]:
    trained = {name: x[name] for name in TRAINED if name in x}

    def attend(trained: Inputs) -> tuple[Array, dict[str, Array]]:
        results = _forward(contender, w, x | trained)
        return results["out"], results

    _, pullback, results = jax.vjp(attend, trained, has_aux=True)
    return results | pullback(x["dout"])[0]


def _live_only(x: Inputs, results: dict[str, Array]) -> dict[str, Array]:
    """Peers leave anything in the padding."""
    if "query_lengths" not in x:
        return results
    return results | {
        name: without_padding(results[name], x["query_lengths"])
        for name in results.keys() - {"bias", "sinks", "table"}
    }


def yardsticks() -> Iterator[Race]:
    def square(size: int) -> Array:
        return jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)

    yield Race(MATMUL, lambda: square(8192), {"XLA": lambda x: x @ x}, flops=lambda: 2 * 8192**3)
    yield Race(COPY, lambda: square(16384), {"XLA": jnp.negative}, bytes_read=4 * 16384**2)


def length_sweep() -> Iterator[Race]:
    for tokens in (512, 2048, 8192, 32768, 131072):
        w = Workload(f"sweep/{tokens}", 1, tokens, (16, 16), (128, 128), causal=True)
        yield race_of(w, {OURS: ours, "jax.nn": jax_nn}, training=True)


def serving_extras() -> Iterator[Race]:
    def shortened(x: Inputs, share: int) -> Array:
        return ours(DECODE, {**x, "lengths": x["lengths"] // share})

    shares = {f"1/{share} full": functools.partial(shortened, share=share) for share in (1, 2, 8)}
    yield Race("serving/live length", DECODE.inputs, shares, copies=4, tolerance=None)


def small_calls() -> Iterator[Race]:
    """32 layers of little work, which shows the cost of launching."""

    def layers(contender: Contender, unroll: bool, w: Workload, x: Inputs) -> Array:
        def layer(query: Array, _: None) -> tuple[Array, None]:
            return contender(w, {**x, "query": query}) + x["query"], None

        return lax.scan(layer, x["query"], length=32, unroll=unroll)[0]

    contenders: dict[str, Any] = {OURS: ours, "jax.nn": jax_nn}
    for style, unroll in (("unrolled", True), ("scanned", False)):
        w = Workload(f"32 layers/{style}", 1, 128, (12, 12), (64, 64), causal=True)
        stacks = {name: functools.partial(layers, c, unroll) for name, c in contenders.items()}
        for training in (False, True):
            race = race_of(w, stacks, training)
            yield dataclasses.replace(race, flops=None, copies=1, tolerance=0.2)
