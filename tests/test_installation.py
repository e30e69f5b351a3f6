import pytest

from jax_fattn import _native
from jax_fattn._ffi import targets
from tests.helpers import run_python


def test_a_build_for_a_newer_jaxlib_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "ffi_version", lambda: (0, 999))
    with pytest.raises(ImportError, match="built for a newer jaxlib"):
        targets.register_targets()


def test_the_self_check_without_a_gpu():
    assert "OK:" in run_python("-m", "jax_fattn", JAX_PLATFORMS="cpu")


@pytest.mark.gpu
def test_the_self_check_on_a_gpu():
    printed = run_python("-m", "jax_fattn")
    assert all(word in printed for word in ("plan: backward", "libcudnn.so", "libnvrtc.so", "OK:"))
