"""Attention over the keys that `key_indices` names."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._check.key_lists import KeyLists
from jax_fattn._engines.native import lists_as_pages
from tests.support.hard_inputs import hardened, sink
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.mod_cases import mixed
from tests.support.problems import Case, drawn, packing
from tests.support.routes import (
    BLOCKWISE,
    HOPPER,
    HOPPER_STAND_IN,
    PLAIN,
    PORTABLE,
    PORTABLE_STAND_IN,
    on,
    tuned,
)
from tests.support.server_steps import ServerStep

LATENT = Case("", (2,), (37, 300), (64, 1), (576, 512), shares_value=True, lists=KeyLists(200))
BLOCKS = Case("", (2,), (300, 300), (32, 2), (128, 128), lists=KeyLists(3, 64, by_head=True))
SMALL = Case("", (2,), (40, 50), (4, 2), (16, 8), lists=KeyLists(5, 4, by_head=True))


def changed(base, name, **changes):
    return dataclasses.replace(base, name=name, **changes)


def _huge_logits(arrays):
    arrays["query"] *= 3000


def _loss_scale(arrays):
    arrays["dout"] *= 200


def _offsets(arrays):
    for name in {"key", "value"} & set(arrays):
        arrays[name] += 8


def fused_options(base):
    (q_len, kv_len), rows = base.lengths, base.batch[0]
    ids, kv_ids = (packing([n // 3, 1, n // 2], [n], tokens=n) for n in base.lengths)
    return {
        "causal, with sinks": {"causal": True, "bottom_right": True, "sinks": True},
        "lengths and the residual": {
            "q_lengths": [q_len - 9, 0],
            "kv_lengths": [kv_len // 2 + 1, kv_len],
            "residual": True,
            "max_logits": True,
        },
        "packed and reproducible": {"ids": ids, "kv_ids": kv_ids, "reproducible": True},
        "masks": {
            "mask": (rows, 1, q_len, kv_len),
            "window": (q_len, kv_len // 2),
            "traces_window": True,
            "key_ranges": [(3, kv_len - 5)],
            "traces_scale": True,
        },
        "the cap": {"cap": 4.0},
        "float16": {"dtype": jnp.float16, "edit": _loss_scale},
        "huge logits": {"edit": _huge_logits, "has_wide_logits": True},
        "offsets": {"edit": _offsets, "has_wide_logits": True},
    }


LATENTS = [
    *(changed(LATENT, f"latent, {name}", **x) for name, x in fused_options(LATENT).items()),
    changed(LATENT, "latent, 128 heads", heads=(128, 1), lengths=(90, 200), batch=(1,)),
    changed(LATENT, "latent, 32 heads of 512", heads=(32, 1), sizes=(512, 512), lists=KeyLists(64)),
    changed(
        LATENT,
        "two latents, with 72 heads each",
        heads=(144, 2),
        lengths=(35, 100),
        reproducible=True,
        lists=KeyLists(700, by_head=True),
    ),
    changed(LATENT, "latent, one key", lengths=(200, 9), lists=KeyLists(1, weights=False)),
]
BLOCK_SHAPES = [
    ((16, 2), (256, 256), KeyLists(40, 4)),
    ((16, 1), (128, 128), KeyLists(2, 128, by_head=True)),
    ((2, 2), (64, 64), KeyLists(4, 32, by_head=True)),
    ((7, 1), (192, 128), KeyLists(2, 128)),
    ((64, 1), (72, 40), KeyLists(9, 13)),
    ((6, 2), (64, 256), KeyLists(2, 100, weights=False)),
    ((4, 2), (128, 128), KeyLists(2, 256, by_head=True)),
    ((4, 1), (256, 256), KeyLists(3, 65)),
]
BLOCK_CASES = [
    *(changed(BLOCKS, f"blocks, {name}", **x) for name, x in fused_options(BLOCKS).items()),
    *(
        changed(
            BLOCKS,
            f"blocks of {lists.size}, {heads}, {sizes}",
            heads=heads,
            sizes=sizes,
            lists=lists,
            causal=i % 2 == 0,
            reproducible=i % 3 == 0,
        )
        for i, (heads, sizes, lists) in enumerate(BLOCK_SHAPES)
    ),
    *(
        changed(
            BLOCKS,
            f"blocks, float16 beside a sink at {size}",
            dtype=jnp.float16,
            lengths=(300, 20),
            heads=(4, 2),
            sizes=(size, size),
            edit=sink(),
            has_wide_logits=True,
        )
        for size in (40, 128, 256)
    ),
]
OTHER_OPTIONS = {
    "a bias and ALiBi": {"bias": (2, 1, 40, 50), "alibi": (4,), "trains_alibi": True, "cap": 4.0},
    "a shared bias, in order": {"bias": (4, 1, 50), "reproducible": True, "sinks": True},
    "a bias and a mask of rows": {"bias": (2, 1, 40, 1), "mask": (4, 40, 1), "sinks": True},
    "dropout and blocks": {"dropout": 0.25, "blocks": (2, 4, 5, 5), "block_size": (8, 10)},
    "functions": {"functions": mixed("forgetting", "neighbours"), "lengths": (50, 50)},
    "float32, in several chunks": {"dtype": jnp.float32, "lengths": (300, 50), "causal": True},
}


def ran_list_kernels(route, case):
    form = "latent" if case.shares_value else "block"
    return set(route.kernels()) == {f"hopper_{form}_{x}" for x in ("forward", "backward")}


@pytest.mark.parametrize("case", LATENTS + BLOCK_CASES, ids=str)
@on(HOPPER)
def test_case(case, route):
    with tuned(without=("decode lists",)):
        case.check(route)
    assert ran_list_kernels(route, case)


@pytest.mark.parametrize(
    "case",
    [
        *(changed(x, x.name, lengths=(10, 300), heads=(4, 1)) for x in LATENTS[:2]),
        changed(LATENTS[-2], "two latents", lengths=(3, 30), lists=KeyLists(20, by_head=True)),
        *(changed(SMALL, name, **x) for name, x in list(fused_options(SMALL).items())[:4]),
        changed(SMALL, "pieces", lengths=(9, 600), lists=KeyLists(2, 256), dtype=jnp.float16),
    ],
    ids=str,
)
@on(HOPPER_STAND_IN)
def test_the_handlers_take_them(case, route):
    with tuned(without=("decode lists",)):
        case.check(route)
    assert ran_list_kernels(route, case)


@pytest.mark.parametrize(
    "case",
    [
        *(changed(SMALL, name, **x) for name, x in list(fused_options(SMALL).items())[1:3]),
        *(changed(SMALL, name, **x) for name, x in OTHER_OPTIONS.items()),
        changed(SMALL, "one array", shares_value=True, lists=KeyLists(20), dtype=jnp.float16),
    ],
    ids=str,
)
@on(BLOCKWISE)
def test_any_mix_is_right_on_xla(case, route):
    case.check(route)


@pytest.mark.parametrize("name", list(OTHER_OPTIONS)[1::4])
@on(PLAIN)
def test_jax_can_differentiate_the_xla_route(name, route):
    changed(SMALL, name, **OTHER_OPTIONS[name]).check(route)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
def test_random_problems_with_the_default_engine(seed):
    case = hardened(drawn(seed, has_lists=True, groups=(1, 4, 16), option_share=0.5), seed)
    assert case.check_on(jax.devices()[0], None) == []


@on(HOPPER_STAND_IN, HOPPER)
def test_the_decoding_kernel_can_be_the_forward_of_small_blocks(route):
    lists = KeyLists(5, 4, by_head=True, weights=False)
    changed(SMALL, "", heads=(16, 2), lists=lists, causal=True, sinks=True).check(route)
    assert set(route.kernels()) == {"hopper_decode", "hopper_block_backward"}


@pytest.mark.parametrize("base", [LATENT, BLOCKS], ids=["latent", "blocks"])
@on(BLOCKWISE, HOPPER)
def test_keys_that_no_query_sees_may_be_nan_and_get_no_gradient(base, route):
    size, lengths = base.lists.size, {"q_lengths": [30, 5], "kv_lengths": [300, 170]}
    heads = base.heads if route.needs_gpu else (2, 1)
    window = {"window": (100, 0), "causal": True, "bottom_right": True}
    case = changed(base, "", lengths=(37, 300), heads=heads, reproducible=True, **lengths, **window)
    arrays, data, (dout, _) = case.inputs()
    data["key_indices"] = np.where(data["key_indices"] % 4 == 0, -1, data["key_indices"])
    key = np.arange(300)
    is_unseen = (key // size % 4 == 0) | (key >= data["key_value_seq_lengths"][:, None])
    is_unseen |= key < np.array([[170], [65]])  # These lie before every query's window.
    is_padding = np.arange(37) >= data["query_seq_lengths"][:, None]

    def spoiled(name, x):
        return np.where(
            (is_padding if x.shape[1] == 37 else is_unseen)[..., None, None], np.nan, x
        ).astype(x.dtype)

    train = jax.jit(functools.partial(case.train, implementation=route.implementation))
    with tuned(without=("decode lists",)):
        clean = train(arrays, data, (dout, None))
        dirty = train(
            {n: spoiled(n, x) for n, x in arrays.items()}, data, (spoiled("", dout), None)
        )
    jax.tree.map(np.testing.assert_array_equal, clean, dirty)
    assert not np.asarray(dirty["dkey"])[is_unseen].any()
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize(
    ("tokens", "heads", "size", "count", "block"),
    [(700, (128, 1), 576, 1000, 1), (9000, (32, 2), 128, 16, 64)],
    ids=["latent", "blocks"],
)
@on(HOPPER)
def test_many_chunks_repeat_their_bits_and_agree_with_xla(tokens, heads, size, count, block, route):
    query, key = normal((1, tokens, heads[0], size), (1, 5000, heads[1], size))
    lists = KeyLists(count, block, by_head=True)
    indices = lists.draw(np.random.default_rng(0), (1, tokens), heads[1], 5000)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def step(implementation, reproducible, query, key, indices):
        def attend(query, key):
            value = {"value": None, "value_head_size": 512} if block == 1 else {"value": -key}
            options = {"implementation": implementation, "reproducible": reproducible}
            lists = {"key_indices": indices, "key_block_size": block}
            return jax_fattn.attention(query, key, **value, **lists, **options)

        out, pullback = jax.vjp(attend, query, key)
        return out[:, ::7], *(x[:, ::7] for x in pullback(jnp.sin(50 * query[..., :512])))

    arrays = jax.device_put((query, key, indices))
    usual = step("hopper", False, *arrays)
    for implementation in ("hopper", "xla"):
        first, *others = (step(implementation, True, *arrays) for _ in range(4))
        assert all(all(map(jnp.array_equal, first, x)) for x in others)
        assert_close(first, usual)
    assert_close(usual, step("xla", False, *arrays))
    route.assert_ran("forward", "backward")


@on(HOPPER_STAND_IN, HOPPER)
def test_merge_joins_a_window_with_listed_keys(route):
    query, near, far = normal((1, 12, 4, 512), (1, 12, 1, 512), (1, 20, 1, 512))
    indices = np.random.default_rng(0).integers(-1, 20, (1, 12, 6))
    window = np.arange(12)[:, None] - np.arange(4)
    attend = functools.partial(route.attention, value=None, value_head_size=512)

    def apart(query, near, far, sinks):
        options = {"return_residual": True}
        local = attend(query, near, local_window_size=(3, 0), sinks=sinks, **options)
        listed = attend(query, far, key_indices=indices, **options)
        return jax_fattn.merge(local, listed)[0]

    def together(query, near, far, sinks):
        both = np.concatenate([indices, np.where(window < 0, -1, window + 20)[None]], -1)
        return attend(query, jnp.concatenate([far, near], 1), key_indices=both, sinks=sinks)

    arrays = query, near, far, np.float32([1, 2, 0, -1])
    assert_close(*(jax.jit(with_gradients(f))(*arrays) for f in (apart, together)))
    route.assert_ran("forward", "backward")


MIXED = ((20, 20), (1, 330), (0, 40), (9, 200), (1, 1), (0, 0))
MLA = {"heads": (32, 1), "sizes": (576, 512), "shares_pool": True, "page_size": 64}
STEPS = [
    ServerStep("blocks by head", MIXED, lists=KeyLists(4, 16, by_head=True), sinks=True, cap=4.0),
    ServerStep(
        "FP8", MIXED, "padded", stored=jnp.float8_e4m3fn, lists=KeyLists(30), window=(90, 0)
    ),
    ServerStep(
        "dense FP8", MIXED[1::2], "dense", stored=jnp.float8_e5m2, lists=KeyLists(3, 50, True)
    ),
    ServerStep("latent", MIXED, **MLA, lists=KeyLists(70), sinks=True, reproducible=True),
    ServerStep(
        "FP8 latent", MIXED[1:], **MLA, stored=jnp.float8_e4m3fn, lists=KeyLists(70, weights=False)
    ),
]


@pytest.mark.parametrize("step", STEPS, ids=str)
@on(HOPPER_STAND_IN, HOPPER, PORTABLE)
def test_a_servers_step(step, route):
    assert step.mismatches(route.implementation) == []
    is_latent = route.is_hopper and step.name == "latent"
    assert set(route.kernels()) == {"hopper_latent_forward" if is_latent else route.decoding_kernel}


@pytest.mark.parametrize("step", STEPS[:3], ids=str)
@on(HOPPER_STAND_IN, HOPPER)
def test_the_decoding_kernel_takes_many_queries_in_chunks(step, route, monkeypatch):
    monkeypatch.setattr(lists_as_pages, "_TABLE_ENTRIES", 1500)
    with tuned(without=("lists",)):
        assert step.mismatches(route.implementation) == []
    assert set(route.kernels()) == {"hopper_decode"}


@on(PORTABLE_STAND_IN)
def test_a_servers_step_on_another_gpu(route):
    assert STEPS[0].mismatches(None) == []
    route.assert_ran("forward")


@on(BLOCKWISE)
def test_a_servers_step_on_xla(route):
    options = {"drafts": 3, "alibi": True, "window": (90, 0), "traces_window": True}
    assert dataclasses.replace(STEPS[0], **options).mismatches(None) == []
    assert STEPS[1].mismatches(None) == []
