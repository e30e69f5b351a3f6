"""Has a chosen cuDNN plan for a GPU that is not here."""

import concurrent.futures
import contextlib
import ctypes
import json
import multiprocessing
import os
import pathlib
import re

from jax_fattn import _native
from tests.support.helpers import ROOT
from tests.support.stand_in import compile_native

FOLDER = ROOT / "build" / "cudnn"  # Filled by scripts/fetch-cudnn.
RELEASES = re.findall(r"==(.+)", (ROOT / "tests" / "sweep" / "releases.txt").read_text())

# Multiprocessors; and for each of them, KiB of shared memory for one block, threads and blocks.
GPUS = {
    80: (108, 163, 2048, 32),  # A100
    89: (142, 99, 1536, 24),  # L40S
    90: (132, 227, 2048, 32),  # H100
    100: (148, 227, 2048, 32),  # B200
    103: (148, 227, 2048, 32),  # B300
    107: (148, 227, 2048, 32),  # Rubin, taken to be a B300 with the shared memory below.
    120: (170, 99, 1536, 24),  # RTX 5090
}


def library_of(release):
    return next(FOLDER.glob(f"{release}/nvidia/*/lib/libcudnn.so.9"), None)


def version_of(release):
    return tuple(map(int, release.split(".")[:3]))


class Planner:
    """Plans in another process: one can load only one cuDNN, and some crash while they plan."""

    def __init__(self, release):
        self.release, self._process = release, None

    def close(self):
        if self._process:
            self._process.shutdown()

    def failure(self, problem, arch, compiles=False):
        """Why there is no plan, or None if there is one."""
        if self._process is None:
            self._start()
        try:
            self._process.submit(_plan, problem, arch, compiles).result()
        except concurrent.futures.process.BrokenProcessPool:
            self.close()
            self._process = None
            return "the planner crashed"
        except RuntimeError as error:
            return " ".join(str(error).split())
        return None

    def _start(self):
        flags = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
        driver = compile_native("libcuda.so.1", ["tests/native/absent_driver.cc"], *flags)
        context = multiprocessing.get_context("spawn")
        self._process = concurrent.futures.ProcessPoolExecutor(1, context)
        self._process.submit(_load, self.release, driver).result()


@contextlib.contextmanager
def planning_with(releases):
    """Gives a planner for each release."""
    with contextlib.ExitStack() as stack:
        yield {x: stack.enter_context(contextlib.closing(Planner(x))) for x in releases}


def _load(release, driver):
    import nvidia

    # Attention has no other engines, and the rest of cuDNN would need cuBLAS.
    os.environ["CUDNN_LIB_CONFIG"] = "GRAPH_JIT_ONLY"
    # What is already loaded wins when a library is asked for by name.
    folders = [pathlib.Path(root, "cu13", "lib") for root in nvidia.__path__]
    names = ("libcudart.so.13", "libnvrtc-builtins.so.13.*", "libnvrtc.so.13")
    cuda = [path for name in names for folder in folders for path in folder.glob(name)]
    for path in (driver, *cuda, library_of(release)):
        ctypes.CDLL(path, os.RTLD_GLOBAL)
    major, minor, patch = version_of(release)
    assert _native.cudnn_version() == major * 10000 + minor * 100 + patch


def _plan(problem, arch, compiles):
    return _native.plan_without_device(problem, arch, _properties(arch), compiles)


def _properties(arch):
    multiprocessors, shared_kib, threads, blocks = GPUS[arch]
    return json.dumps(
        {
            "deviceVer": 10 * arch,
            "deviceName": f"sm{arch}",
            "multiProcessorCount": multiprocessors,
            "maxSharedMemoryPerBlockOptin": shared_kib << 10,
            "maxThreadsPerSM": threads,
            "maxCtasPerSM": blocks,
            "oversizedSharedMemoryPerBlock": (327 << 10) * (arch == 107),
            # The same on all of them.
            "warpSize": 32,
            "maxThreadsPerBlock": 1024,
            "maxBlockSize": [1024, 1024, 64],
            "maxGridSize": [2**31 - 1, 65535, 65535],
            "regsPerBlock": 65536,
            "maxRegistersPerSM": 65536,
            "maxSharedMemoryPerBlock": 48 << 10,
            "reservedSharedMemoryPerBlock": 1 << 10,
            "supportCoopLaunch": 1,
            # Required, and only plausible.
            "totalGlobalMem": 80 << 30,
            "memoryBusWidth": 5120,
            "smCountOrigin": 0,
            "l2CacheSize": 50 << 20,
            "smClockRateKHz": 1_900_000,
            "memClockRateKHz": 2_600_000,
            "driverVer": 13000,
            "cudaDeviceId": 0,
            "pciDeviceId": 0,
            "isTccDriver": 0,
        }
    )
