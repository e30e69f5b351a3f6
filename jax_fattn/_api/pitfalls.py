"""Warns of arguments that are valid, and unlikely to mean what their writer meant."""

from typing import Any

import numpy as np

from jax_fattn._problem.errors import warn_of_argument


def check_window(left: Any, right: Any) -> None:
    """A side of `None` shows that the writer knows our way to leave one open."""
    if left is None or right is None:
        return
    known = [side for side in (left, right) if isinstance(side, int)]
    is_empty = len(known) == 2 and sum(known) < 0
    if is_empty or -1 in known:
        shown = ", ".join(str(x) if isinstance(x, int) else "traced" for x in (left, right))
        effect = "hides every key, and gives zeros" if is_empty else "hides a query's own key"
        warn_of_argument(
            f"local_window_size=({shown}) {effect}. To leave a side open, as -1 does in "
            "FlashAttention, pass None for it."
        )


def check_paged_lengths(lengths: np.ndarray, pages: Any, page_size: Any) -> None:
    if isinstance(room := pages * page_size, int) and lengths.size and lengths.max() > room:
        warn_of_argument(
            f"key_value_seq_lengths has {lengths.max()}, but a row of page_table holds {room} keys "
            f"({pages} pages of {page_size}), so it is clamped to that. Give page_table more "
            "columns, or pass shorter lengths."
        )


def check_per_query(name: str, shape: tuple[int, ...], queries_shape: tuple[int, ...]) -> None:
    batch = queries_shape[:-1]
    if shape == batch == queries_shape[1:] and any(n != 1 for n in batch):
        warn_of_argument(
            f"{name} has shape {shape}, which is read as one value for each query, though it is "
            f"also the batch's shape. If it has one for each row, add an axis: x[..., None]. If "
            "not, pass x[None]."
        )


def missing_axes(shape: tuple[int, ...], logits_shape: tuple[int, ...]) -> str | None:
    """The index that fits an array of [*batch, queries, keys] or [*batch, keys], if it is one."""
    batch, (queries, keys) = logits_shape[:-3], logits_shape[-2:]
    if all(n == 1 for n in batch) or shape[: len(batch)] != batch:
        return None
    rest = shape[len(batch) :]
    if rest == (keys,):
        return "[..., None, None, :]"
    fits = len(rest) == 2 and rest[0] in (1, queries) and rest[1] in (1, keys)
    return "[..., None, :, :]" if fits else None


def check_broadcast(name: str, shape: tuple[int, ...], logits_shape: tuple[int, ...]) -> None:
    """Checks a bias or mask that does broadcast to the logits."""
    if index := missing_axes(shape, logits_shape):
        axes = ["batch"] * (len(logits_shape) - 3) + ["heads", "queries", "keys"]
        read_as = ", ".join(axes[-len(shape) :])
        leading = "None, " * (len(logits_shape) - len(shape))
        warn_of_argument(
            f"{name} has shape {shape}, which is read as [{read_as}], though it also begins like "
            f"the batch, {logits_shape[:-3]}. If it has one entry for each row of the batch, pass "
            f"{name}{index}. If not, pass {name}[{leading}...]."
        )
