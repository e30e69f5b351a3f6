"""`python -m jax_fattn`: checks the installation, and says what to do about anything wrong."""

import argparse
import os
import pathlib
import platform
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

import jax_fattn
from jax_fattn._check import thorough, timing
from jax_fattn._check.problems import problems as all_problems
from jax_fattn._check.reference import Reference
from jax_fattn._engines.plan import OWN_ENGINES, Implementation
from jax_fattn._ffi import hardware, native


def _loaded_libraries() -> list[str]:
    maps = pathlib.Path("/proc/self/maps")
    text = maps.read_text() if maps.exists() else ""
    return sorted(set(re.findall(r"/\S*/lib(?:cuda|cudnn|nvrtc)\.so\S*", text)))


def _check_attention(
    gpu: hardware.Hardware | None, implementation: Implementation = None
) -> list[str]:
    """What is wrong with a small forward and backward."""
    rng = np.random.default_rng(0)
    query, key, value, dout = (
        rng.normal(size=(2, 200, heads, 64)).astype(jnp.bfloat16) for heads in (4, 2, 2, 4)
    )
    options: dict[str, Any] = {"is_causal": True, "implementation": implementation}
    explanation = jax_fattn.explain(query, key, value, **options)
    if implementation and explanation.reasons:
        print(f"{implementation} cannot run:", *explanation.reasons)
        return []
    print(f"route: {explanation.forward_engine} then {explanation.backward_engine}")
    if gpu is not None and explanation.reasons:
        return list(explanation.reasons)

    @jax.jit
    def train(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        out, pullback = jax.vjp(lambda *x: jax_fattn.attention(*x, **options), *arrays)
        return out, *pullback(dout)

    try:
        results = jax.block_until_ready(train(query, key, value))
    except Exception as error:
        return [f"Attention failed: {error}"]
    for problem, engine, _ in native.launched_plans():
        print(f"plan: {problem}, on engine {engine}")
    reference = Reference(query, key, value, dout, visible=np.tri(200, dtype=bool))
    named = dict(zip(("out", "dquery", "dkey", "dvalue"), results, strict=True))
    faults = [
        f'{mismatch}. Use implementation="xla", and report this output as a bug.'
        for mismatch in reference.mismatches(named, jnp.bfloat16)
    ]
    # Each GPU needs both: one takes what the other does not.
    is_ours = explanation.backward_engine in OWN_ENGINES
    other: Implementation = "cudnn" if is_ours else "portable"
    return faults + (_check_attention(gpu, other) if gpu and not implementation else [])


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jax_fattn", description=__doc__)
    add = parser.add_argument
    add("--thorough", action="store_true", help="check and time each engine on every local GPU")
    add("--only", metavar="TEXT", default="", help="only the problems with this in their name")
    jobs = min(len(os.sched_getaffinity(0)), 16)
    add("--jobs", type=int, default=jobs, help="processes, each with about 1 GiB of each GPU")
    arguments = parser.parse_args(argv)
    arguments.cases = [case for case in all_problems() if arguments.only in case.name]
    if arguments.only and not arguments.thorough:
        parser.error("--only needs --thorough")
    if not arguments.cases and not any(arguments.only in x.name for x in timing.CALLS):
        parser.error(f"--only: no problem has {arguments.only!r} in its name")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def _check_thoroughly(arguments: argparse.Namespace, has_gpu: bool) -> list[str]:
    devices = jax.local_devices(backend="cuda") if has_gpu else jax.local_devices()[:1]
    for device in devices:
        gpu = hardware.local_gpu(device.device_kind)
        size = (
            f", {gpu.multiprocessors} SMs with {gpu.shared_bytes >> 10} KiB a block" if gpu else ""
        )
        print(f"device {device.id}: {device.device_kind}{size}")
    if has_gpu:
        print(f"CUDA driver {native.driver_version()}, NVRTC {native.nvrtc_version()}")
    checks = thorough.plan_checks(arguments.cases, devices)
    print(f"Running {len(checks)} checks, which takes a few minutes.", flush=True)
    if thorough.run_checks(checks, arguments.jobs):
        for device in {x.device_kind: x for x in devices if has_gpu}.values():
            with jax.default_device(device):
                timing.report(device.device_kind, arguments.only)
        return []
    return ['Some checks failed. Use implementation="xla" for such calls, and report this output.']


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(argv)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes may share a GPU.
    print(
        f"jax_fattn {jax_fattn.__version__}, JAX {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"Python {platform.python_version()}"
    )
    gpu = hardware.local_gpu()
    print(f"GPU: {gpu or 'none, so attention runs as blockwise XLA'}")
    problems = _check_attention(gpu)
    if arguments.thorough:
        problems += _check_thoroughly(arguments, gpu is not None)
    for library in _loaded_libraries():
        print(f"loaded: {library}")
    has_hidden_gpu = gpu is None and pathlib.Path("/dev/nvidiactl").exists()
    if has_hidden_gpu and "cpu" not in (jax.config.jax_platforms or ""):  # type: ignore[attr-defined]
        problems.append(
            "This machine has an NVIDIA driver, but JAX sees no GPU. Install JAX's CUDA packages "
            "with the extra cuda13, or cuda12 for a driver before 580, and check "
            "CUDA_VISIBLE_DEVICES."
        )
    for problem in problems:
        print(f"PROBLEM: {problem}")
    if not problems:
        print("OK: the output and the gradients match the float64 reference.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
