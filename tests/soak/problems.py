"""Random problems over all options, in families that share one compiled program.

A program fixes the shapes and the static options. Each of its problems has values, lengths, ids,
masks, ranges and a traced window of its own.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_fattn._check.case import Case, packing
from jax_fattn._check.serving import ServingCase
from tests.dice import Dice
from tests.hard_inputs import hardened
from tests.server_steps import ServerStep

_MOST_PAIRS, _MOST_ELEMENTS = 2**22, 2**20  # Of the logits, and of an input.
_FP8 = jnp.float8_e4m3fn, jnp.float8_e5m2


class _Dice(Dice):
    def length(self, most):
        """Often at the edge of a tile."""
        edge = 64 * self.pick(1, 2, 3, 4, 8, 16) + self.pick(-1, 0, 0, 1)
        spread = int(np.exp(self.rng.uniform(0, np.log(most))))
        return min(self.pick(edge, spread, self.up_to(most)), most)

    def lengths(self, most, shape):
        drawn = self.rng.integers(0, most + 1, shape)
        return np.choose(self.rng.choice(3, shape, p=(0.7, 0.1, 0.2)), (drawn, 0, most))

    def cut(self, total, parts):
        ends = np.sort(self.rng.integers(0, total + 1, parts))
        ends[-1] = self.pick(ends[-1], total)
        return np.diff(ends, prepend=0).tolist()

    def ids(self, batch, tokens):
        rows = (self.cut(tokens, self.pick(1, 3, 8, 90)) for _ in np.ndindex(batch))
        ids = packing(*rows, tokens=tokens)
        ids = self.pick(ids, ids, ids, ids % 3, ids[:, ::-1], self.rng.permuted(ids, axis=-1))
        return ids.reshape(*batch, tokens)

    def mask(self, shape):
        query, key = np.ogrid[: shape[-2], : shape[-1]]
        block = self.pick(16, 64, 100)
        blocks = self.rng.random((*shape[:-2], *(n // block + 1 for n in shape[-2:]))) < 0.5
        kinds = [
            lambda: self.rng.random(shape) < self.pick(0.02, 0.5, 0.98),
            lambda: key <= query,
            lambda: key < self.lengths(shape[-1], (*shape[:-2], 1, 1)),
            lambda: (key // block == query // block) & ((key <= query) | self.chance(0.5)),
            lambda: blocks[..., query // block, key // block],
        ]
        return np.broadcast_to(self.pick(*kinds)(), shape)


def problem(program, number):
    static, traced = _Dice(program), _Dice(program, number + 1)
    draw = static.pick(*[_training] * 19, *[_server_step] * 5, _fp8)
    case = draw(f"program {program}, problem {number}", static, traced)
    if draw is not _training:
        return case
    case = dataclasses.replace(
        case, traces_scale=static.chance(0.15), trains_alibi=static.chance(0.5)
    )
    # cuDNN's delta comes from the rounded output.
    return case if implementation_of(program) == "cudnn" else hardened(case, program + number)


def implementation_of(program):
    return _Dice(program, 0, 1).pick(*[None] * 3, *["hopper"] * 3, *["cudnn"] * 3, "xla")


def _shapes(name, static):
    while True:
        kv_heads, q_len = static.pick(1, 2, 3), static.length(1500)
        size = static.pick(8, 20, 32, 40, 64, 64, 72, 96, 112, 128, 128, 160, 192, 256, 320)
        case = Case(
            name,
            static.pick((), (1,), (2,), (3,), (2, 2), (19,)),
            (q_len, static.pick(q_len, static.length(4000))),
            (kv_heads * static.pick(1, 1, 2, 4, 7), kv_heads),
            (size, static.pick(*[size] * 8, 16, 64, 128, 256)),
        )
        heads = math.prod(case.batch) * case.heads[0]
        is_small = heads * max(case.lengths) * max(case.sizes) <= _MOST_ELEMENTS
        if is_small and heads * max(case.lengths[0] ** 2, math.prod(case.lengths)) <= _MOST_PAIRS:
            return case


def _training(name, static, traced):
    case = _shapes(name, static)
    layout = static.pick("dense", "dense", "dense", "packed", "ragged")
    batch, (q_len, kv_len) = case.batch, case.lengths
    kv_len = q_len if layout == "packed" else kv_len
    dtype = static.pick(*[jnp.bfloat16] * 3, jnp.float16, jnp.float16, jnp.float32)
    options = {
        "lengths": (q_len, kv_len),
        "dtype": dtype,
        "has_tf32": dtype == jnp.float32 and static.chance(0.7),
        "causal": static.chance(0.5),
        "bottom_right": static.chance(0.3),
        "scale": static.pick(*[None] * 6, 0.02, -0.1),
        "cap": static.pick(None, None, None, None, 4.0),
        "sinks": static.chance(0.2),
        # Reading its mask takes a call for each head size of keys.
        "dropout": 0.25 * (static.chance(0.2) and kv_len <= 8 * case.sizes[1]),
        "residual": static.chance(0.25),
        "reproducible": static.chance(0.2),
        "max_logits": static.chance(0.15),
        "alibi": case.heads[:1] if static.chance(0.12) else None,
    }
    if static.chance(0.3):
        options["traces_window"] = layout != "ragged" and static.chance(0.4)
        dice = traced if options["traces_window"] else static
        options["window"] = dice.pick(0, dice.length(kv_len)), dice.pick(0, dice.length(kv_len))
    if layout == "ragged":
        parts = static.pick(1, 3, 9, 70)
        options |= {"batch": (), "ragged": (traced.cut(q_len, parts), traced.cut(kv_len, parts))}
        return dataclasses.replace(case, **options)

    def shared(*shape):
        return tuple(static.pick(n, n, 1) for n in (*batch, case.heads[0], *shape))

    if layout == "packed":
        options |= {"ids": traced.ids(batch, q_len), "max_segments": static.pick(None, None, 8)}
    elif static.chance(0.12):
        options |= {"ids": traced.ids(batch, q_len), "kv_ids": traced.ids(batch, kv_len)}
    for side, length in (("q_lengths", q_len), ("kv_lengths", kv_len)):
        options[side] = traced.lengths(length, batch) if static.chance(0.25) else None
    if static.chance(0.25):
        options |= {"bias": shared(q_len, kv_len), "bias_dtype": static.pick(None, jnp.float32)}
    if static.chance(0.25):
        options["mask"] = traced.mask(shared(q_len, kv_len))
    if static.chance(0.15):
        run = traced.pick(1, 50, 300)
        bounds = traced.rng.integers(-9, kv_len + 9, (static.pick(1, 2, 4), 2, *batch, q_len))
        options["key_ranges"] = list(map(tuple, bounds[..., np.arange(q_len) // run]))
    if static.chance(0.15):
        rows, columns = options["block_size"] = static.pick((128, 128), (64, 64), (48, 200))
        options["blocks"] = shared(-(-q_len // rows), -(-kv_len // columns))
    return dataclasses.replace(case, **options)


def _server_step(name, static, traced):
    form, kv_heads = static.pick("flat", "flat", "padded", "dense"), static.pick(1, 2, 3)
    size = static.pick(32, 64, 64, 80, 128, 128, 192, 256, 576)
    heads = kv_heads * static.pick(1, 4, 7, 16)
    rows, tokens = static.pick(1, 3, 8, 30), static.pick(1, 1, 4, static.length(200))
    most_keys = min(
        _MOST_PAIRS // (rows * heads * tokens), 2 * _MOST_ELEMENTS // (rows * kv_heads * size)
    )
    keys = static.length(max(min(most_keys, 9000), 2))
    tokens = min(tokens, keys)
    # The first is the longest, so that the shapes stay the same.
    queries = traced.lengths(tokens, rows - 1)
    others = zip(queries, np.maximum(traced.lengths(keys, rows - 1), queries), strict=True)
    traces_window = static.chance(0.15)
    dice = traced if traces_window else static
    return ServerStep(
        name,
        ((tokens, keys), *((int(t), int(s)) for t, s in others)),
        form,
        heads=(heads, kv_heads),
        sizes=(size, 512 if size == 576 else static.pick(size, size, min(size, 128))),
        page_size=static.pick(1, 5, 16, 16, 64, 128),
        dtype=static.pick(jnp.bfloat16, jnp.float16),
        stored=static.pick(*[None] * 6, *_FP8),
        shares_pool=form != "dense" and static.chance(0.8 if size == 576 else 0.1),
        causal=static.chance(0.8),
        window=(dice.length(keys), 0) if traces_window or static.chance(0.25) else None,
        traces_window=traces_window,
        cap=static.pick(None, None, None, 4.0),
        sinks=static.chance(0.25),
        alibi=static.chance(0.15),
        drafts=tokens * (form != "dense" and static.chance(0.2)),
        reproducible=static.chance(0.2),
        has_room=True,
    )


def _fp8(name, static, traced):
    size, lengths = static.pick(64, 128, 128, 96), (static.length(500), static.length(1000) + 64)
    kv_lengths = traced.lengths(lengths[1], 1) | 1 if static.chance(0.2) else None
    options = {"causal": static.chance(0.5), "kv_lengths": kv_lengths}
    return ServingCase(name, (1,), lengths, (4, 2), (size, size), static.pick(*_FP8), **options)
