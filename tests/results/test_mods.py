import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._check.functions import Functions
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.mod_cases import BY_FUNCTION, SCORES, by_option, mixed
from tests.support.problems import Case
from tests.support.random_functions import random_functions
from tests.support.routes import (
    BLOCKWISE,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    PORTABLE,
    PORTABLE_STAND_IN,
    on,
    tuned,
)
from tests.support.server_steps import ServerStep


def smaller(case):
    return dataclasses.replace(case, lengths=(200, 200), heads=(2, 1), sizes=(16, 16))


@pytest.mark.parametrize("case", BY_FUNCTION, ids=str)
@on(HOPPER_STAND_IN, OWN, PORTABLE)
def test_function(case, route):
    (case if route.needs_gpu else smaller(case)).check(route)


@pytest.mark.parametrize("case", [*BY_FUNCTION[1::5], *by_option(1)[5::2]], ids=str)
@on(BLOCKWISE)
def test_on_xla(case, route):
    case.check(route)


@pytest.mark.parametrize("case", BY_FUNCTION[8:12], ids=str)
@on(PLAIN)
def test_differentiated_by_jax(case, route):
    smaller(case).check(route)


@pytest.mark.parametrize(
    "case", [x for x in (*BY_FUNCTION[::2], *by_option(1)) if x.functions.mask], ids=str
)
@on(PORTABLE_STAND_IN, OWN, PORTABLE)
def test_a_mask_mod_whose_bits_would_be_too_large(case, route):
    with tuned(bits_over_inputs=0, most_cells=4):
        case.check(route)


@pytest.mark.parametrize("case", by_option(1), ids=str)
@on(HOPPER_STAND_IN, PORTABLE)
def test_option(case, route):
    case.check(route)


@pytest.mark.parametrize("case", by_option(3), ids=str)
@on(OWN)
def test_option_with_each_mix(case, route):
    case.check(route)


def random_case(seed):
    size, is_causal = (32, 64, 128)[seed % 3], seed % 2 == 1
    options = {"lengths": (150, 150), "heads": (2, 1), "sizes": (size, size), "causal": is_causal}
    return Case(f"random {seed}", **options, functions=random_functions(seed))


@pytest.mark.parametrize("seed", range(4))
@on(BLOCKWISE, HOPPER_STAND_IN)
def test_random_functions(seed, route):
    random_case(seed + 100 * route.is_fused).check(route)


@pytest.mark.parametrize("seed", range(16))
@on(OWN, PORTABLE)
def test_random_functions_on_a_gpu(seed, route):
    random_case(seed + 100 * route.is_hopper).check(route)


@pytest.mark.parametrize("mix", [("relative", "window"), ("forgetting", "documents")], ids=str)
@on(BLOCKWISE)
def test_long_rows_on_xla(mix, route):
    options = {"lengths": (1100, 1100), "sizes": (8, 8), "reproducible": mix[0] == "relative"}
    Case("long", (1,), **options, functions=mixed(*mix)).check(route)


BATCH = ((70, 70), (1, 900), (0, 40), (4, 131), (1, 1))
STEPS = [
    ServerStep("flat", BATCH, functions=mixed("forgetting", "prefix")),
    ServerStep("flat buckets", BATCH, functions=mixed("buckets", None), reproducible=True),
    ServerStep("padded", BATCH, "padded", functions=mixed("relative", "by head"), alibi=True),
    ServerStep(
        "FP8", BATCH[1:], "padded", functions=mixed("three at once", None), stored=jnp.float8_e4m3fn
    ),
    ServerStep("drafts", BATCH[1:], functions=mixed("slopes", None), drafts=4, window=(300, 0)),
    ServerStep(
        "dense", BATCH[1:], "dense", functions=mixed("buckets", "dilated"), sizes=(128, 128)
    ),
    ServerStep(
        "MLA",
        BATCH[1:],
        heads=(16, 1),
        sizes=(576, 512),
        shares_pool=True,
        functions=mixed("temperature", None),
    ),
]


@pytest.mark.parametrize("step", STEPS[:3], ids=str)
@on(BLOCKWISE)
def test_serving_on_xla(step, route):
    assert step.mismatches(route.implementation) == []


@pytest.mark.parametrize("step", STEPS, ids=str)
@on(HOPPER_STAND_IN, OWN, PORTABLE)
def test_serving(step, route):
    assert step.mismatches(route.implementation) == []
    route.assert_ran("forward")


@pytest.mark.parametrize("name", ["buckets", "grid", "forgetting", "temperature"])
@on(OWN, PORTABLE)
def test_reproducible_gradients_repeat_their_bits(name, route):
    case = Case(name, lengths=(1500, 1500), reproducible=True, functions=SCORES[name])
    inputs, train = jax.device_put(case.inputs()), jax.jit(case.train, static_argnums=3)
    first, *later = (train(*inputs, route.implementation) for _ in range(8))
    for results in later:
        jax.tree.map(np.testing.assert_array_equal, results, first)
    route.assert_ran("forward", "backward")


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@on(HOPPER_STAND_IN, OWN)
def test_exact_sums_hold_gradients_of_any_size(size, route):
    """Sums of so many large terms wrap their 64 bits, and carry."""
    q, k, v = normal(*[(1, 400, 1, 32)] * 3)

    def gradient(is_reproducible):
        def total(weight):
            options = {"reproducible": is_reproducible, "return_residual": True}
            score = lambda s, b, h, q, k: s + weight[(q + k) % 2] * (size * 1.9)  # noqa: E731
            return route.attention(q, k, v, score_mod=score, **options)[1].sum() * 2.0**9

        return jax.grad(total)(jnp.zeros(2))

    np.testing.assert_allclose(gradient(True), gradient(False), rtol=1e-3)
    np.testing.assert_allclose(gradient(True).sum(), 400 * size * 1.9 * 2**9, rtol=1e-2)


@on(PLAIN, BLOCKWISE, HOPPER_STAND_IN, OWN, PORTABLE)
def test_what_is_hidden_may_be_nan(route):
    """The logarithm is NaN above the diagonal, and so are the keys' terms past a length."""
    q, k, v = normal(*[(2, 200, 2, 64)] * 3)
    slope, gate = normal((2,), (2, 200), dtype=np.float32)
    lengths = {
        "key_value_seq_lengths": np.int32([200, 90]),
        "query_seq_lengths": np.int32([200, 90]),
    }

    def attend(is_safe, q, k, v, slope, gate):
        def score(s, b, h, i, j):
            distance = abs(i - j) if is_safe else i - j
            return s * gate[b, j] / 4 + slope[h] * jnp.log(distance + 0.5)

        return route.attention(q, k, v, score_mod=score, is_causal=True, **lengths)

    padded = np.where(np.arange(200) < np.array([[200], [90]]), gate, np.nan)
    train = jax.jit(lambda x, *y: with_gradients(lambda *y: attend(x, *y))(*y), static_argnums=0)
    assert_close(train(False, q, k, v, slope, padded), train(True, q, k, v, slope, gate))


@on(BLOCKWISE, HOPPER_STAND_IN, OWN)
def test_a_narrow_table_is_summed_in_float32(route):
    q, k, v = normal(*[(1, 600, 2, 32)] * 3)

    def gradient(table):
        def total(table):
            score = lambda s, b, h, q, k: s + table[jnp.clip(k - q, -1, 1) + 1]  # noqa: E731
            return route.attention(q, k, v, score_mod=score, return_residual=True)[1].sum()

        return jax.grad(total)(table)

    narrow = gradient(jnp.zeros(3, jnp.bfloat16))
    assert narrow.dtype == jnp.bfloat16
    assert_close(narrow, gradient(jnp.zeros(3)))


@jax.custom_vjp
def with_a_clipped_gradient(x):
    return x


with_a_clipped_gradient.defvjp(lambda x: (x, None), lambda _, dx: (dx.clip(-1e-3, 1e-3),))
BEYOND_THE_KERNELS = {
    "dot_general on arrays": Functions(
        lambda t, s, b, h, q, k: s + t["x"][q] @ t["x"][k] / 8, shapes={"x": ("S", 20)}
    ),
    "digamma": Functions(
        lambda t, s, b, h, q, k: jax.lax.digamma(s * s + 1) + t["x"][h], shapes={"x": ("N",)}
    ),
    "sort on arrays": Functions(mask=lambda t, b, h, q, k: jnp.sort(jnp.stack([q, k, 50]))[1] != q),
}


@pytest.mark.parametrize("primitive", BEYOND_THE_KERNELS)
@on(BLOCKWISE)
def test_any_other_function_runs_on_xla(primitive, route):
    case = Case(primitive, lengths=(300, 300), functions=BEYOND_THE_KERNELS[primitive])
    case.check(route)
    (call,) = jax_fattn.explain_calls(case.train, *case.inputs(), None, device="H100")
    assert call.backward_engine == "xla" and f"the primitive {primitive}" in " ".join(call.reasons)


@on(BLOCKWISE)
def test_complex_terms_get_their_gradient(route):
    def score(t, s, b, h, q, k):
        return s + (jnp.exp(1j * t["angle"][q]) * jnp.exp(-1j * t["angle"][k])).real

    Case("complex", functions=Functions(score, shapes={"angle": ("S",)})).check(route)


def gate_of_a_row(t, s, b, h, q, k):
    total = jnp.cumsum(t["gate"][b, h]) / 9
    return s + total[q] - total[k] + total[(q + k) % 5]


@on(HOPPER_STAND_IN)
def test_a_ragged_call_makes_a_sequences_table_once(route):
    def case(tokens):
        functions = Functions(gate_of_a_row, shapes={"gate": ("B", "N", "S")})
        return Case("rows", (), (tokens, tokens), ragged=([40, 9, 70],) * 2, functions=functions)

    def bytes_for(tokens):
        attend = jax.jit(case(tokens).attend, static_argnums=2)
        program = attend.lower(*case(tokens).inputs()[:2], route.implementation).compile()
        return program.memory_analysis().temp_size_in_bytes

    case(128).check(route)
    assert bytes_for(8192) < 2.5 * bytes_for(4096)


@on(HOPPER_STAND_IN, OWN, PORTABLE)
def test_a_weight_may_be_infinite_where_its_pair_is_hidden(route):
    arrays = *normal(*[(1, 200, 2, 64)] * 3), np.float32([0.1, 0.02])

    def attend(is_causal, q, k, v, slope):
        def score(s, b, h, i, j):
            return s + slope[h] * jnp.where((j <= i) | is_causal, jnp.float32(j - i), -jnp.inf)

        return route.attention(q, k, v, score_mod=score, is_causal=is_causal)

    assert_close(
        *(jax.jit(with_gradients(functools.partial(attend, x)))(*arrays) for x in (False, True))
    )


@on(BLOCKWISE)
def test_a_custom_vjp_gets_the_true_cotangent(route):
    functions = Functions(lambda t, s, b, h, q, k: with_a_clipped_gradient(s))
    case = dataclasses.replace(BY_FUNCTION[0], functions=functions)
    case.check(route)
    (call,) = jax_fattn.explain_calls(case.train, *case.inputs(), None, device="H100")
    assert (call.forward_engine, call.backward_engine) == ("hopper", "xla")


@on(HOPPER_STAND_IN)
@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
def test_python_floats_keep_their_64_bits_under_x64(route):
    """In float32, this product would hide other keys."""
    (x,) = normal((1, 40, 1, 8))

    def mask_mod(b, h, q, k):
        return k * 1.00000001 > q

    with jax.enable_x64():
        index = np.arange(40)
        expected = jax_fattn.attention(
            x, x, x, mask=mask_mod(0, 0, index[:, None], index), implementation="xla"
        )
        assert_close(jax_fattn.attention(x, x, x, mask_mod=mask_mod), expected)
