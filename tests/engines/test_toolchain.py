"""A driver, NVRTC or cuDNN that will not do gives one warning, which names the remedy."""

import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_fattn
from jax_fattn import _native
from jax_fattn._ffi import hardware
from tests.support import stand_in
from tests.support.helpers import assert_close, normal, run_python, with_gradients

WORKING = {
    "driver_version": 12020,
    "nvrtc_version": 12090,
    "nvrtc_architectures": [80, 90, 100],
    "cudnn_version": 91900,
    "cudnn_cuda_version": 12090,
}
MISSING = RuntimeError("cannot load it")


def gpu_with(arch, cuda, **changes):
    fakes = {name: mock.Mock(side_effect=[x] * 9) for name, x in (WORKING | changes).items()}
    with mock.patch.multiple(_native, **fakes):
        fault = hardware.toolchain_fault(arch, cuda)
        return hardware.Hardware("a GPU", arch, hardware.usable_cudnn(), fault, cuda=cuda)


def train(dtype, implementation=None):
    """With options whose own limits an old cuDNN would meet too."""

    def attend(x):
        options = {"logits_soft_cap": 9.0, "segment_ids": jnp.arange(40) // 15}
        return jax_fattn.attention(x, x, x, **options, implementation=implementation)

    return jax.jit(with_gradients(attend))(*normal((1, 40, 2, 64), dtype=dtype))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        (gpu_with(90, 13), "runs up to CUDA 12.2.*Upgrade the driver"),
        (gpu_with(90, 12, driver_version=11080), "runs up to CUDA 11.8.*Upgrade the driver"),
        (gpu_with(90, 12, nvrtc_version=MISSING), "missing.*-U nvidia-cuda-nvrtc-cu12[.]"),
        (
            gpu_with(90, 13, driver_version=13000, nvrtc_version=MISSING),
            "missing.*-U nvidia-cuda-nvrtc[.]",
        ),
        (
            gpu_with(80, 12, nvrtc_version=12040),
            "12.4 is older than 12.6.*-U nvidia-cuda-nvrtc-cu12",
        ),
        (gpu_with(120, 12), "12.9 cannot compile for sm120.*pip install -U"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_without_a_toolchain_xla_runs_after_one_warning(gpu, words, dtype):
    with stand_in.active(gpu), jax.default_matmul_precision("highest"):
        with pytest.warns(jax_fattn.FallbackWarning, match=words) as caught:
            results = train(dtype)
        assert len(caught) == 1 and stand_in.launches() == 0
        assert_close(results, train(dtype, "xla"))
        with pytest.raises(jax_fattn.UnsupportedError, match=words.split(".*")[-1]):
            train(dtype, "cudnn")


@pytest.mark.parametrize(
    "changes",
    [{"cudnn_version": MISSING}, {"cudnn_version": 91002}, {"cudnn_cuda_version": 13000}],
    ids=str,
)
@pytest.mark.parametrize("arch", [90, 100])
def test_without_cudnn_our_kernels_run_with_no_warning(arch, changes):
    with stand_in.active(gpu_with(arch, 12, **changes)), warnings.catch_warnings(action="error"):
        with pytest.raises(jax_fattn.UnsupportedError, match=r"pip install -U nvidia-cudnn-cu12\."):
            train(jnp.bfloat16, "cudnn")
        assert_close(train(jnp.bfloat16), train(jnp.bfloat16, "xla"))
        assert len(stand_in.own_calls()) == 2


def test_a_driver_of_an_earlier_minor_release_will_do():
    assert gpu_with(90, 12) == hardware.Hardware("a GPU", 90, (9, 19, 0), cuda=12)


@pytest.mark.parametrize(
    ("driver", "loaded", "chosen"),
    [(12020, [13, 12], "12"), (13000, [12, 13], "13"), (13000, [12], "12"), (12080, [13], "none")],
)
def test_the_newest_nvrtc_that_is_loaded_and_fits_the_driver(driver, loaded, chosen):
    def library(name, version):
        flags = "-shared", "-fPIC", f"-Wl,-soname,{name}", f"-DVERSION={version}"
        source = ["tests/native/versions_only.cc"]
        return stand_in.compile_native(f"{version}-{name}", source, *flags)

    nvrtcs = [library(f"libnvrtc.so.{major}", 1000 * major) for major in loaded]
    program = """
import ctypes, sys
from jax_fattn import _native
libraries = list(map(ctypes.CDLL, sys.argv[1:]))
try:
    print(_native.nvrtc_version() // 1000)
except RuntimeError as error:
    print("none" if "cuda12" in str(error) else error)
"""
    assert run_python("-c", program, library("libcuda.so.1", driver), *nvrtcs).strip() == chosen
