"""The one generator of random problems, over all shapes and options.

A program fixes the shapes and the static options. Each of its problems has lengths, ids, masks,
ranges and a traced window of its own, so they all share one compilation.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fattn._check.case import Case, packing
from jax_fattn._check.key_lists import KeyLists

Shape = tuple[int, ...]
_MASKS = ("mask", "key_ranges", "blocks", "kv_ids", "traces_window")
_MOST_WRITTEN_PAIRS = 2**24  # A larger mask is given by its shape alone.


@dataclasses.dataclass(frozen=True)
class Scope:
    """What may be drawn. A choice that is listed twice is twice as likely."""

    longest: tuple[int, int] = (300, 300)  # T and S
    batches: tuple[Shape, ...] = ((), (1,), (2,), (3,), (2, 2))
    groups: tuple[int, ...] = (1, 1, 2, 4, 7)
    sizes: tuple[int, ...] = (8, 20, 32, 40, 64, 64, 72, 96, 112, 128, 128, 160, 192, 256)
    dtypes: tuple[Any, ...] = (jnp.bfloat16, jnp.bfloat16, jnp.float16)
    most_pairs: float = 2**22
    most_elements: float = 2**20  # An input has at most so many.
    most_dropout_calls: float = 8  # Reading dropout's mask takes one for each head size of keys.
    option_share: float = 1.0  # It scales the chance of each option.
    is_masked: bool = False  # Programs then take the forms of a mask in turn, and no other score.
    has_lists: bool = False


class Dice:
    def __init__(self, *seeds: int) -> None:
        self.rng = np.random.default_rng(seeds)

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def chance(self, share: float) -> bool:
        return bool(self.rng.random() < share)

    def up_to(self, most: int) -> int:
        return int(self.rng.integers(1, most + 1))

    def length(self, most: int) -> int:
        """It is often at the edge of a tile."""
        edge = 64 * self.pick(3, *(1 << x for x in range((most // 64).bit_length())))
        spread = int(np.exp(self.rng.uniform(0, np.log(most))))
        return int(min(self.pick(edge + self.pick(-1, 0, 0, 1), spread, self.up_to(most)), most))

    def lengths(self, most: int, shape: Any) -> Any:
        drawn = self.rng.integers(0, most + 1, shape)
        return np.choose(self.rng.choice(3, shape, p=(0.7, 0.1, 0.2)), (drawn, 0, most))

    def cut(self, total: int, parts: int) -> Any:
        ends = np.sort(self.rng.integers(0, total + 1, parts))
        ends[-1] = self.pick(ends[-1], total)
        return np.diff(ends, prepend=0).tolist()

    def ids(self, batch: Shape, tokens: int) -> Any:
        rows = (self.cut(tokens, self.pick(1, 3, 8, 90)) for _ in np.ndindex(batch))
        ids = packing(*rows, tokens=tokens)
        ids = self.pick(ids, ids, ids, ids % 3, ids[:, ::-1], self.rng.permuted(ids, axis=-1))
        return ids.reshape(*batch, tokens)

    def mask(self, shape: Shape) -> Any:
        if math.prod(shape) > _MOST_WRITTEN_PAIRS:
            return shape
        query, key = np.ogrid[: shape[-2], : shape[-1]]
        side = self.pick(16, 64, 100, 150)
        blocks = self.rng.integers(0, 4, (*shape[:-2], *(n // side + 1 for n in shape[-2:])))
        blocks = blocks[..., query // side, key // side]
        noise = self.rng.random(shape) < self.pick(0.02, 0.5, 0.98)
        documents = (key // side == query // side) & ((key <= query) | self.chance(0.5))
        padding = key < self.lengths(shape[-1], (*shape[:-2], 1, 1))
        patchy = (blocks == 2) | ((blocks == 3) & noise)
        kinds = noise, key <= query, padding, documents, blocks > 1, patchy
        return np.broadcast_to(self.pick(*kinds), shape)

    def key_range(self, batch: Shape, q_len: int, kv_len: int) -> Any:
        """It is slanted, level or stepped, and may be reversed or leave the row."""
        query, bounds = np.arange(q_len), self.rng.integers(-9, kv_len + 9, (2, *batch, q_len))
        slanted = query - self.up_to(300), query + self.up_to(220) - 20
        stepped = bounds[..., query // self.pick(1, 50, 300, q_len)]
        return tuple(np.broadcast_to(x, bounds.shape[1:]) for x in self.pick(slanted, stepped))


def _shapes(name: str, dice: Dice, scope: Scope) -> Case:
    while True:
        kv_heads, size = dice.pick(1, 2, 3), dice.pick(*scope.sizes)
        q_len, kv_len = map(dice.length, scope.longest)
        case = Case(
            name,
            dice.pick(*scope.batches),
            (q_len, dice.pick(q_len, kv_len)),
            (kv_heads * dice.pick(*scope.groups), kv_heads),
            (size, dice.pick(size, size, size, min(size, 128), dice.pick(*scope.sizes))),
            dice.pick(*scope.dtypes),
        )
        heads, longer = math.prod(case.batch) * case.heads[0], max(case.lengths)
        is_small = heads * longer * max(case.sizes) <= scope.most_elements
        if is_small and heads * longer * q_len <= scope.most_pairs:
            return case


def drawn_case(program: int, scope: Scope = Scope(), problem: int = 0) -> Case:
    static, traced = Dice(program), Dice(program, problem + 1)
    case = _shapes(f"program {program}, problem {problem}", static, scope)
    wanted = _MASKS[program % len(_MASKS)] if scope.is_masked else None
    is_dense = wanted or scope.has_lists
    layout = static.pick("dense", "dense", "dense", "packed", "dense" if is_dense else "ragged")
    batch, (q_len, kv_len) = case.batch, case.lengths
    kv_len = q_len if layout == "packed" else kv_len

    def has(share: float, name: str = "") -> bool:
        return static.chance(share * scope.option_share) or name == wanted

    def shared(*shape: int) -> Shape:
        return tuple(static.pick(n, n, 1) for n in (*batch, case.heads[0], *shape))

    fields: dict[str, Any] = {
        "lengths": (q_len, kv_len),
        "has_tf32": case.dtype == jnp.float32 and static.chance(0.7),
        "causal": static.chance(0.4),
        "bottom_right": static.chance(0.3),
        "sinks": has(0.2),
        "residual": has(0.25),
        "max_logits": has(0.15),
    }
    if not wanted:
        fields |= {
            "scale": static.pick(*[None] * 6, 0.02, -0.1),
            "traces_scale": has(0.15),
            "cap": 4.0 if has(0.2) else None,
            "reproducible": has(0.2),
            "dropout": 0.25 * (has(0.2) and kv_len <= scope.most_dropout_calls * case.sizes[1]),
        }
    if has(0.3, "traces_window"):
        fields["traces_window"] = layout != "ragged" and has(0.4, "traces_window")
        dice = traced if fields["traces_window"] else static
        is_open = static.chance(0.15), static.chance(0.15)
        fields["window"] = tuple(None if x else dice.pick(0, dice.length(kv_len)) for x in is_open)
    if not wanted and has(0.12):
        fields |= {"alibi": case.heads[:1], "trains_alibi": static.chance(0.5)}
    if layout == "ragged":
        parts = static.pick(1, 3, 9, 70)
        ragged = traced.cut(q_len, parts), traced.cut(kv_len, parts)
        return dataclasses.replace(case, **fields, batch=(), ragged=ragged)

    if has(0.12, "kv_ids"):
        fields |= {"ids": traced.ids(batch, q_len), "kv_ids": traced.ids(batch, kv_len)}
    elif layout == "packed":
        fields |= {"ids": traced.ids(batch, q_len), "max_segments": static.pick(None, None, 8)}
    for side, length in (("q_lengths", q_len), ("kv_lengths", kv_len)):
        fields[side] = traced.lengths(length, batch) if has(0.25) else None
    if not wanted and has(0.25):
        fields |= {"bias": shared(q_len, kv_len), "bias_dtype": static.pick(None, jnp.float32)}
    if has(0.25, "mask"):
        fields["mask"] = traced.mask(shared(q_len, kv_len))
    if has(0.15, "key_ranges"):
        count = static.up_to(4)
        fields["key_ranges"] = [traced.key_range(batch, q_len, kv_len) for _ in range(count)]
    if has(0.15, "blocks"):
        sizes = (128, 128), (64, 64), (64, 128), (192, 64), (32, 32), (48, 200), (50, 7), (1, 100)
        rows, columns = fields["block_size"] = static.pick(*sizes)
        fields["blocks"] = shared(-(-q_len // rows), -(-kv_len // columns))
    if scope.has_lists:
        size = static.pick(1, 4, 16, 64, 128, static.up_to(150))
        count = static.up_to(2 * -(-kv_len // size))
        fields["lists"] = KeyLists(count, size, static.chance(0.5), static.chance(0.5))
    return dataclasses.replace(case, **fields)
