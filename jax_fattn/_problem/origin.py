"""Where in the user's code a call was made."""

import dataclasses
import itertools
import sys
from types import FrameType

_NOT_THE_USER = {"jax_fattn", "jax", "flax", "contextlib", "functools"}


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Compared by identity, so two calls from one line stay apart."""

    file: str | None
    line: int | None
    module: str | None = None
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame = frame.f_back
    return frame


def caller() -> Origin:
    if (frame := user_frame()) is None:
        return Origin(None, None)
    return Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))
