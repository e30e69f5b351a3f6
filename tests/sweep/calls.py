"""Seeded random calls of every entry point, as shapes alone, so that they may be of any size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jax_fattn
from tests.dice import Dice

Shape = jax.ShapeDtypeStruct
FP8 = ("float8_e4m3fn", "float8_e5m2")


@dataclasses.dataclass(frozen=True)
class Call:
    entry: str  # The name of a function of jax_fattn.
    arrays: dict[str, Shape]
    options: dict[str, Any]
    trained: tuple[str, ...] = ()  # The arrays that get a gradient.

    def __str__(self):
        arrays = [f"{name}={x.dtype}{list(x.shape)}" for name, x in self.arrays.items()]
        options = [f"{name}={x!r}" for name, x in self.options.items()]
        return f"{self.entry}({', '.join(arrays + options)}), training {list(self.trained)}"

    def jaxpr(self):
        def run(arrays):
            def of(trained):
                return getattr(jax_fattn, self.entry)(**arrays | trained, **self.options)

            if not self.trained:
                return of({})
            results, pullback = jax.vjp(of, {name: arrays[name] for name in self.trained})
            return pullback(results)

        return jax.make_jaxpr(run)(self.arrays).jaxpr


class _Dice(Dice):
    def length(self):
        odd = self.up_to(self.pick(16, 300, 5000))
        return self.pick(1, 2, 64, 128, 256, 1024, 4096, 32768, odd, odd, odd, odd)

    def head_size(self):
        odd = self.pick(8 * self.up_to(16), 8 * self.up_to(32), self.up_to(256), self.up_to(576))
        return self.pick(self.pick(64, 128), self.pick(32, 64, 128, 192, 256, 512), odd)

    def head_sizes(self):
        size = self.head_size()
        named = self.pick((192, 128), (192, 128), (160, 128), (256, 128), (128, 256), (576, 512))
        return self.pick(*[(size, size)] * 4, *[(size, self.head_size())] * 2, named)


def random_call(seed):
    dice = _Dice(seed)
    kind = dice.pick(
        *["dense"] * 5, "packed", "packed", "ragged", "ragged", "paged", "paged", "FP8"
    )
    q_len = dice.pick(1, 1 + dice.up_to(7), *[dice.length()] * (2 if kind == "paged" else 6))
    kv_len = q_len if kind == "packed" or dice.chance(0.3) else dice.length()
    kv_heads = dice.pick(1, 1, 2, 3, 8)
    q_heads = kv_heads * dice.pick(1, 1, 1, 1, 2, 4, 5, 8, 32, 128)
    qk_dim, v_dim = dice.head_sizes()
    dtype = dice.pick("bfloat16", "bfloat16", "float16")
    # Most real calls have few options, and cuDNN has kernels of their own for those.
    share = dice.pick(0.05, 0.2, 0.45)
    if kind == "FP8":
        dtype, share = dice.pick(*FP8), share / 4
        qk_dim, v_dim = dice.pick((64, 64), (128, 128), (128, 128), (qk_dim, v_dim))
    batch = dice.pick((1,), (1,), (2,), (5,), (64,), (2, 3))
    if kind in ("ragged", "paged"):
        batch = () if kind == "ragged" else batch[:1]

    query = Shape((*batch, q_len, q_heads, qk_dim), dtype)
    key, value = (Shape((*batch, kv_len, kv_heads, size), dtype) for size in (qk_dim, v_dim))
    arrays, options = _shared_arguments(dice, share, q_heads)
    if kind == "paged":
        arrays = _paged_arrays(dice, query, key, value) | arrays
        return Call("paged_attention", arrays, options)

    arrays = {"query": query, "key": key, "value": value} | arrays
    if dice.chance(0.3):
        options["causal_alignment"] = "bottom_right"
    if dice.chance(share):
        arrays["dropout_rng"] = jax.eval_shape(jax.random.key, 0)
        options["dropout_rate"] = 0.1
    if dice.chance(share):
        options["reproducible"] = True
    trained = ("query",) if kind != "FP8" and dice.chance(0.75) else ()
    if kind == "ragged":
        bounds = Shape((1 + dice.pick(1, 3, 40, 1000),), jnp.int32)
        arrays |= {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        return Call("ragged_attention", arrays, options, trained)

    def like_logits(dtype):
        rows = [dice.pick(n, 1) for n in (*batch, q_heads)]
        return Shape((*rows, dice.pick(q_len, q_len, 1), dice.pick(*[kv_len] * 7, 1)), dtype)

    for name in ("query_seq_lengths", "key_value_seq_lengths"):
        if dice.chance(share):
            arrays[name] = Shape(batch, jnp.int32)
    if dice.chance(1.6 * share):
        arrays["bias"] = like_logits(dice.pick(dtype if kind != "FP8" else "bfloat16", "float32"))
        trained += ("bias",) if trained and dice.chance(0.6) else ()
    if dice.chance(share):
        arrays["mask"] = like_logits(bool)
    if kind == "packed":
        arrays["segment_ids"] = Shape((*batch, q_len), jnp.int32)
        options |= {"max_segments": dice.pick(1, 7)} if dice.chance(0.3) else {}
    if kind == "FP8":
        options["descale"] = (1.0, 1.0, 1.0)
    return Call("attention", arrays, options, trained)


def _shared_arguments(dice, share, q_heads):
    arrays, options = {}, {"is_causal": dice.chance(0.5)}
    if dice.chance(share):
        options["local_window_size"] = tuple(dice.pick(None, 0, dice.length()) for _ in range(2))
    if dice.chance(share):
        options["logits_soft_cap"] = 30.0
    if dice.chance(share / 2):
        arrays["sinks"] = Shape((q_heads,), jnp.float32)
    if dice.chance(share / 2):
        options["return_residual"] = True
    if dice.chance(0.5):
        options["implementation"] = "cudnn"  # Else a Hopper often takes our own backward.
    return arrays, options


def _paged_arrays(dice, query, key, value):
    rows, kv_len = key.shape[:2]
    page_size = dice.pick(1, 2, 8, 16, 16, 48, 64, 128, 256, 1024, dice.up_to(100))
    width = -(-kv_len // page_size)
    pool = (dice.pick(1, rows * width, 10_000), page_size)
    return {
        "query": query,
        "key_pages": Shape(pool + key.shape[2:], key.dtype),
        "value_pages": Shape(pool + value.shape[2:], value.dtype),
        "page_table": Shape((rows, width), jnp.int32),
        "key_value_seq_lengths": Shape((rows,), jnp.int32),
    }
