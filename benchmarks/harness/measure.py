"""Times, peak memory and kernel profiles of compiled calls."""

import collections
import functools
import glob
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Call = Callable[[], Any]

SAMPLE_SECONDS = 0.01
_WARM_UP_SECONDS = 0.15
_TURN_SECONDS = 0.001
_LONGEST_WAIT_SECONDS = 10


def seconds(call: Call, repeats: int = 1) -> float:
    """The mean of calls that are queued back to back."""
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def steady_seconds(call: Call, repeats: int) -> float:
    """Times from the end of one call to that of another, each with the next already queued.

    A host may take a millisecond to start an idle GPU, and longer for JAX than for PyTorch.
    """
    if repeats == 1:
        return seconds(call)
    previous, latest = call(), call()
    jax.block_until_ready(previous)
    start = time.perf_counter()
    for _ in range(repeats):
        previous = latest
        latest = call()
    jax.block_until_ready(previous)
    end = time.perf_counter()
    jax.block_until_ready(latest)
    return (end - start) / repeats


def tiny_call() -> Call:
    call = functools.partial(jnp.negative, jnp.zeros(1))
    seconds(call)  # It compiles.
    return call


def await_idle_gpu(tiny: Call) -> None:
    """A suspended process's kernels run on, some for seconds. Any call then waits for its turn."""
    deadline = time.perf_counter() + _LONGEST_WAIT_SECONDS
    while time.perf_counter() < deadline:
        if statistics.median(seconds(tiny) for _ in range(9)) < _TURN_SECONDS:
            return


def interleaved_seconds(
    calls: Mapping[str, Call], rounds: int, sample_seconds: float = SAMPLE_SECONDS
) -> dict[str, list[float]]:
    """A sample for each round. A loaded GPU throttles, so each round has its own order."""
    warm_until = time.perf_counter() + _WARM_UP_SECONDS  # It raises the clocks.
    while time.perf_counter() < warm_until:
        seconds(next(iter(calls.values())))
    repeats = {name: math.ceil(sample_seconds / seconds(call)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            samples[name].append(steady_seconds(calls[name], repeats[name]))
    return samples


def peak_bytes(compiled: Any, call: Call) -> int:
    """What a call allocates beyond its inputs, workspace from XLA's scratch allocator included.

    The device's peak cannot be reset, so ballast first lifts the memory in use until the buffers
    that XLA has planned would just reach it. Whatever else the call takes then raises the peak.
    """
    analysis, device = compiled.memory_analysis(), jax.devices()[0]
    planned = analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    planned -= analysis.alias_size_in_bytes
    if (stats := device.memory_stats()) is None:
        return planned
    missing = max(0, stats["peak_bytes_in_use"] - stats["bytes_in_use"] - planned)
    # In few sizes, since each is compiled.
    ballast = []
    for size in (1 << 30, 1 << 26, 1 << 22, 1 << 18):
        count, missing = divmod(missing, size)
        ballast += [jnp.zeros(size, jnp.uint8).block_until_ready() for _ in range(count)]
    before = device.memory_stats()
    jax.block_until_ready(call())
    peak = device.memory_stats()["peak_bytes_in_use"]
    return peak - before["bytes_in_use"] if peak > before["peak_bytes_in_use"] else planned


def kernel_seconds(call: Call) -> dict[str, float]:
    """The time that each kernel adds to one call, in the order of their first launches."""
    totals: dict[str, float] = collections.defaultdict(float)
    repeats, busy_until = 3, 0.0
    for name, start, end in _launches(call, repeats):
        totals[name] += max(end - max(start, busy_until), 0) / repeats
        busy_until = max(end, busy_until)
    return dict(totals)


def kernel_launches(call: Call, repeats: int) -> list[tuple[str, float]]:
    """In order, with their seconds."""
    return [(name, end - start) for name, start, end in _launches(call, repeats)]


def _launches(call: Call, repeats: int) -> list[tuple[str, float, float]]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            seconds(call, repeats)
        (path,) = glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)
        profile = jax.profiler.ProfileData.from_file(path)
    events = [
        event
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    events.sort(key=lambda x: x.start_ns)
    return [(x.name, x.start_ns * 1e-9, x.end_ns * 1e-9) for x in events]
