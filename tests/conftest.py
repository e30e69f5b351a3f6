import os

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from jax_fattn import _errors, _hardware

pytest.register_assert_rewrite("tests.problems")

jax.config.update("jax_num_cpu_devices", 8)
# The library must work for users who forbid this.
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, help="random problems in each of the 16 shards")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))  # One at a time, in one memory pool.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _hardware.local_gpu() is None:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def forget_warnings():
    _errors._reasons_given.clear()


@pytest.fixture(autouse=True)
def default_device(request):
    platform = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(platform)[0]):
        yield


@pytest.fixture
def route(request):
    with request.param.active() as active:
        yield active
