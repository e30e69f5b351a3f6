"""How a score_mod or a mask_mod is traced, refused and bounded."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._api.attention import prepare
from jax_fattn._check.functions import on_all_pairs
from jax_fattn._engines.native.mod_source import mask_source, score_source
from jax_fattn._problem.tiles import classify_tiles
from tests.support.helpers import abstract, assert_close, normal
from tests.support.mod_cases import MASKS, SCORES
from tests.support.random_functions import random_mask
from tests.support.routes import HOPPER_STAND_IN, on

ARRAYS = normal(*[(2, 40, 2, 16)] * 3)


@pytest.mark.parametrize(
    ("name", "function", "words"),
    [
        ("score_mod", np.zeros(3), "must be a function.*Pass an array as bias"),
        ("mask_mod", np.ones((40, 40), bool), "must be a function.*Pass an array as mask"),
        (
            "score_mod",
            lambda b, h, q, k: q,
            r"score_mod\(logit, batch, head, query, key\).*cannot be called",
        ),
        (
            "mask_mod",
            lambda s, b, h, q, k: q > k,
            r"mask_mod\(batch, head, query, key\).*cannot be called",
        ),
        ("score_mod", lambda s, b, h, q, k: q > k, "one float, but gave bool"),
        ("score_mod", lambda s, b, h, q, k: s + jnp.ones(3), r"but gave float32 of shape \(3,\)"),
        ("score_mod", lambda s, b, h, q, k: None, "but gave NoneType"),
        ("score_mod", lambda s, b, h, q, k: s * 1j, "but gave complex64"),
        ("mask_mod", lambda b, h, q, k: q - k, "one bool.*but gave int32"),
        ("mask_mod", lambda b, h, q, k: (q > k, q < k), "but gave tuple"),
        ("mask_mod", lambda b, h, q, k: q > k and k > 3, "mask_mod is traced"),
        ("score_mod", lambda s, b, h, q, k: s + np.ones(2)[h], "score_mod is traced.*jnp.asarray"),
    ],
)
def test_a_wrong_function_is_named(name, function, words):
    with pytest.raises(TypeError, match=words):
        jax_fattn.attention(*ARRAYS, **{name: function})


def test_an_error_inside_a_function_is_its_own():
    with pytest.raises(TypeError, match=r"^unsupported operand"):
        jax_fattn.attention(*ARRAYS, score_mod=lambda s, b, h, q, k: s + ("a" - 1))


def test_a_rule_that_closes_over_a_traced_value_is_named():
    def score(s, b, h, q, k):
        slope, identity = jnp.float32(q), jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return identity(s)

    with pytest.raises(TypeError, match="In score_mod, a derivative rule closes over"):
        jax_fattn.attention(*ARRAYS, score_mod=score)


def test_constant_functions():
    query, key, value = ARRAYS
    even = jax_fattn.attention(query, key, value, score_mod=lambda *_: 0, mask_mod=lambda *_: True)
    assert_close(even, jax_fattn.attention(0 * query, key, value))
    assert not jax_fattn.attention(*ARRAYS, mask_mod=lambda *_: False).any()


def test_cudnn_takes_a_mask_mod_and_names_a_score_mod():
    def explained(**functions):
        return jax_fattn.explain(**abstract(), **functions, implementation="cudnn", device="H100")

    assert explained(mask_mod=lambda b, h, q, k: k // 7 <= q).forward_engine == "cudnn"
    assert "score_mod" in explained(score_mod=lambda s, *_: s * s).reasons[0]


@on(HOPPER_STAND_IN)
def test_new_values_and_equal_functions_compile_nothing(route, caplog):
    def attend(table, reach):
        return route.attention(
            *ARRAYS,
            score_mod=lambda s, b, h, q, k: (
                jax.nn.softplus(s)
                + table[h, (q - k) % 4]
                + jax.lax.fori_loop(0, 3, lambda i, x: x + table[0, i], 0.0)
            ),
            mask_mod=lambda b, h, q, k: abs(q - k) < reach,
        )

    inputs = [(jnp.full((2, 4), float(x)).at[0, 0].set(9), jnp.int32(x)) for x in (3, 8)]
    first = attend(*inputs[0])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        second = attend(*inputs[1])
    assert "Compiling" not in caplog.text and not np.array_equal(first, second)


def test_functions_that_differ_only_in_a_rule_are_told_apart():
    def gradient(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        attend = lambda q: jax_fattn.attention(q, *ARRAYS[1:], score_mod=lambda s, *_: identity(s))  # noqa: E731
        return jax.grad(lambda q: attend(q).astype(float).sum())(ARRAYS[0])

    assert_close(gradient(2.0), 2 * gradient(1.0))


def test_no_text_of_the_users_becomes_source():
    def marker(x):
        return jax.ad_checkpoint.checkpoint_name(x * 2, "marker")

    with jax.named_scope("marker"):
        operands = prepare(
            *ARRAYS,
            score_mod=lambda s, b, h, q, k: jax.jit(marker)(s),
            mask_mod=lambda b, h, q, k: jax.jit(marker)(q - k) < 9,
        ).operands
    for source in (score_source(operands.score_mod, ()), mask_source(operands.mask_mod)):
        assert source.obstacle is None and "v1" in source.macros and "marker" not in source.macros


@pytest.mark.parametrize(
    ("name", "sums", "most_operations"),
    [
        ("relative", ["Diagonal"], 2),
        ("buckets", ["Diagonal"], 2),
        ("grid", ["Entry"], 6),
        ("forgetting", ["Key", "Query"], 4),
        ("slopes", ["Head"], 9),
    ],
)
def test_kernels_get_only_what_is_of_a_pair(name, sums, most_operations):
    functions = SCORES[name]
    tables = functions.tables(np.random.default_rng(0), {"B": 2, "N": 2, "T": 40, "S": 40})
    mod = prepare(*ARRAYS, **functions.arguments(tables)).operands.score_mod
    source = score_source(mod, mod.float_terms)
    assert source.adds and sorted(x.by for x in source.sums) == sums
    assert source.operations <= most_operations + 1


def true_and_bounded_tiles(mask, tokens, tile):
    x = jnp.zeros((2, tokens, 2, 8))

    @jax.jit
    def bounded():
        operands, _, options, *_ = prepare(x, x, x, mask_mod=lambda *indices: mask({}, *indices))
        return classify_tiles(operands, options, tile, tile)

    shown = np.asarray(on_all_pairs(mask, {}, *map(np.int32, np.ogrid[:2, :2, :tokens, :tokens])))
    shown = np.pad(shown, [(0, 0)] * 2 + [(0, -tokens % tile)] * 2, mode="edge")
    shown = shown.reshape(2, 2, -1, tile, shown.shape[-1] // tile, tile)
    return (shown.any((3, 5)), shown.all((3, 5))), bounded()


def test_the_size_of_an_unbounded_integer_is_unbounded():
    (some, full), bounded = true_and_bounded_tiles(MASKS["unbounded"], 512, 64)
    assert np.all(bounded.some >= some) and np.all(bounded.full <= full)


@pytest.mark.parametrize("first", [0, 20])
def test_bounds_are_never_too_tight(first):
    decided = 0
    for seed in range(first, first + 20):
        (some, full), bounded = true_and_bounded_tiles(random_mask(seed), 300, 16)
        assert np.all(bounded.some >= some) and np.all(bounded.full <= full), seed
        decided += np.mean(~bounded.some | bounded.full) / 20
    assert decided > 0.3


@pytest.mark.parametrize("name", ["window", "prefix", "by head", "documents"])
def test_bounds_find_the_true_tiles_of_usual_masks(name):
    (some, full), bounded = true_and_bounded_tiles(MASKS[name], 1600, 64)
    assert np.all(bounded.some == some) and np.all(bounded.full == full)


@pytest.mark.parametrize("name", ["neighbours", "wrapping", "by head", "dilated"])
def test_mask_tiles_shows_a_mask_mod_as_it_does_the_array(name):
    mask = np.asarray(on_all_pairs(MASKS[name], {}, *map(np.int32, np.ogrid[:2, :4, :500, :500])))
    arrays = abstract(tokens=500)
    shown = jax_fattn.mask_tiles(**arrays, mask_mod=lambda *x: MASKS[name]({}, *x))
    np.testing.assert_array_equal(shown.kinds, jax_fattn.mask_tiles(**arrays, mask=mask).kinds)


@pytest.mark.parametrize("implementation", [None, "hopper"])
@on(HOPPER_STAND_IN)
def test_memory_is_linear(route, implementation):
    """Without an engine's name, the dot product of the two places sends it to the XLA route."""

    def bytes_for(tokens):
        def total(x, table, places):
            def score(s, b, h, q, k):
                own = 0 if implementation else places[q] @ places[k]
                return s + table[h, jnp.clip(k - q, -9, 9)] + own

            mask = lambda b, h, q, k: (k <= q) & (q - k < 999)  # noqa: E731
            options = {"score_mod": score, "mask_mod": mask, "implementation": implementation}
            return jax_fattn.attention(x, x, x, **options).astype(float).sum()

        x = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.bfloat16)
        program = jax.jit(jax.grad(total, (0, 1))).lower(
            x, jnp.ones((2, 19)), jnp.ones((tokens, 9))
        )
        return program.compile().memory_analysis().temp_size_in_bytes

    with (
        pytest.warns(jax_fattn.FallbackWarning) if not implementation else contextlib.nullcontext()
    ):
        assert bytes_for(2**20) < 2.3 * bytes_for(2**19)
