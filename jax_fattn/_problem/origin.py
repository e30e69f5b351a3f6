"""Where in the user's code a call was made."""

import dataclasses
import traceback

_NOT_THE_USER = {"jax_fattn", "jax", "flax", "contextlib", "functools"}


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Compared by identity, so two calls from one line stay apart."""

    file: str | None
    line: int | None


def caller() -> Origin:
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USER:
            return Origin(frame.f_code.co_filename, line)
    return Origin(None, None)
