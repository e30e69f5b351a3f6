"""Asks for two variants from eight threads, and prints where they came from."""

import concurrent.futures
import ctypes
import hashlib
import importlib.metadata
import json

from jax_fattn import _native


def load_nvrtc():
    """As JAX's CUDA plugin does when it starts, which takes a GPU."""
    package = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    ctypes.CDLL(str(package.locate_file("nvidia/cu13/lib/libnvrtc.so.13")))


if __name__ == "__main__":
    load_nvrtc()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        cubins = pool.map(_native.cubin, map(_native.variant_around_cudnn, [80, 90] * 4))
        digests = [hashlib.sha256(cubin).hexdigest() for cubin in cubins]
    print(json.dumps({"counts": _native.count_kernels(), "digests": digests}))
