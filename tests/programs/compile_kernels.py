"""Asks for two variants from eight threads, and prints where they came from.

The argument is the path of the native module, which is loaded without JAX to save time.
"""

import concurrent.futures
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import sys


def load_nvrtc():
    """As JAX's CUDA plugin does when it starts, which takes a GPU. $NVRTC names another."""
    package = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    ctypes.CDLL(os.environ.get("NVRTC") or package.locate_file("nvidia/cu13/lib/libnvrtc.so.13"))


if __name__ == "__main__":
    load_nvrtc()
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    spec.loader.exec_module(_native := importlib.util.module_from_spec(spec))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        path = "xla_ffi/kernels/around_cudnn/kernels.cu"
        cubins = pool.map(lambda x: _native.cubin(path, x, ""), ["sm_80", "sm_90"] * 4)
        digests = [hashlib.sha256(cubin).hexdigest() for cubin in cubins]
    print(json.dumps({"counts": _native.count_kernels(), "digests": digests}))
