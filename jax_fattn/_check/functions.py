"""The `score_mod` and `mask_mod` of a problem, and their naive meaning on all pairs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

Tables = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Functions:
    """Each takes a dictionary of the tables before the usual arguments."""

    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    # The shape of each trained table, by the names of the problem's sizes: "B", "N", "T" and "S".
    shapes: Mapping[str, tuple[int | str, ...]] = dataclasses.field(default_factory=dict)

    def tables(self, rng: np.random.Generator, sizes: dict[str, int]) -> Tables:
        return {
            name: rng.normal(size=[n if isinstance(n, int) else sizes[n] for n in shape]).astype(
                np.float32
            )
            for name, shape in self.shapes.items()
        }

    def arguments(self, tables: Tables) -> dict[str, Any]:
        given = {"score_mod": self.score, "mask_mod": self.mask}
        tables = {name: jax.numpy.asarray(x) for name, x in tables.items()}
        return {name: functools.partial(x, tables) for name, x in given.items() if x}


def on_all_pairs(function: Callable[..., Any], tables: Tables, *arrays: Any) -> Any:
    """Calls it for each element of arrays that broadcast. It runs on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return _on_all_pairs(function, tables, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def _on_all_pairs(function: Callable[..., Any], tables: Tables, *arrays: Any) -> Any:
    wide = jax.numpy.broadcast_arrays(*arrays)
    flat = jax.vmap(functools.partial(function, tables))(*(x.ravel() for x in wide))
    return flat.reshape(wide[0].shape)
