import os

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
if not os.path.exists("/dev/nvidiactl"):
    # The programs are small, and optimising their machine code takes ten times as long as the rest.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    )

import jax
import pytest

from jax_fattn._engines import tuning
from jax_fattn._ffi import hardware
from jax_fattn._problem import errors

pytest.register_assert_rewrite("tests.support.problems", "tests.support.derivative_checks")

jax.config.update("jax_num_cpu_devices", 8)
# The library must work for users who forbid this.
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, help="random problems in each of the 16 shards")
    parser.addoption("--sample", action="store_true", help="few parameters of each test")
    parser.addoption("--large", action="store_true", help="the tests that need most of a GPU")


def pytest_configure(config):
    if config.getoption("large"):
        # A pool that grows on demand is soon in pieces that are too small for these tests.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"


def sample(items):
    """The first parameters of each test on each route, and the pairwise mixes of options."""
    firsts = {}
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if item.originalname == "test_case" and "mix" in item.name:
            firsts[item] = item
        # Each kind of mesh is another part of JAX.
        firsts.setdefault((item.function, params.get("route"), str(params.get("kind"))), item)
    return set(firsts.values())


def with_routes_together(items):
    """Tests that differ only in their route then follow each other, and share a reference."""
    alike = {}
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        others = (id(x) for name, x in params.items() if name != "route")
        alike.setdefault((item.function, *others), []).append(item)
    return [item for group in alike.values() for item in group]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    others = {x for x in items if bool(x.get_closest_marker("large")) != config.getoption("large")}
    config.hook.pytest_deselected(items=list(others))
    items[:] = with_routes_together(x for x in items if x not in others)
    sampled = sample(items)
    if config.getoption("sample"):
        items[:] = [item for item in items if item in sampled]
    # Each test has a place on each route of a GPU, and one on the last of its other routes.
    quick = {
        item if item.get_closest_marker("gpu") else item.function: item
        for item in items
        if item in sampled and not item.get_closest_marker("slow")
    }
    for item in quick.values():
        item.add_marker(pytest.mark.quick)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and hardware.local_gpu() is None:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def forget_warnings():
    errors._reasons_given.clear()


@pytest.fixture(autouse=True)
def default_device(request):
    platform = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(platform)[0]):
        yield


@pytest.fixture
def route(request):
    with request.param.on_this_gpu().active() as active:
        yield active


@pytest.fixture
def kernels_of_long_rows():
    """Small problems then reach the kernels that large ones do."""
    with tuning.use(tuning.Tuning(without=("short", "owned rows"))):
        yield


@pytest.fixture
def allow_rank_promotion():
    """flax needs it."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True, scope="module")
def forget_programs():
    """JAX would keep thousands of them, which is most of a worker's memory."""
    yield
    jax.clear_caches()
