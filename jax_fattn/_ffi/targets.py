"""The FFI targets: their names, their registration, and which of them exports may hold."""

from typing import Any

import jax

from jax_fattn._ffi import native

# A stored format, so these never change: see docs/internals/formats.md.
FORWARD_V1, BACKWARD_V1, PAGED_V1 = "forward_v1", "backward_v1", "paged_v1"
FORWARD_V2 = "forward_v2"
STORED = FORWARD_V1, BACKWARD_V1, PAGED_V1, FORWARD_V2
# No export holds these, so they may change in any release.
HOPPER_FORWARD, HOPPER_BACKWARD = "hopper_forward", "hopper_backward"
HOPPER_DECODE, HOPPER_DBIAS = "hopper_decode", "hopper_dbias"
PORTABLE, PORTABLE_DECODE = "portable", "portable_decode"
HOPPER_TANGENTS, PORTABLE_TANGENTS = "hopper_tangents", "portable_tangents"
HOPPER_LISTS, MASK_CELLS = "hopper_lists", "mask_cells"
OWN = (
    *(HOPPER_FORWARD, HOPPER_BACKWARD, HOPPER_DECODE, HOPPER_DBIAS, HOPPER_TANGENTS),
    *(PORTABLE, PORTABLE_DECODE, PORTABLE_TANGENTS, HOPPER_LISTS, MASK_CELLS),
)


def target_name(target: str, is_recordable: bool = False) -> str:
    return f"jax_fattn_{'recordable_' if is_recordable else ''}{target}"


def unstaged(name: str) -> str:
    """XLA does not prepare this twin before each run, which would take a microsecond a call."""
    return f"{name}_unstaged"


def versioned(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """A serialized executable keeps its attributes, which another build could misread."""
    is_stored = name in map(target_name, STORED)
    return attributes if is_stored else attributes | {"build": native.build_digest()}


def register_targets() -> None:
    """Starts no backend: JAX keeps these until the CUDA plugin loads."""
    _check_ffi_version()
    jax.ffi.register_ffi_type("jax_fattn_call_site", native.state_type(), platform="CUDA")
    handlers = native.handlers()
    for name in (target_name(x, is_recordable=True) for x in OWN):
        handlers[unstaged(name)] = {x: handlers[name][x] for x in ("instantiate", "execute")}
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


def _check_ffi_version() -> None:
    """The CUDA plugin would refuse the handlers later, and take its whole backend down with them.

    jaxlib's CPU registry has the same range of versions, and answers at once.
    """
    handler = native.handlers()[target_name(FORWARD_V1)]["execute"]
    try:
        jax.ffi.register_ffi_target("jax_fattn_ffi_version", handler, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        ours = ".".join(map(str, native.ffi_version()))
        raise ImportError(
            f"jax_fattn was built for XLA's FFI version {ours}, which jaxlib "
            f"{jax.lib.__version__} does not take. If that jaxlib is newer than this jax_fattn, "
            "upgrade jax_fattn, or else install an earlier JAX. If it is older, upgrade JAX, or "
            "reinstall jax_fattn with pip's build isolation on."
        ) from error


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for a program that uses jax_fattn.

    The targets that they admit stay loadable in every later release.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target_name(x)) for x in STORED]
