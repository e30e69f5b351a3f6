"""Other people's models, whose attention is swapped, against their own results."""

import functools
import importlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from examples import equinox_model
from tests.support.helpers import assert_close, normal, run_python
from tests.support.routes import BLOCKWISE, OWN, on


@pytest.fixture(autouse=True)
def as_their_authors_run_them():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def gemma3():
    pytest.importorskip("gemma", reason="needs the extra gemma")
    return importlib.import_module("examples.gemma3")


@on(BLOCKWISE, OWN)
@pytest.mark.slow
def test_gemma_3_with_images_gives_its_own_loss_and_gradients(gemma3, route):
    model = gemma3.small_model()
    text, images = gemma3.random_batch(model, 128)
    variables = jax.jit(model.init)(jax.random.key(0), text, images=images)
    train = jax.value_and_grad(functools.partial(gemma3.loss_of, model))
    assert jax_fattn.explain_calls(train, variables, text, images) == []
    expected = jax.jit(train)(variables, text, images)
    with gemma3.fused():
        # The encoder's layer, one with a window, and one without.
        assert len(jax_fattn.explain_calls(train, variables, text, images)) == 3
        assert_close(jax.jit(train)(variables, text, images), expected)
    route.assert_ran("forward", "backward")


@pytest.mark.slow
def test_gemma_3_from_the_command_line(gemma3):
    printed = run_python("-m", "examples.gemma3", JAX_PLATFORMS="cpu")
    stock, ours = np.float64(re.findall(r"loss (\S+), gradient (\S+),", printed))
    np.testing.assert_allclose(ours, stock, rtol=1e-3)


@on(BLOCKWISE, OWN)
def test_an_equinox_model_gives_its_own_loss_and_gradients_and_learns(route):
    """Both get the same weights, since training would amplify their roundings."""
    stock = equinox_model.LanguageModel(jax.random.key(0))
    ours = equinox_model.fused(stock)
    batch = jax.random.randint(jax.random.key(1), (3, 150), 0, 50), jnp.array([0, 70, 149])
    train = eqx.filter_jit(eqx.filter_value_and_grad(equinox_model.loss_of))
    assert_close(train(ours, *batch), train(stock, *batch))
    first, *_, last = equinox_model.train(ours)
    assert last < first / 2
    route.assert_ran("forward", "backward")


def test_an_equinox_layer_keeps_its_checkpoints_masks_and_dropout(tmp_path):
    stock, other = (
        eqx.nn.MultiheadAttention(2, 16, key_size=8, value_size=8, vo_size=4, dropout_p=0.5, key=x)
        for x in jax.random.split(jax.random.key(0))
    )
    eqx.tree_serialise_leaves(tmp_path / "layer", stock)
    ours = eqx.tree_deserialise_leaves(tmp_path / "layer", equinox_model.fused(other))
    x, memory, noise = normal((5, 16), (7, 8), (2, 5, 7), dtype=jnp.float32)
    arguments = x, memory, memory, 1.0 * (noise > -1)
    assert equinox_model.fused(ours).num_heads == 2
    expected = stock(*arguments, inference=True)
    assert_close(eqx.nn.inference_mode(ours)(*arguments), expected)
    assert not jnp.allclose(ours(*arguments, key=jax.random.key(1)), expected, atol=0.01)
