"""File locks by which the processes of a run share one GPU.

Compiling cannot be kept off the GPU: XLA autotunes, and cuDNN, FlashAttention-4 and FlexAttention
compile inside their first launch. Were all that done under a shared lock, each timing would wait
for the slowest compiler with the other cores idle. So the holder of the lock suspends the other
processes instead, for just as long as it times.
"""

import contextlib
import fcntl
import itertools
import os
import pathlib
import signal
import time
from collections.abc import Iterator
from typing import IO


def _try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class GpuLock:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._timing = folder / "timing.lock"
        self._held_until_exit: list[IO[str]] = []

    def join(self) -> None:
        """Declares that this process may use the GPU from now on."""
        with self._timing.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._held_until_exit.append((self._folder / f"{os.getpid()}.member").open("a"))
            fcntl.flock(self._held_until_exit[-1], fcntl.LOCK_EX)

    def reserve_memory(self, shares: int) -> None:
        """Waits for one of `shares` places. It is kept until exit, as JAX keeps its memory."""
        for share in itertools.cycle(range(shares)):
            place = (self._folder / f"memory{share}.lock").open("a")
            if _try_to_lock(place):
                self._held_until_exit.append(place)
                return
            place.close()
            time.sleep(0.02)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Nothing inside may compile, since a suspended process may hold a compiler's cache."""
        with self._timing.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._timing.write_text(str(os.getpid()))
            try:
                self._signal_others(signal.SIGSTOP)
                yield
            finally:
                self._signal_others(signal.SIGCONT)
                self._timing.write_text("")

    def holder(self) -> int | None:
        """The process being timed. If one died at it, this wakes those that it had suspended."""
        with self._timing.open("a") as lock:
            is_free = _try_to_lock(lock)
            pid = self._timing.read_text()
            if is_free and pid:
                self._signal_others(signal.SIGCONT)
                self._timing.write_text("")
            return int(pid) if pid and not is_free else None

    def _signal_others(self, number: signal.Signals) -> None:
        for path in self._folder.glob("*.member"):
            with path.open() as member, contextlib.suppress(ProcessLookupError):
                # A member holds its file for life, so a reused process id is never signalled.
                if int(path.stem) != os.getpid() and not _try_to_lock(member):
                    os.kill(int(path.stem), number)
