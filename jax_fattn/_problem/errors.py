"""The package's own error and warning."""

import warnings


class UnsupportedError(ValueError):
    """The engine that `implementation` names cannot run this call here."""


class FallbackWarning(UserWarning):
    """A call on a CUDA device left the fused path for blockwise XLA."""


_reasons_given: set[str] = set()


def warn_once(reason: str, message: str) -> None:
    """Emits a `FallbackWarning` the first time that a process meets `reason`."""
    if reason not in _reasons_given:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _reasons_given.add(reason)
