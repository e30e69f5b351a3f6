import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import gpt2
from jax_fattn._ffi import hardware
from tests.helpers import ROOT, run_python
from tests.routes import CUDNN, on


def test_quickstart():
    printed = run_python(ROOT / "examples" / "quickstart.py", JAX_PLATFORMS="cpu")
    assert "forward: xla" in printed and "bfloat16[2, 1024, 8, 64]" in printed


def train(attention, **environment):
    arguments = "-m", "examples.train_decoder", "--small", "--steps", 30, "--attention", attention
    return np.float64(re.findall(r"loss (\S+) -> (\S+),", run_python(*arguments, **environment))[0])


def test_the_decoder_learns_as_with_flax_attention():
    ours, stock = (train(attention, JAX_PLATFORMS="cpu") for attention in ("jax_fattn", "flax"))
    assert ours[1] < 0.8 * ours[0]
    np.testing.assert_allclose(ours, stock, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_examples_on_a_gpu():
    engine = "hopper" if hardware.local_gpu().arch == 90 else "cudnn"
    assert f"forward: {engine}" in run_python(ROOT / "examples" / "quickstart.py")
    first, last = train("jax_fattn", PYTHONWARNINGS="error:jax_fattn is using")
    assert last < 0.8 * first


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


def test_gpt2_from_the_command_line():
    printed = run_python(
        "-m", "examples.gpt2", "One, two, three,", "--tokens", 4, JAX_PLATFORMS="cpu"
    )
    assert printed == "One, two, three, four, five,\n"


@on(CUDNN)
@pytest.mark.slow
def test_gpt2_decodes_on_the_fused_path(route):
    parameters, prompt = gpt2.random_parameters(), jnp.arange(100, 140)
    models = [
        gpt2.GPT2(dtype=jnp.bfloat16),
        gpt2.GPT2(nn.dot_product_attention, jnp.bfloat16),
        gpt2.GPT2(nn.dot_product_attention),
    ]
    ours, stock, exact = (np.float32(gpt2.generate(m, parameters, prompt, 0)[1]) for m in models)
    assert np.abs(ours - exact).max() <= 2 * np.abs(stock - exact).max()
    route.assert_ran("forward")
