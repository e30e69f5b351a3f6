"""Times a few calls on each engine, and prints a table for a bug report."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._api.attention import attention
from jax_fattn._api.explain import explain_calls
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem.errors import FallbackWarning

_COLUMNS: tuple[Implementation, ...] = (None, "hopper", "portable", "cudnn")
_SAMPLES, _CALLS_IN_A_SAMPLE = 5, 10


class Call(NamedTuple):
    """Each takes under 1 GiB."""

    name: str
    size: int = 128
    options: Callable[[np.ndarray], dict[str, Any]] = lambda _: {"is_causal": True}
    rows: int = 2
    tokens: int = 4096
    queries: int | None = None  # It decodes so many, and is not trained.
    heads: tuple[int, int] = (16, 4)

    def describe(self) -> str:
        lengths = f"{self.rows} x {self.queries or self.tokens} x {self.tokens}"
        return f"{self.name}: {lengths}, {self.heads[0]}/{self.heads[1]} heads of {self.size}"


def _scattered(token: np.ndarray) -> dict[str, Any]:
    block = token // 128
    return {"mask": (block[:, None] - block) % 4 == 0}


CALLS = (
    *(Call("timed, causal", size) for size in (64, 128, 256)),
    Call("timed, packed", options=lambda token: {"is_causal": True, "segment_ids": token // 700}),
    Call("timed, a mask that shows a quarter", options=_scattered),
    Call("timed, decoding", options=lambda _: {}, rows=64, queries=1),
)


def _step(implementation: Implementation, is_trained: bool, static: Any, *inputs: Any) -> Any:
    *arrays, options = inputs
    attend = functools.partial(attention, **static, **options, implementation=implementation)
    if not is_trained:
        return attend(*arrays)
    out, pullback = jax.vjp(attend, *arrays)
    return pullback(out)


def _milliseconds(step: Callable[..., Any], inputs: Sequence[Any]) -> float:
    def sample() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS_IN_A_SAMPLE):
            results = step(*inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) * 1e3 / _CALLS_IN_A_SAMPLE

    jax.block_until_ready(step(*inputs))
    return statistics.median(sample() for _ in range(_SAMPLES))


def _cell(call: Call, implementation: Implementation, static: Any, inputs: Sequence[Any]) -> str:
    times, engines = [], []
    for is_trained in (False,) if call.queries else (False, True):
        step = functools.partial(_step, implementation, is_trained, static)
        (found,) = explain_calls(step, *inputs)
        is_refused = implementation is not None and bool(found.reasons)
        times.append("-" if is_refused else f"{_milliseconds(jax.jit(step), inputs):.3f}")
        engines.append(str(found.backward_engine or found.forward_engine))
    return " / ".join(times) + f" ({' / '.join(engines)})" * (implementation is None)


def report(title: str, only: str = "", calls: Sequence[Call] = CALLS) -> None:
    if not (calls := [x for x in calls if only in x.name]):
        return
    print(f"\nMilliseconds on {title} in bfloat16, as forward / training:\n")
    print("| Call |", *(f"{x or 'default'} |" for x in _COLUMNS))
    print("|---" * (1 + len(_COLUMNS)) + "|")
    for call in calls:
        lengths = call.queries or call.tokens, call.tokens, call.tokens
        shapes = zip(lengths, (*call.heads, call.heads[1]), strict=True)
        arrays = [
            jax.random.normal(jax.random.key(i), (call.rows, *x, call.size), jnp.bfloat16)
            for i, x in enumerate(shapes)
        ]
        options = call.options(np.arange(call.tokens))
        static = {name: x for name, x in options.items() if isinstance(x, bool)}
        inputs = [*arrays, jax.device_put({x: options[x] for x in options.keys() - static})]
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            cells = [f"{_cell(call, x, static, inputs)} |" for x in _COLUMNS]
        print(f"| {call.describe()} |", *cells, flush=True)
    print()
