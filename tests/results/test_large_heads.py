"""Head sizes above 256, whose features our kernels cut into slices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.hopper import stored_ds
from tests.support.hard_inputs import hardened
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.mod_cases import mixed
from tests.support.problems import Case, drawn, packing
from tests.support.routes import (
    BLOCKWISE,
    HOPPER,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    PORTABLE,
    PORTABLE_STAND_IN,
    on,
    tuned,
)

BASE = Case("", (2,), (333, 333), (4, 2), (512, 512))
# The second slice is whole, short or empty, and the key's is in one run of features or in two.
SIZES = [
    (512, 512),
    (576, 512),
    (264, 264),
    (328, 328),
    (448, 384),
    (64, 512),
    (520, 8),
    (300, 250),
]
_TOKEN = np.arange(333)


def _huge_logits(arrays):
    arrays["query"] *= 3000


def _loss_scale(arrays):
    arrays["dout"] *= 200


OPTIONS = {
    "a window and sinks": {"window": (70, 9), "sinks": True, "max_logits": True},
    "lengths": {"q_lengths": [200, 0], "kv_lengths": [97, 333], "bottom_right": True},
    "packed": {"ids": packing([100, 3, 131, 60], [333], tokens=333), "causal": True},
    "ids that return": {"ids": [_TOKEN // 50 % 3] * 2},
    "ragged": {"batch": (), "ragged": ([101, 5, 7, 90], [30, 0, 150, 131]), "causal": True},
    "a mask": {"mask": (2, 4, 333, 333), "traces_scale": True},
    "blocks": {"blocks": (1, 1, 6, 6), "block_size": (64, 64), "reproducible": True},
    "the cap": {"cap": 4.0, "residual": True},
    "a shared bias": {"bias": (1, 4, 333, 333), "mask": (2, 1, 1, 333)},
    "an unshared bias": {"bias": (2, 4, 333, 333), "causal": True},
    "a float32 bias of keys": {"bias": (2, 1, 1, 333), "bias_dtype": jnp.float32},
    "alibi": {"alibi": (4,), "trains_alibi": True},
    "dropout": {"dropout": 0.25, "causal": True},
    "added functions": {"functions": mixed("forgetting", "neighbours")},
    "other functions": {"functions": mixed("three at once", None)},
    "float16": {"dtype": jnp.float16, "edit": _loss_scale},
    "huge logits": {"edit": _huge_logits, "has_wide_logits": True, "causal": True},
    "a group of 128": {"batch": (1,), "lengths": (70, 130), "heads": (128, 1), "causal": True},
    "few queries": {"lengths": (3, 700), "kv_lengths": [700, 411]},
    "split keys": {"batch": (1,), "lengths": (300, 6000), "heads": (1, 1)},
    "split queries": {"batch": (1,), "lengths": (1100, 130), "heads": (8, 1)},
    "all at once": {
        "bias": (2, 1, 333, 333),
        "bias_dtype": jnp.float32,
        "mask": (333, 333),
        "cap": 4.0,
        "alibi": (4,),
        "dropout": 0.25,
        "reproducible": True,
    },
}
CASES = [
    *(dataclasses.replace(BASE, name=f"causal {x}", sizes=x, causal=True) for x in SIZES),
    *(
        dataclasses.replace(BASE, name=f"{name} {sizes}", sizes=sizes, **options)
        for place, (name, options) in enumerate(OPTIONS.items())
        for sizes in [SIZES[(place + 1) % 4]]
    ),
    dataclasses.replace(
        BASE, name="all at once (576, 512)", sizes=SIZES[1], **OPTIONS["all at once"]
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@on(HOPPER, PORTABLE)
def test_case(case, route):
    case.check(route)
    assert route.own_calls(route.implementation)["backward"]


@pytest.mark.parametrize("sizes", [(576, 512), (300, 250)], ids=str)
@on(HOPPER_STAND_IN, PORTABLE_STAND_IN)
def test_the_handlers_take_them(sizes, route):
    Case("", (1,), (70, 70), (2, 1), sizes, causal=True, bias=(70, 70)).check(route)


@pytest.mark.parametrize("keys", [70, 9001])
@on(HOPPER_STAND_IN, HOPPER)
def test_an_unmasked_backward_stores_ds_in_chunks(keys, route, monkeypatch):
    monkeypatch.setattr(stored_ds, "_USUAL_BYTES", 0)
    if not route.needs_gpu:
        monkeypatch.setattr(stored_ds, "_LEAST_KEYS", 64)
    lengths = 131, keys if route.needs_gpu else min(keys, 150)
    Case("", (1,), lengths, (2, 1), (328, 264), sinks=True, residual=True).check(route)
    assert route.kernels()["hopper_backward"] == (1 if keys == 70 else 2)


@pytest.mark.parametrize("seed", range(12))
@on(OWN)
def test_random_problems(seed, route):
    sizes = (264, 320, 384, 400, 512, 512)
    hardened(drawn(seed, sizes=sizes, most_elements=2**21), seed).check(route)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "segment_ids": np.arange(4700)[None] // 650},
        {"key_ranges": [(np.arange(4700), 4700), (0, 9)]},
    ],
    ids=["nothing", "causal", "packed", "ranges"],
)
@on(OWN)
def test_many_items_repeat_their_bits_and_agree_with_xla(options, route):
    arrays = jax.device_put(normal((1, 4700, 8, 512), *[(1, 4700, 1, 512)] * 2))
    ordered, usual, plain = (
        jax.jit(with_gradients(functools.partial(route.attention, **options, **x)))
        for x in ({"reproducible": True}, {}, {"implementation": "xla"})
    )
    first = ordered(*arrays)
    for _ in range(5):
        assert all(map(jnp.array_equal, first, ordered(*arrays)))
    assert_close(first, usual(*arrays))
    assert_close(first, plain(*arrays))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    "sizes", [(512, 512), (576, 512), (328, 328), (392, 256), (320, 200), (64, 40)], ids=str
)
@on(HOPPER_STAND_IN, OWN)
def test_one_array_serves_as_keys_and_values(sizes, route):
    check_one_array(route, *sizes)


@on(PLAIN, BLOCKWISE)
def test_one_array_on_xla(route):
    check_one_array(route, 64, 40)


def check_one_array(route, size, value_size):
    tokens = 700 if route.needs_gpu else 70
    query, key = normal((1, tokens, 4, size), (1, tokens, 1, size))
    options = {"is_causal": True, "implementation": route.implementation}
    bounds = np.int32([0, 9, tokens])

    def both(query, key, value, **more):
        ragged = [None if x is None else x[0] for x in (query, key, value)]
        return jnp.concatenate(
            [
                jax_fattn.attention(query, key, value, **options, **more),
                jax_fattn.ragged_attention(*ragged, bounds, **options, **more)[None],
            ]
        )

    shared = jax.jit(with_gradients(lambda q, k: both(q, k, None, value_head_size=value_size)))
    apart = jax.jit(with_gradients(lambda q, k: both(q, k, k[..., :value_size])))
    with tuned(without=("decode",)):
        assert_close(shared(query, key), apart(query, key))
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("size", [64, 512])
@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_one_array_of_fp8_has_a_factor_for_each_use(size, route):
    query, key = normal((1, 300, 2, size), (1, 300, 1, size))
    key = key.astype(jnp.float8_e4m3fn)
    attend = functools.partial(
        route.attention, descale=(1, 0.5, 3), mask=np.tri(300, k=9, dtype=bool)
    )
    assert_close(attend(query, key, None, value_head_size=size), attend(query, key, key))
    route.assert_ran("forward")


@pytest.mark.parametrize("queries", [2, 300], ids=["decoding", "forward"])
@pytest.mark.parametrize("is_biased", [False, True])
@on(HOPPER_STAND_IN, OWN)
def test_one_array_beside_a_bias_and_a_mask_of_keys(queries, is_biased, route):
    query, key, bias = normal((1, queries, 4, 576), (1, 400, 1, 576), (queries, 400))
    options = {"bias": bias, "mask": np.arange(400) % 7 > 0} if is_biased else {}
    with tuned(without=() if queries == 2 else ("decode",)):
        shared = route.attention(query, key, None, value_head_size=512, **options)
        assert_close(shared, route.attention(query, key, key[..., :512], **options))
    route.assert_ran("forward")
    assert (route.decoding_kernel in route.kernels()) == (queries == 2)


def test_many_short_latent_caches_stay_with_the_decoding_kernel():
    query, key = (jax.ShapeDtypeStruct((256, *x, 576), jnp.bfloat16) for x in ((1, 16), (112, 1)))
    found = jax_fattn.explain(query, key, None, value_head_size=512, device="H100")
    assert found.forward_engine == "hopper"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": None}, "None for it and value_head_size"),
        ({"value": np.zeros((4, 1, 8), np.float32), "value_head_size": 8}, "Pass either value,"),
        ({"value": None, "value_head_size": 9}, "from 1 to the head size of key, 8"),
    ],
)
def test_a_wrong_value_head_size_is_named(options, message):
    x = np.zeros((4, 1, 8), np.float32)
    with pytest.raises(ValueError, match=message):
        jax_fattn.attention(x, x, **options)
    with pytest.raises(ValueError, match=message):
        jax_fattn.ragged_attention(x, x, cu_seqlens_q=[0, 4], **options)
