"""Every race that the benchmark runs."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_fattn
from benchmarks.contenders import INSTALLED, OURS, Contender, jax_nn, ours, ours_from_boundaries
from benchmarks.race import Race
from benchmarks.workloads import DECODE, LLAMA, ROWS, Inputs, Workload

MATMUL, COPY = "ceiling/matmul", "ceiling/copy"


def all_races() -> Iterator[Race]:
    yield from _ceilings()
    for row in ROWS:
        ragged = {f"{OURS} ragged": ours_from_boundaries} if row.layout == "packed" else {}
        yield from both_directions(row, INSTALLED | ragged)
    yield from _serving()
    yield from _small_calls()
    for tokens in (512, 2048, 8192, 32768, 131072):
        row = Workload(f"sweep/{tokens}", 1, tokens, (16, 16), (128, 128), causal=True)
        yield race_of(row, {OURS: ours, "jax.nn": jax_nn}, training=True)
    row = Workload("float32", 2, 4096, (16, 16), (64, 64), dtype=jnp.float32)
    plain: dict[str, Contender] = {
        OURS: _ours_without_warning,
        "jax.nn": functools.partial(jax_nn, implementation="xla"),
    }
    yield from both_directions(row, plain)


def _ours_without_warning(w: Workload, x: Inputs) -> Array:
    warnings.filterwarnings("ignore", ".*float32", jax_fattn.FallbackWarning)
    return ours(w, x)


def both_directions(w: Workload, contenders: dict[str, Contender]) -> Iterator[Race]:
    yield race_of(w, contenders, training=False)
    if w.layout != "decode":
        yield race_of(w, contenders, training=True)


def race_of(w: Workload, contenders: dict[str, Contender], training: bool) -> Race:
    def live_only(inputs: Inputs, results: Any) -> Any:
        if w.layout != "padded":
            return results
        is_live = jnp.arange(w.tokens) < inputs["lengths"][:, None]
        return jax.tree.map(lambda x: jnp.where(is_live[..., None, None], x, 0), results)

    def make_inputs() -> Inputs:
        inputs = w.inputs()
        return {**inputs, "dout": live_only(inputs, inputs["dout"])}

    step = _train if training else lambda contender, w, x: contender(w, x)
    return Race(
        f"{w.name}/{'training' if training else 'forward'}",
        make_inputs,
        {name: functools.partial(step, contender, w) for name, contender in contenders.items()},
        flops=w.flops(training),
        bytes_read=w.cache_bytes() if w.layout == "decode" else None,
        copies=4 if w.flops(training) < 1e11 else 1,
        compared=live_only,
    )


def _train(contender: Contender, w: Workload, x: Inputs) -> Any:
    trained = {name: x[name] for name in ("query", "key", "value", "bias") if name in x}
    out, pullback = jax.vjp(lambda trained: contender(w, x | trained), trained)
    return out, pullback(x["dout"])


def _ceilings() -> Iterator[Race]:
    def square(size: int) -> Array:
        return jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)

    yield Race(MATMUL, lambda: square(8192), {"XLA": lambda x: x @ x}, flops=2 * 8192**3)
    yield Race(COPY, lambda: square(16384), {"XLA": jnp.negative}, bytes_read=4 * 16384**2)


def _serving() -> Iterator[Race]:
    def shortened(x: Inputs, share: int) -> Array:
        return ours(DECODE, {**x, "lengths": x["lengths"] // share})

    shares = {f"1/{share} full": functools.partial(shortened, share=share) for share in (1, 2, 8)}
    yield Race("serving/live length", DECODE.inputs, shares, copies=4, tolerance=None)

    for page_size in (16, 128):
        yield Race(
            f"serving/pages of {page_size}",
            functools.partial(_paged_inputs, page_size),
            {OURS: lambda x: jax_fattn.paged_attention(**x)},
            bytes_read=DECODE.cache_bytes(),
            copies=4,
        )

    def both_types() -> list[Inputs]:
        narrow = dataclasses.replace(LLAMA, dtype=jnp.float8_e4m3fn).inputs()
        return [jax.tree.map(lambda x: x.astype(jnp.bfloat16), narrow), narrow]

    types = {"bfloat16": lambda x: ours(LLAMA, x[0]), "e4m3": lambda x: ours(LLAMA, x[1])}
    yield Race("serving/FP8", both_types, types, flops=LLAMA.flops(False), tolerance=0.1)


def _paged_inputs(page_size: int) -> Inputs:
    x = DECODE.inputs()
    key, value = (x[name].reshape(-1, page_size, *x[name].shape[2:]) for name in ("key", "value"))
    return {
        "query": x["query"],
        "key_pages": key,
        "value_pages": value,
        "page_table": jax.random.permutation(jax.random.key(0), len(key)).reshape(DECODE.batch, -1),
        "key_value_seq_lengths": x["lengths"],
    }


def _small_calls() -> Iterator[Race]:
    """32 layers of little work, which shows the cost of launching."""

    def layers(contender: Contender, unroll: bool, w: Workload, x: Inputs) -> Array:
        def layer(query: Array, _: None) -> tuple[Array, None]:
            return contender(w, {**x, "query": query}) + x["query"], None

        return lax.scan(layer, x["query"], length=32, unroll=unroll)[0]

    for style, unroll in (("unrolled", True), ("scanned", False)):
        row = Workload(f"32 layers/{style}", 1, 128, (12, 12), (64, 64), causal=True)
        stacks: dict[str, Contender] = {
            name: functools.partial(layers, INSTALLED[name], unroll) for name in (OURS, "jax.nn")
        }
        for race in both_directions(row, stacks):
            yield dataclasses.replace(race, flops=None, copies=1, tolerance=0.2)
