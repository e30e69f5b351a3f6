"""Runs the GPU's lowering and the real handlers on the CPU, with naive loops in place of cuDNN.

Plain XLA would prove nothing about our sharding rule, since XLA partitions einsums by itself.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess

import jax

from jax_fattn import _custom_call, _hardware, _native, _primitives
from tests.helpers import ROOT

PORTABLE_SOURCES = [f"xla_ffi/{name}.cc" for name in ("call", "executor", "problem", "slicing")]
H100 = _hardware.Hardware("a stand-in H100", 90, (9, 19, 0))


def compile_native(name, sources, *flags):
    """Builds once for each state of the sources, however many processes ask."""
    inputs = sorted([*ROOT.glob("xla_ffi/**/*.*"), *ROOT.glob("tests/native/*.*")])
    digest = hashlib.sha256(jax.__version__.encode() + b"".join(p.read_bytes() for p in inputs))
    output = ROOT / "build" / "tests" / f"{digest.hexdigest()[:16]}-{name}"
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(output.parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-I.", *flags]
            includes = ["-isystem", jax.ffi.include_dir()]
            subprocess.run([*compiler, *includes, *sources, "-o", output], cwd=ROOT, check=True)
    return output


@functools.cache
def library():
    sources = [*PORTABLE_SOURCES, "tests/native/host_plan.cc", "tests/native/host_runtime.cc"]
    loaded = ctypes.CDLL(compile_native("stand_in.so", sources, "-shared", "-fPIC"))
    loaded.describe_plans.restype = ctypes.c_char_p
    for name in _native.handlers():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")
    return loaded


def plans():
    """The problems that the handlers have run since the stand-in was entered."""
    return library().describe_plans().decode().splitlines()


def launches():
    return library().count_launches()


def _lower_for_cpu(forward, backward):
    _custom_call.register_lowering(_primitives.forward_p, forward, platform="cpu")
    _custom_call.register_lowering(_primitives.backward_p, backward, platform="cpu")
    jax.clear_caches()


@contextlib.contextmanager
def active(hardware=H100):
    """Makes the CPU take the fused path, routed as for `hardware`."""
    library().clear_plans()
    real_gpu, _hardware.local_gpu = _hardware.local_gpu, lambda: hardware
    _lower_for_cpu(_primitives.fused_forward, _primitives.fused_backward)
    try:
        yield
    finally:
        _hardware.local_gpu = real_gpu
        _lower_for_cpu(_primitives.xla_forward, _primitives.xla_backward)
