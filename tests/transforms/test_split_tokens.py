"""`attention` and the flax modules, with the tokens sharded and no shard_map of the user's."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_fattn
import jax_fattn.flax
from tests.support.helpers import assert_close, count_ops, mesh_of, normal, with_gradients
from tests.support.problems import Case, packing
from tests.support.routes import BLOCKWISE, HOPPER_STAND_IN, PLAIN, STAND_IN, on, stand_ins

SHAPE = {"heads": (6, 2), "sizes": (16, 8), "lengths": (128, 128)}
IDS = packing([30, 1, 90], [128], tokens=128)
TOKENS = P("rows", "tokens")
SPLIT = [
    Case("plain", **SHAPE | {"lengths": (64, 128)}, residual=True),
    Case("causal", **SHAPE, causal=True, sinks=True, residual=True, max_logits=True),
    Case("packed", **SHAPE, causal=True, ids=IDS, cap=3.0),
    Case(
        "lengths",
        **SHAPE,
        causal=True,
        bottom_right=True,
        q_lengths=[128, 40],
        kv_lengths=[77, 128],
    ),
    Case("bias and mask", **SHAPE, bias=(1, 6, 128, 128), mask=(2, 1, 128, 128), window=(40, 9)),
    Case("key bias", **SHAPE, bias=(2, 1, 1, 128), causal=True),
    Case(
        "ranges",
        **SHAPE,
        key_ranges=[(0, 5), (np.arange(128) - 50, np.arange(128) + 9)],
        window=(70, 0),
        traces_window=True,
    ),
    Case("blocks", **SHAPE, blocks=(1, 6, 8, 4), block_size=(16, 32), ids=IDS, kv_ids=IDS[::-1]),
]
GATHERED = [
    (Case("dropout", **SHAPE, dropout=0.2), "dropout"),
    (Case("alibi", **SHAPE, alibi=(6,)), "alibi_slopes"),
    (Case("odd blocks", **SHAPE, blocks=(1, 1, 3, 3), block_size=(50, 50)), "straddle"),
]


def check(case, route, split=("query", "key", "value")):
    """Gives the call's explanation."""
    arrays, data, cotangents = case.inputs()
    train = functools.partial(case.train, implementation=route.implementation)
    specs = {name: TOKENS if name in split else P() for name in arrays}
    with jax.set_mesh(mesh_of(AxisType.Explicit, rows=2, tokens=4)):
        rest = data, jax.device_put(cotangents, TOKENS)

        def step(arrays):
            return jax.jit(train)(jax.device_put(arrays, specs), *rest)

        case.compare(step, arrays, data, cotangents)
        route.assert_ran("forward", "backward")
        assert jax.typeof(jax.block_until_ready(step(arrays))["out"]).sharding.spec[:2] == TOKENS[:]
        return jax_fattn.explain_calls(train, jax.device_put(arrays, specs), *rest)[0]


@pytest.mark.parametrize("case", SPLIT, ids=str)
@stand_ins
def test_each_shard_attends_its_own_queries(route, case):
    assert not any("gathered" in text for text in check(case, route).advice)
    # The heads of a group may have become queries.
    shapes = [re.search(r"heads=(\d+)/\d+ queries=(\d+)", x).groups() for x in route.plans()]
    vectors = max(int(heads) * int(queries) for heads, queries in shapes)
    assert vectors <= case.heads[0] * case.lengths[0] // 4


@pytest.mark.parametrize("case", SPLIT[1:4], ids=str)
@on(PLAIN, BLOCKWISE)
def test_own_queries_on_xla(route, case):
    check(case, route)


@on(HOPPER_STAND_IN)
def test_keys_that_every_shard_has(route):
    check(SPLIT[2], route, split=("query",))
    assert all("queries=32 " in plan for plan in route.plans())


@pytest.mark.parametrize(("case", "reason"), GATHERED, ids=str)
@on(HOPPER_STAND_IN)
def test_what_cannot_be_split_is_explained(route, case, reason):
    text = check(case, route).advice[0]
    assert "gathered" in text and reason in text and "context_parallel_attention" in text


@pytest.mark.parametrize("source", ["input", "constraint", "rows only"])
def test_an_automatic_split_is_explained(source):
    mesh = mesh_of(rows=2, tokens=4)
    sharding = jax.NamedSharding(mesh, TOKENS if source == "input" else P("rows"))
    x = jax.ShapeDtypeStruct((2, 256, 64), jnp.bfloat16, sharding=sharding)

    def layer(x):
        if source == "constraint":
            x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, TOKENS))
        return jax_fattn.attention(*[x.reshape(2, 256, 4, 16)] * 3)

    (found,) = jax_fattn.explain_calls(layer, x, device="H100")
    is_told = "XLA gathers" in str(found) and "context_parallel_attention" in str(found)
    assert is_told == (source != "rows only")


@on(STAND_IN)
def test_only_keys_and_values_are_gathered(route):
    with jax.set_mesh(mesh_of(AxisType.Explicit, rows=2, tokens=4)):
        arrays = jax.device_put(normal((2, 128, 6, 16), *[(2, 128, 2, 16)] * 3), TOKENS)

        def train(query, key, value, _):
            out, pullback = jax.vjp(
                functools.partial(route.attention, is_causal=True), query, key, value
            )
            return pullback(out)

        counts = count_ops(jax.jit(train).lower(*arrays).compile(), "all-gather", "reduce-scatter")
    assert counts == {"all-gather": 2, "reduce-scatter": 2}


@pytest.mark.parametrize(
    ("place", "strategy"),
    [
        ("inside", "ring"),
        ("inside", "all_to_all"),
        ("automatic", "all_gather"),
        ("explicit", "ring"),
    ],
)
@on(HOPPER_STAND_IN)
def test_flax_modules(route, place, strategy):
    module = functools.partial(
        jax_fattn.flax.linen.MultiHeadDotProductAttention, 3, qkv_features=24
    )
    parallel = module(
        attention_fn=jax_fattn.flax.make_attention_fn(axis_name="tokens", strategy=strategy)
    )
    (x,), by_token = normal((2, 128, 12), dtype=np.float32), P(None, "tokens")
    mask = nn.combine_masks(nn.make_causal_mask(IDS), nn.make_attention_mask(IDS, IDS, jnp.equal))

    def apply(variables, x, ids):
        return parallel.apply(variables, x, is_causal=True, segment_ids=ids)

    if place == "inside":
        apply = jax.shard_map(apply, in_specs=(P(), by_token, by_token), out_specs=by_token)
    stock = nn.MultiHeadDotProductAttention(3, qkv_features=24)
    with jax.numpy_rank_promotion("allow"):
        variables = stock.init(jax.random.key(0), x)
        expected = with_gradients(lambda x: stock.apply(variables, x, mask=mask))(x)
        kind = AxisType.Explicit if place == "explicit" else AxisType.Auto
        with jax.set_mesh(mesh_of(kind, tokens=4)):
            ids = np.where(IDS < 0, 9, IDS)
            actual = jax.jit(with_gradients(lambda x: apply(variables, x, ids)))(x)
    assert_close(actual, expected)
    route.assert_ran("forward", "backward")
    assert not any("heads=3/3 queries=128" in plan for plan in route.plans())


def test_what_flax_cannot_do_in_parallel():
    (x,) = normal((1, 8, 2, 8))
    attend = jax_fattn.flax.make_attention_fn(axis_name="tokens")
    with pytest.raises(ValueError, match="With axis_name, attention takes no mask"):
        attend(x, x, x, mask=np.ones((8, 8)))
    with pytest.raises(ValueError, match="axis_name 'tokens' is no axis"):
        attend(x, x, x)
    with pytest.raises(ValueError, match="strategy needs axis_name"):
        jax_fattn.flax.make_attention_fn(strategy="all_gather")
