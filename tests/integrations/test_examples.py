import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import decoder, gemma4_layers, gpt2, indexer, serve_gpt2
from jax_fattn._ffi import hardware
from jax_fattn.flax import make_attention_fn
from tests.support.helpers import ROOT, run_python
from tests.support.routes import BLOCKWISE, CUDNN, HOPPER, OWN, on


def test_quickstart():
    printed = run_python(ROOT / "examples" / "quickstart.py", JAX_PLATFORMS="cpu")
    assert "forward: xla" in printed and "bfloat16[2, 1024, 8, 64]" in printed


def train(attention, **environment):
    arguments = "-m", "examples.train_decoder", "--small", "--steps", 30, "--attention", attention
    return np.float64(re.findall(r"loss (\S+) -> (\S+),", run_python(*arguments, **environment))[0])


@pytest.mark.slow
def test_the_decoder_learns_as_with_flax_attention():
    ours, stock = (train(attention, JAX_PLATFORMS="cpu") for attention in ("jax_fattn", "flax"))
    assert ours[1] < 0.8 * ours[0]
    np.testing.assert_allclose(ours, stock, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_examples_on_a_gpu():
    engine = {90: "hopper", 100: "cudnn", 103: "cudnn"}.get(hardware.local_gpu().arch, "portable")
    assert f"forward: {engine}" in run_python(ROOT / "examples" / "quickstart.py")
    first, last = train("jax_fattn", PYTHONWARNINGS="error:jax_fattn is using")
    assert last < 0.8 * first


@pytest.mark.slow
def test_gpt2_says_the_same_as_with_flax_attention():
    parameters = gpt2.pretrained_parameters()
    prompt = jnp.array([464, 3139, 286, 4881, 318])  # The capital of France is
    models = gpt2.GPT2(), gpt2.GPT2(nn.dot_product_attention)
    with jax.numpy_rank_promotion("allow"):
        (text, logits), (stock_text, stock) = (
            gpt2.generate(m, parameters, prompt, 12) for m in models
        )
        at_once = models[0].apply({"params": parameters}, text[None], jnp.arange(len(text))[None])
    np.testing.assert_array_equal(text, stock_text)
    np.testing.assert_allclose(logits, stock, rtol=1e-4)
    np.testing.assert_allclose(at_once[0, :-1], stock, rtol=1e-4)


@pytest.mark.slow
def test_gpt2_from_the_command_line():
    printed = run_python(
        "-m", "examples.gpt2", "One, two, three,", "--tokens", 4, JAX_PLATFORMS="cpu"
    )
    assert printed == "One, two, three, four, five,\n"


@on(CUDNN, OWN)
@pytest.mark.slow
def test_gpt2_decodes_on_the_fused_path(route):
    parameters, prompt = gpt2.random_parameters(), jnp.arange(100, 140)
    models = [
        gpt2.GPT2(make_attention_fn(implementation=route.implementation), jnp.bfloat16),
        gpt2.GPT2(nn.dot_product_attention, jnp.bfloat16),
        gpt2.GPT2(nn.dot_product_attention),
    ]
    ours, stock, exact = (np.float32(gpt2.generate(m, parameters, prompt, 0)[1]) for m in models)
    assert np.abs(ours - exact).max() <= 2 * np.abs(stock - exact).max()
    route.assert_ran("forward")


def greedy_margins(parameters, prompts, texts):
    """How far each new token's logit is below the best, with plain attention in float32."""
    longest = max(map(len, texts))
    tokens = np.array([text + [0] * (longest - len(text)) for text in texts])
    with jax.default_matmul_precision("highest"):
        plain = jax.jit(gpt2.GPT2(nn.dot_product_attention).apply)
        logits = np.asarray(plain({"params": parameters}, tokens, np.arange(longest)[None]))
    return [
        row[i - 1].max() - row[i - 1, text[i]]
        for row, prompt, text in zip(logits, prompts, texts, strict=True)
        for i in range(len(prompt), len(text))
    ]


def served_margins(dtype, parameters):
    # More requests than run at once, and prompts that take several steps.
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 5000, size).tolist() for size in (3, 70, 1, 33, 16, 5)]
    with jax.numpy_rank_promotion("allow"):
        texts = dict(serve_gpt2.serve(dtype, jax.device_put(parameters), prompts, 6))
        return greedy_margins(parameters, prompts, [texts[i] for i in range(len(prompts))])


@pytest.mark.slow
def test_the_server_gives_the_greedy_tokens_of_plain_attention():
    assert served_margins(jnp.float32, gpt2.pretrained_parameters()) == [0] * 36
    assert serve_gpt2.step._cache_size() == 1


@pytest.mark.slow
def test_the_server_from_the_command_line():
    arguments = "-m", "examples.serve_gpt2", "One, two, three,", "--tokens", 4, "--check"
    printed = run_python(*arguments, JAX_PLATFORMS="cpu")
    assert printed == "0: 'One, two, three, four, five,'\n   the same as with plain attention\n"


@on(OWN)
@pytest.mark.slow
def test_the_server_on_our_kernels(route):
    """The best logits are about 4, so two that are rounded to bfloat16 can swap within 2/32."""
    assert max(served_margins(jnp.bfloat16, gpt2.random_parameters())) <= 2 / 32
    route.assert_ran("forward")


def test_triangle_attention_from_the_command_line():
    printed = run_python("-m", "examples.triangle_attention", JAX_PLATFORMS="cpu")
    fused, plain = map(float, re.findall(r"loss (\S+), \S+ ms, \S+ MiB", printed))
    assert fused == pytest.approx(plain, rel=0.01)


def mean_flow(*arguments, **environment):
    printed = run_python("-m", "examples.mean_flow", *arguments, **environment)
    return np.float64(re.findall(r"loss (\S+) -> (\S+),", printed)[0])


@pytest.mark.slow
def test_mean_flow_learns_as_with_jax_nn():
    ours, stock = (
        mean_flow("--small", "--attention", x, JAX_PLATFORMS="cpu") for x in ("jax_fattn", "jax.nn")
    )
    assert ours[1] < 0.8 * ours[0]
    np.testing.assert_allclose(ours, stock, rtol=0.02)


@pytest.mark.slow
@on(BLOCKWISE, OWN)
def test_gemma_4s_layers_match_plain_attention(route):
    size = dataclasses.replace(gemma4_layers.SMALL, tokens=512 if route.needs_gpu else 64)
    batch = next(decoder.packed_batches(size, rows=2))
    models = [
        gemma4_layers.Model(size, gemma4_layers.ATTENTIONS[x]) for x in ("jax.nn", "jax_fattn")
    ]
    with jax.numpy_rank_promotion("allow"):
        parameters = models[0].lazy_init(jax.random.key(0), jax.eval_shape(lambda: batch))
        state = parameters, gemma4_layers.OPTIMIZER.init(parameters)
        step = jax.jit(gemma4_layers.train_step, static_argnums=0)
        plain, ours = (step(x, state, batch)[1:] for x in models)
    np.testing.assert_allclose(ours, plain, rtol=0.02)
    route.assert_ran("forward", "backward")


@pytest.mark.slow
@on(BLOCKWISE, HOPPER)
def test_an_indexer_learns_to_find_the_planted_key(route):
    size, steps = (indexer.FULL, 1000) if route.needs_gpu else (indexer.SMALL, 300)
    with jax.numpy_rank_promotion("allow"):
        errors, shares = indexer.train(size, steps)
    assert shares[0] < 0.25 and shares[-1] > 0.98
    assert errors[-1] < 0.35 * errors[0]
    route.assert_ran("forward", "backward")
