"""Choices that a test or a tuner makes in the router's place."""

import dataclasses
from typing import Any, TypeVar

import jax

Tiling = TypeVar("Tiling")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Calls that are lowered inside `with use(tuning):` follow it."""

    engine: str | None = None  # On a GPU, this stands for `implementation=None`.
    imitates: str | None = None  # Calls are routed and tiled as for this GPU.
    # Each is a kernel by its name in choose.py, with or without a direction. Or it is "cudnn
    # packing", "owned rows", "stored dS", "repeated heads", "jobs without a mask" or "eight bits".
    without: tuple[str, ...] = ()
    first: str | None = None  # This kernel runs whatever it takes, even where another is faster.
    tilings: tuple[Any, ...] = ()  # Each family takes those of its own type.
    most_cells: int = 4096  # A longer strip of a mask gets wider cells, to keep memory linear.
    bits_over_inputs: float = 1  # So large may the bits of a mask_mod be. Else kernels evaluate it.
    most_pairs: int = 2**30  # A device spells out so many of a mask. cuDNN gets two bytes for each.
    most_ragged_elements: int = 2**31  # cuDNN's ragged offsets have 32 bits.

    def of_type(self, kind: type[Tiling]) -> list[Tiling]:
        return [x for x in self.tilings if isinstance(x, kind)]

    def instead_of(self, chosen: Tiling) -> Tiling:
        return next(iter(self.of_type(type(chosen))), chosen)


use = jax.make_user_context(Tuning())  # It is a part of the key of JAX's caches.


def current() -> Tuning:
    return use.value
