"""The GPU and the cuDNN that a call is routed for."""

import dataclasses
import functools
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
    has_nvrtc: bool = True
    memory_bytes: int | None = None

    def __str__(self) -> str:
        if self.arch is None or self.cudnn is None:
            return self.name
        return f"{self.name} (sm{self.arch}) with cuDNN {'.'.join(map(str, self.cudnn))}"


# For a program that may run elsewhere: H100's limits, and the workarounds of every known fault.
ANY_GPU = Hardware("a CUDA GPU that is not yet known", None, None)

NEWEST_TESTED_CUDNN = (9, 29, 0)
_ARCHITECTURES = {"A100": 80, "H100": 90, "H200": 90, "B200": 100, "B300": 103}


def named_gpu(device: Any) -> Hardware:
    """A GPU that need not be here."""
    name = device.upper() if isinstance(device, str) else ""
    if name in _ARCHITECTURES:
        return Hardware(name, _ARCHITECTURES[name], NEWEST_TESTED_CUDNN)
    if found := re.fullmatch(r"SM_?([1-9]\d{1,2})[AF]?", name):
        return Hardware("a GPU", int(found[1]), NEWEST_TESTED_CUDNN)
    raise ValueError(
        f"device must be one of {', '.join(map(repr, _ARCHITECTURES))}, or an architecture such "
        f"as 'sm120', but is {device!r:.60}. None stands for the device that is here."
    )


@functools.cache
def local_gpu() -> Hardware | None:
    """This process's GPU, if it has one. Starts JAX's backends, and with them its cuDNN."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    try:
        version = native.cudnn_version()
    except RuntimeError:
        version = 0
    return Hardware(
        name=device.device_kind,
        arch=major * 10 + minor,
        cudnn=(version // 10000, version // 100 % 100, version % 100),
        has_nvrtc=native.has_nvrtc(),
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit"),
    )
