"""The GPU and the cuDNN that a call is routed for."""

import dataclasses
import functools
import os
import re
from typing import Any

import jax

from jax_fattn._ffi import native

Version = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Hardware:
    """`None` stands for any architecture, or any version."""

    name: str
    arch: int | None  # 90 for sm90.
    cudnn: Version | None
    fault: str | None = None  # Why no kernel can be compiled or loaded, and the remedy.
    memory_bytes: int | None = None
    cuda: int = 13  # The major release that JAX's packages are for.
    multiprocessors: int = 132  # An unknown GPU is taken for an H100.
    shared_bytes: int = 99 << 10  # A block may have so much. Every GPU from sm80 on gives this.
    ptx: int | None = None  # A test that passes its GPU off as another runs code for this.

    def __str__(self) -> str:
        if self.arch is None or self.cudnn is None:
            return self.name
        cudnn = f"cuDNN {'.'.join(map(str, self.cudnn))}" if any(self.cudnn) else "no cuDNN"
        return f"{self.name} (sm{self.arch}) with {cudnn}"


# A program that may run elsewhere gets an H100's limits, and every known fault's workaround.
ANY_GPU = Hardware("a CUDA GPU that is not yet known", None, None)

NEWEST_TESTED_CUDNN = (9, 29, 0)
_OLDEST_NVRTC = 12060  # This is how CUDA writes 12.6, which JAX asks of ptxas too.
# The architecture and the multiprocessors of each.
_NAMED_GPUS = {
    "A100": (80, 108),
    "A10G": (86, 80),
    "L4": (89, 58),
    "L40S": (89, 142),
    "RTX 4090": (89, 128),
    "H100": (90, 132),
    "H200": (90, 132),
    "GH200": (90, 132),
    "B200": (100, 148),
    "GB200": (100, 152),
    "B300": (103, 148),
    "RTX 5090": (120, 170),
}
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # The others have the least.


def named_gpu(device: Any) -> Hardware:
    """A GPU that need not be here."""
    name = device.upper() if isinstance(device, str) else ""
    if found := re.fullmatch(r"SM_?([1-9]\d{1,2})[AF]?", name):
        counts = (count for arch, count in _NAMED_GPUS.values() if arch == int(found[1]))
        return _described("a GPU", int(found[1]), next(counts, ANY_GPU.multiprocessors))
    if name in _NAMED_GPUS:
        return _described(name, *_NAMED_GPUS[name])
    raise ValueError(
        f"device must be one of {', '.join(map(repr, _NAMED_GPUS))}, or an architecture such "
        f"as 'sm120', but is {device!r:.60}. None stands for the device that is here."
    )


def _described(name: str, arch: int, multiprocessors: int) -> Hardware:
    room = _SHARED_KIB[arch] << 10 if arch in _SHARED_KIB else ANY_GPU.shared_bytes
    return Hardware(
        name, arch, NEWEST_TESTED_CUDNN, multiprocessors=multiprocessors, shared_bytes=room
    )


def local_gpu(kind: str | None = None) -> Hardware | None:
    """This process's GPU of that `device_kind`, or else its first, if it has any."""
    gpus = local_gpus()
    return gpus[kind] if kind in gpus else next(iter(gpus.values()), None)


@functools.cache
def local_gpus() -> dict[str, Hardware]:
    """The GPUs by `device_kind`. Starts JAX's backends, and with them its cuDNN."""
    return {device.device_kind: _hardware_of(device) for device in cuda_devices()}


def cuda_devices() -> list[Any]:
    """The GPUs of this process."""
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def _hardware_of(device: Any) -> Hardware:
    major, minor = map(int, device.compute_capability.split("."))
    arch, cuda = major * 10 + minor, int(device.client.platform_version.split()[-1]) // 1000
    multiprocessors, shared_bytes = native.device_size(device.local_hardware_id)
    real = Hardware(
        name=device.device_kind,
        arch=arch,
        cudnn=usable_cudnn(),
        fault=toolchain_fault(arch, cuda),
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit"),
        cuda=cuda,
        multiprocessors=multiprocessors,
        shared_bytes=shared_bytes,
    )
    return imitating(real, other) if (other := os.environ.get("JAX_FATTN_IMITATE")) else real


def imitating(real: Hardware, name: str) -> Hardware:
    """Calls are then routed and tiled as for the named GPU, and our kernels use an A100's code.

    The name of an architecture keeps the real count of multiprocessors.
    """
    other = named_gpu(name)
    if other.shared_bytes > real.shared_bytes or other.arch == 90:
        raise ValueError(
            f"JAX_FATTN_IMITATE={name} must name a GPU that is no Hopper, and has no more shared "
            f"memory than {real.name}. Try A100 or L4."
        )
    return dataclasses.replace(
        real,
        name=f"{real.name} as {name}",
        arch=other.arch,
        multiprocessors=(other if other.name in _NAMED_GPUS else real).multiprocessors,
        shared_bytes=other.shared_bytes,
        ptx=80,
    )


def usable_cudnn() -> Version:
    """Zeros if there is none that the driver runs."""
    try:
        fits = native.cudnn_cuda_version() // 1000 <= native.driver_version() // 1000
        version = native.cudnn_version() if fits else 0
    except RuntimeError:
        version = 0
    return version // 10000, version // 100 % 100, version % 100


def toolchain_fault(arch: int, cuda: int) -> str | None:
    """Our kernels and cuDNN's are both compiled by NVRTC."""
    if arch < 80:  # No toolchain would help.
        return None
    if (driver := native.driver_version()) < 1000 * cuda:
        return (
            f"the NVIDIA driver runs up to CUDA {_dotted(driver)}, and JAX's packages are for CUDA "
            f"{cuda}. Upgrade the driver: CUDA 12 needs 525, and CUDA 13 needs 580."
        )
    install = "pip install -U nvidia-cuda-nvrtc" + ("-cu12" if cuda == 12 else "")
    try:
        nvrtc = native.nvrtc_version()
    except RuntimeError:
        return f"NVRTC, which compiles the kernels, is missing. Install it: {install}."
    if nvrtc < _OLDEST_NVRTC:
        needed = _dotted(_OLDEST_NVRTC)
        return f"NVRTC {_dotted(nvrtc)} is older than {needed}. Upgrade it: {install}."
    if arch not in native.nvrtc_architectures():
        return (
            f"NVRTC {_dotted(nvrtc)} cannot compile for sm{arch}. Upgrade it: {install}. The "
            "newest GPUs need CUDA 13."
        )
    return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
