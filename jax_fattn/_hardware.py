"""The GPU and the cuDNN that a call is routed for."""

import dataclasses
import functools

import jax

from jax_fattn import _native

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


@functools.cache
def local_gpu() -> Hardware | None:
    """This process's GPU, if it has one. Starts JAX's backends, and with them its cuDNN."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    try:
        version = _native.cudnn_version()
    except RuntimeError:
        version = 0
    return Hardware(
        name=device.device_kind,
        arch=major * 10 + minor,
        cudnn=(version // 10000, version // 100 % 100, version % 100),
        has_nvrtc=_native.has_nvrtc(),
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit"),
    )
