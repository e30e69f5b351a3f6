"""Ordinary calls, drawn at random, beside both implementations of `jax.nn`."""

import dataclasses
import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fattn
from benchmarks.harness.race import Race
from benchmarks.harness.results import CLIFFS, OURS
from benchmarks.harness.workloads import TRAINED, Inputs

_DRAWN, _PROCESSES = 240, 12
_MOST_ELEMENTS, _MOST_PAIRS = 2**26, 2**28  # XLA's own attention stores all the pairs.
_HIDING = ("causal", "window", "lengths", "key mask", "mask", "documents", "key_ranges")


@dataclasses.dataclass(frozen=True)
class Call:
    shape: tuple[int, int, int]  # The rows, the queries and the keys.
    heads: tuple[int, int]
    size: int
    is_trained: bool = False
    dtype: str = "bfloat16"
    hiding: str = ""  # One of _HIDING.
    bias: str = ""  # It is "shared" by the rows, or has one line for each "key".
    option: str = ""  # A flag of ours, which `jax.nn` goes without.

    def __str__(self) -> str:
        shape = f"{'x'.join(map(str, self.shape))} {self.heads[0]}:{self.heads[1]} {self.size}"
        words = (self.dtype, self.hiding, self.bias and f"{self.bias} bias", self.option)
        return ", ".join(
            [shape, *filter(None, words), "training" if self.is_trained else "forward"]
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        (rows, queries, keys), (heads, kv_heads) = self.shape, self.heads
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("query", "dout"), (rows, queries, heads, self.size)),
            **dict.fromkeys(("key", "value"), (rows, keys, kv_heads, self.size)),
        }
        biases = {"shared": (1, heads, queries, keys), "key": (rows, heads, 1, keys)}
        return shapes | ({"bias": biases[self.bias]} if self.bias else {})

    def inputs(self) -> Inputs:
        drawn = {
            name: jax.random.normal(jax.random.key(seed, impl="rbg"), shape, self.dtype)
            for seed, (name, shape) in enumerate(self.shapes().items())
        }
        return drawn | self.integers()

    def integers(self) -> Inputs:
        """A tenth of a cache is live, and most of any other row. Every query sees a key."""
        rows, queries, keys = self.shape
        share = 0.1 if queries <= 16 and keys > 1000 else 0.75
        lengths = 1 + jnp.int32(keys * share) - jnp.arange(rows) % math.ceil(keys * share / 8)
        lengths, key = lengths.clip(1, keys), jnp.arange(keys)
        is_live = key < lengths[:, None, None, None]
        is_shown = (key + 3 * jnp.arange(queries)[:, None]) % 7 > 0
        return {
            "lengths": {"lengths": lengths},
            "key mask": {"mask": is_live},
            "mask": {"mask": is_live & is_shown | (key == 0)},
            "documents": {
                "ids": jnp.broadcast_to(key // max(math.isqrt(keys) // 4, 2), (rows, keys))
            },
            "key_ranges": {"ends": lengths[:, None]},
        }.get(self.hiding, {})

    def shared_arguments(self, x: Inputs) -> dict[str, Any]:
        return {
            **{name: x.get(name) for name in ("query", "key", "value", "bias", "mask")},
            "is_causal": self.hiding in ("causal", "window"),
            "local_window_size": (self.shape[2] // 8 + 1, 0) if self.hiding == "window" else None,
            "key_value_seq_lengths": x.get("lengths"),
        }

    def ours(self, x: Inputs) -> jax.Array:
        own: dict[str, Any] = {self.option: True} if self.option else {}
        own |= {"key_ranges": [(0, x["ends"])]} if "ends" in x else {}
        results: Any = jax_fattn.attention(
            **self.shared_arguments(x), segment_ids=x.get("ids"), **own
        )
        return results[0] if self.option == "return_max_logits" else results

    def theirs(self, implementation: Any, x: Inputs) -> jax.Array:
        arguments = self.shared_arguments(x)
        if "ids" in x:
            arguments["mask"] = x["ids"][:, None, :, None] == x["ids"][:, None, None, :]
        if "ends" in x:
            arguments["mask"] = jnp.arange(self.shape[2]) < x["ends"][:, None, None]
        for name in ("mask", "bias"):
            if implementation == "cudnn" and (pairs := arguments[name]) is not None:
                arguments[name] = jnp.broadcast_to(pairs, (*pairs.shape[:2], *self.shape[1:]))
        return jax.nn.dot_product_attention(**arguments, implementation=implementation)

    def step(self, attend: Any, x: Inputs) -> Any:
        if not self.is_trained:
            return attend(x)
        out, pullback = jax.vjp(lambda own: attend(x | own), {n: x[n] for n in TRAINED if n in x})
        return out, pullback(x["dout"])


_CACHE = Call((8, 1, 16384), (32, 8), 128)
# These were each several times slower than `jax.nn`.
KNOWN = [
    dataclasses.replace(_CACHE, hiding="key mask"),
    dataclasses.replace(_CACHE, bias="key"),
    dataclasses.replace(_CACHE, hiding="key_ranges"),
    Call((1, 1, 65536), (8, 2), 128, option="return_max_logits"),
    Call((1, 4, 65536), (8, 2), 128, bias="shared"),
    Call((8, 1, 8192), (32, 4), 128, dtype="float32"),
    Call((1, 512, 50176), (1, 1), 128),
    Call((1, 128, 50176), (4, 4), 64, is_trained=True, dtype="float32"),
    Call((1, 64, 65536), (2, 2), 64, is_trained=True, option="reproducible"),
    Call((8192, 1, 1), (8, 8), 64, is_trained=True),
    Call((8192, 20, 20), (8, 8), 64, is_trained=True, hiding="mask"),
    Call((100000, 4, 4), (4, 4), 32, is_trained=True),
]


def drawn_call(dice: random.Random) -> Call:
    def spread(most: int) -> int:
        """It is a power of two half the time."""
        exponent = dice.uniform(0, math.log2(most))
        return int(2 ** dice.choice((exponent, round(exponent))))

    while True:
        keys, kv_heads = spread(2**17), dice.choice((1, 2, 3, 4, 8, 12, 16))
        queries = dice.choice((keys, keys, 1, spread(2**13)))
        hiding = dice.choice(("", "", "", *_HIDING))
        call = Call(
            (spread(2**14), queries, keys),
            (kv_heads * dice.choice((1, 1, 1, 2, 4, 7, 8)), kv_heads),
            dice.choice((8, 16, 20, 32, 40, 64, 64, 64, 72, 80, 96, 100, 128, 128, 128, 192, 256)),
            is_trained=dice.random() < 0.5,
            dtype=dice.choice(("bfloat16", "bfloat16", "float16", "float32")),
            hiding=hiding
            if queries == keys or hiding not in ("causal", "window", "documents")
            else "",
            bias=dice.choice(("",) * 6 + ("shared", "key")),
            option=dice.choice(("",) * 8 + ("reproducible", "return_max_logits")),
        )
        is_small = max(map(math.prod, call.shapes().values())) <= _MOST_ELEMENTS
        if is_small and math.prod(call.shape) * call.heads[0] <= _MOST_PAIRS:
            return call


def cliff_races(seed: int) -> Iterator[Race]:
    dice = random.Random(seed)
    calls = dict.fromkeys([*KNOWN, *(drawn_call(dice) for _ in range(_DRAWN))])
    for number, call in enumerate(calls):
        entrants = {OURS: call.ours}
        entrants |= {f"jax.nn {x}": functools.partial(call.theirs, x) for x in ("xla", "cudnn")}
        is_short = max(map(math.prod, call.shapes().values())) <= _MOST_ELEMENTS // 4
        yield Race(
            f"{CLIFFS} {number % _PROCESSES}/{call}",
            call.inputs,
            {name: functools.partial(call.step, x) for name, x in entrants.items()},
            # The launch would fail inside XLA's CUDA graph, and break the process for later races.
            absent={"jax.nn cudnn": "it has too many rows"} if call.shape[0] >= 2**16 else {},
            copies=8 if is_short else 2,
            tolerance=None,  # The tests compare results, and a gradient here may be exactly zero.
        )
