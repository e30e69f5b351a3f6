"""Calls that the 8-bit kernels take, inputs that are hard for them, and their errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn

# Each has the dtype of its inputs, its keywords, and its bound as a share of the output's norm.
DESCALE = (0.5, 2.0, 4.0)
MODES = {
    "int8": (jnp.bfloat16, {"quantization": "int8"}, 0.025),
    "int8_fp8": (jnp.bfloat16, {"quantization": "int8_fp8"}, 0.05),
    "e4m3": (jnp.float8_e4m3fn, {"descale": DESCALE}, 0.05),
    "int8 of float16": (jnp.float16, {"quantization": "int8"}, 0.025),
    "int8_fp8 of float16": (jnp.float16, {"quantization": "int8_fp8"}, 0.05),
    "e5m2": (jnp.float8_e5m2, {"descale": DESCALE}, 0.1),
}
USUAL_MODES = ("int8", "int8_fp8", "e4m3")


def draw(batch, lengths, heads, size):
    rng, (queries, keys) = np.random.default_rng(0), lengths
    shapes = [(batch, queries, heads[0], size), *[(batch, keys, heads[1], size)] * 2]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _sharp(query, key, value):
    query *= 3


def _outliers(query, key, value):
    query[..., ::32] *= 3
    key[..., ::32] *= 3
    value[..., 5::32] *= 30


def _one_large_channel(query, key, value):
    query[..., 0] = key[..., 0] = 48


def _outliers_of(side):
    """The other side is as small there, so the logits stay as they were."""

    def add(*arrays):
        arrays[side][..., ::32] *= 20
        arrays[1 - side][..., ::32] /= 20

    return add


def _short_sinks(query, key, value):
    _offsets(query, key, value)
    key[:, :2] /= 30


def _offsets(query, key, value):
    rng = np.random.default_rng(1)
    key += 6 * rng.standard_normal(key.shape[-2:], np.float32)
    value += 3 * rng.standard_normal(value.shape[-2:], np.float32)


def _sink(place, lead):
    """It has no value, so the output is all made of the weights that it might flush."""

    def add(query, key, value):
        index = int(place * (key.shape[1] - 1))
        query[..., 0], key[..., 0] = 8, 0
        key[:, index, :, 0] = (np.log(key.shape[1]) + lead) * key.shape[-1] ** 0.5 / 8
        value += 1
        value[:, index] = 0

    return add


def _everything(*arrays):
    _outliers(*arrays)
    _offsets(*arrays)


def _uneven_values(query, key, value):
    value *= np.float32(2) ** np.random.default_rng(1).integers(-8, 4, (*value.shape[:-1], 1))


# Each changes normal inputs in place.
HARDSHIPS = {
    "none": lambda *_: None,
    "sharp rows": _sharp,
    "outlying channels": _outliers,
    "outlying channels of queries": _outliers_of(0),
    "outlying channels of keys": _outliers_of(1),
    "one large channel": _one_large_channel,
    "offsets": _offsets,
    "offsets, and two short keys": _short_sinks,
    "outliers and offsets": _everything,
    "a first sink": _sink(0, 1),
    "a heavy sink in the middle": _sink(0.5, 4),
    "a last sink": _sink(1, 1),
    "uneven values": _uneven_values,
}


def stored(mode, arrays):
    """They come in the mode's dtype, and mean about what they did."""
    dtype, keywords, _ = MODES[mode]
    factors = keywords.get("descale", (1, 1, 1))
    return [(x / factor).astype(dtype) for x, factor in zip(arrays, factors, strict=True)]


def attend(mode, arrays, **options):
    """Gives the output and the residual."""
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    keywords = MODES[mode][1] | options | {"return_residual": True}
    call = jax.jit(lambda arrays, traced: jax_fattn.attention(*arrays, **keywords | traced))
    return [np.float32(x) for x in call(arrays, traced)]


def exactly(mode, arrays, **options):
    factors = options.pop("descale", MODES[mode][1].get("descale", (1, 1, 1)))
    real = [np.float32(x) * factor for x, factor in zip(arrays, factors, strict=True)]
    call = functools.partial(jax_fattn.attention, return_residual=True, implementation="xla")
    with jax.default_device(jax.devices("cpu")[0]):
        return [np.float32(x) for x in jax.jit(lambda real: call(*real, **options))(real)]


def error_of(out, exact):
    return float(np.linalg.norm(np.float64(out) - exact) / np.linalg.norm(np.float64(exact)))


def _ids(*runs):
    return np.concatenate([np.full(length, id_, np.int32) for id_, length in runs])


_RNG = np.random.default_rng(2)
_PACKED = np.stack([_ids((7, 300), (2**31 - 1, 5), (0, 380), (-1, 15)), _ids((-1, 40), (3, 660))])
_TOKEN = np.arange(700)
# Each has its lengths and its keywords, for two rows.
CALLS = {
    "plain": ((200, 700), {}),
    "one token": ((1, 1), {}),
    "causal": ((700, 700), {"is_causal": True}),
    "a window": ((700, 700), {"local_window_size": (150, 37)}),
    "lengths": (
        (333, 700),
        {
            "is_causal": True,
            "causal_alignment": "bottom_right",
            "query_seq_lengths": np.int32([333, 250]),
            "key_value_seq_lengths": np.int32([641, 130]),
        },
    ),
    "an empty row": ((70, 300), {"key_value_seq_lengths": np.int32([0, 299])}),
    "packing": ((700, 700), {"segment_ids": _PACKED, "is_causal": True}),
    "shuffled ids": (
        (300, 700),
        {
            "segment_ids": _RNG.integers(-1, 5, (2, 300), np.int32),
            "kv_segment_ids": _RNG.integers(-1, 4, (2, 700), np.int32),
        },
    ),
    "blocks": (
        (640, 1500),
        {"block_mask": _RNG.random((2, 1, 10, 24)) < 0.3, "block_size": 64},
    ),
    "blocks and a window": (
        (1280, 1280),
        {
            "block_mask": _RNG.random((1, 4, 10, 10)) < 0.5,
            "local_window_size": (600, 300),
            "key_value_seq_lengths": np.int32([1280, 1000]),
        },
    ),
    "a mask": ((700, 700), {"mask": _RNG.random((2, 1, 700, 700)) < 0.4}),
    "ranges": ((700, 700), {"key_ranges": [(_TOKEN - 50, _TOKEN + 9), (0, 3)]}),
    "a function": ((700, 700), {"mask_mod": lambda b, h, i, j: (i // 100 - j // 100) % 3 == 0}),
    "sinks and a traced scale": (
        (200, 700),
        {"sinks": np.float32([5, 7, -np.inf, 0]), "scale": np.array(-0.07, np.float32)},
    ),
    "few queries over many keys": ((3, 9000), {"key_value_seq_lengths": np.int32([9000, 4100])}),
}
