"""The FFI targets: their names, their registration, and which of them exports may hold."""

import pathlib
import re

import jax

from jax_fattn._ffi import native

# A stored format, so these never change: see docs/formats.md.
FORWARD_V1, BACKWARD_V1, PAGED_V1 = STORED = "forward_v1", "backward_v1", "paged_v1"
# No export holds these, so they may change in any release.
HOPPER_FORWARD, HOPPER_BACKWARD = "hopper_forward", "hopper_backward"
HOPPER_SERVING, PORTABLE = "hopper_serving", "portable"


def target_name(target: str, is_recordable: bool = False) -> str:
    return f"jax_fattn_{'recordable_' if is_recordable else ''}{target}"


def register_targets() -> None:
    """Starts no backend: JAX keeps these until the CUDA plugin loads."""
    _check_ffi_version()
    jax.ffi.register_ffi_type("jax_fattn_kernels_compiled", native.state_type(), platform="CUDA")
    for name, handler in native.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


def _check_ffi_version() -> None:
    """XLA would refuse handlers from its future later, and take the whole CUDA backend down."""
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    if not header.exists():
        return
    found = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header.read_text())
    if found and (theirs := tuple(map(int, found))) < (ours := native.ffi_version()):
        raise ImportError(
            f"jax_fattn was built for a newer jaxlib: it needs XLA FFI version {ours}, and the "
            f"installed jaxlib has {theirs}. Upgrade JAX, or reinstall jax_fattn with pip's build "
            "isolation on, which builds it for the oldest supported jaxlib."
        )


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for a program that uses jax_fattn.

    The targets that they admit stay loadable in every later release.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target_name(x)) for x in STORED]
