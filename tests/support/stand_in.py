"""Runs the GPU's lowering and the real handlers on the CPU, with naive loops in place of kernels.

Plain XLA would prove nothing about our sharding rule, since XLA partitions einsums by itself.
"""

import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from unittest import mock

import jax

from jax_fattn import _native
from jax_fattn._ffi import custom_call, hardware
from jax_fattn._transforms import primitives
from tests.support.helpers import ROOT

COMPILER = os.environ.get("CXX", "c++")
SOURCES = [
    *(f"xla_ffi/cudnn/{name}.cc" for name in ("executor", "problem", "slicing")),
    *(f"xla_ffi/handlers/{name}.cc" for name in ("dispatch", "overlap", "decoder", "v1/decoder")),
    *(
        f"xla_ffi/launch/{name}.cc"
        for name in ("forward", "backward", "decode", "dbias", "schedule", "lists")
    ),
    *(
        f"xla_ffi/launch/{name}.cc"
        for name in ("decoding", "eight_bits", "mask_cells", "portable", "portable_decode")
    ),
    *(f"tests/native/host_{name}.cc" for name in ("kernels", "mod_loader", "plan", "runtime")),
]
H100 = dataclasses.replace(hardware.named_gpu("H100"), name="a stand-in H100", cudnn=(9, 19, 0))
A100 = dataclasses.replace(hardware.named_gpu("A100"), name="a stand-in A100", cudnn=(9, 19, 0))


def compile_native(name, sources, *flags):
    """Builds once for each state of the sources, however many processes ask."""
    inputs = sorted([*ROOT.glob("xla_ffi/**/*.[ch]*"), *ROOT.glob("tests/native/*.*")])
    digest = hashlib.sha256(jax.__version__.encode() + b"".join(p.read_bytes() for p in inputs))
    output = ROOT / "build" / "tests" / f"{digest.hexdigest()[:16]}-{name}"
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(output.parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            compiler = [COMPILER, "-std=c++17", "-O2", "-I.", *flags]
            includes = ["-isystem", jax.ffi.include_dir()]
            subprocess.run([*compiler, *includes, *sources, "-o", output], cwd=ROOT, check=True)
    return output


@functools.cache
def library():
    path = compile_native("stand_in.so", SOURCES, "-shared", "-fPIC")
    loaded = ctypes.CDLL(path)
    of_mods = [
        COMPILER,
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",  # Or the constants of one function would stand for all.
        f"-I{ROOT}",
        f"{ROOT}/tests/native/host_mod.cc",
    ]
    loaded.set_mod_compiler(shlex.join(of_mods).encode(), f"{path}-".encode())
    loaded.describe_plans.restype = loaded.describe_own_launches.restype = ctypes.c_char_p
    loaded.set_build_digest(_native.build_digest().encode())
    for name in _native.handlers():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")
    return loaded


def plans():
    """The problems that cuDNN has run since the stand-in was entered."""
    return library().describe_plans().decode().splitlines()


def own_launches():
    """Each line begins with a direction, or with "later", and ends with a kernel's name."""
    return library().describe_own_launches().decode().splitlines()


def own_calls():
    return [x for x in own_launches() if not x.startswith("later")]


def launches():
    return library().count_launches() + len(own_calls())


def forget_calls():
    library().clear_plans()
    library().forget_own_launches()


def run_on(gpu):
    """Makes the handlers find this hardware, whatever the program was routed for."""
    major, minor, patch = gpu.cudnn
    mebibytes = 2**14 if gpu.memory_bytes is None else gpu.memory_bytes >> 20
    library().set_hardware(gpu.arch, major * 10000 + minor * 100 + patch, mebibytes)


def _lower_for_cpu(lowering):
    for primitive in primitives.ALL:
        custom_call.register_lowering(primitive, lowering, platform="cpu")


# A part of the key of JAX's caches, so that they need not be cleared.
_routing_for = jax.make_user_context(None)


@contextlib.contextmanager
def routed_for(gpu):
    with mock.patch.object(hardware, "local_gpus", lambda: {gpu.name: gpu}), _routing_for(gpu):
        yield


@contextlib.contextmanager
def active(gpu=H100):
    """Makes the CPU take the fused path, routed as for `gpu`."""
    forget_calls()
    run_on(gpu)
    _lower_for_cpu(primitives.lower_for_gpu)
    try:
        with routed_for(gpu), mock.patch.object(hardware, "cuda_devices", list):
            yield
    finally:
        _lower_for_cpu(primitives.lower_for_others)
