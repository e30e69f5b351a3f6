"""The package's own error, and its warnings, which point at the user's line."""

import warnings

from jax_fattn._problem.origin import Origin, caller, user_frame


class UnsupportedError(ValueError):
    """No engine that `implementation` allows can run this call here."""


class FallbackWarning(UserWarning):
    """A call on a CUDA device left the fused path for blockwise XLA."""


_reasons_given: set[str] = set()


def warn_once(reason: str, message: str, origin: Origin | None) -> None:
    """Emits a `FallbackWarning` the first time that a process meets `reason`."""
    if reason not in _reasons_given:
        _warn_at(origin or caller(), FallbackWarning(message))
        _reasons_given.add(reason)


def warn_of_argument(message: str) -> None:
    """A `UserWarning`, which Python shows once for each line of the user's."""
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {}) if frame else None
    _warn_at(caller(), UserWarning(message), registry)


def _warn_at(origin: Origin, warning: Warning, registry: dict | None = None) -> None:
    file, module = origin.file or "<unknown>", origin.module or "<unknown>"
    warnings.warn_explicit(warning, type(warning), file, origin.line or 0, module, registry)
