"""`mask_tiles` shows what the kernels skip, and the summaries behind it are never too bold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._check.drawn import Dice
from tests.support.helpers import abstract
from tests.support.problems import drawn_mask

pytestmark = pytest.mark.filterwarnings("ignore:.*which is read as")


def exact_kinds(visible):
    some = full = visible
    for axis in (-2, -1):
        starts = np.arange(0, visible.shape[axis], 64)
        some = np.logical_or.reduceat(some, starts, axis)
        full = np.logical_and.reduceat(full, starts, axis)
    return some.astype(int) + full


@pytest.mark.parametrize("seed", range(25))
def test_a_tile_is_what_it_is_said_to_be_or_else_said_to_be_partial(seed, monkeypatch):
    case = drawn_mask(seed)
    arrays, data, _ = case.inputs()
    monkeypatch.setattr(jax_fattn._check.case, "attention", jax_fattn.mask_tiles)
    kinds = case.attend(arrays, data, None).kinds
    assert np.all((kinds == exact_kinds(case.visible(data))) | (kinds == 1))


def test_a_mask_alone_is_sorted_exactly():
    mask = Dice(3).mask((2, 3, 500, 700))
    query, key = (
        jax.ShapeDtypeStruct((*mask.shape[:-3], n, mask.shape[-3], 8), jnp.bfloat16)
        for n in mask.shape[-2:]
    )
    kinds = jax_fattn.mask_tiles(query, key, key, mask=mask).kinds
    np.testing.assert_array_equal(kinds, exact_kinds(mask))


def test_the_picture():
    tiles = jax_fattn.mask_tiles(**abstract(), is_causal=True, key_value_seq_lengths=[256, 64])
    assert tiles.picture() == "▒···\n█▒··\n██▒·\n███▒"
    assert tiles.picture(width=2) == "▒·\n█▒"
    assert tiles.picture(row=1, head=3) == "▒···\n█···\n█···\n█···"
    assert tiles.share == 14 / 32
    assert str(tiles).startswith(f"{tiles.picture()}\n43.8% of the tiles")


def test_no_tokens_have_no_tiles():
    tiles = jax_fattn.mask_tiles(**abstract(tokens=0))
    assert tiles.kinds.shape == (2, 4, 0, 0) and tiles.picture() == ""
    assert str(tiles).startswith("0.0%")


def test_wrong_calls():
    with pytest.raises(TypeError, match="needs the values of mask"):
        jax.jit(lambda mask: jax_fattn.mask_tiles(**abstract(), mask=mask))(True)
    with pytest.raises(ValueError, match="block_mask has shape"):
        jax_fattn.mask_tiles(**abstract(), block_mask=np.ones((3, 3), bool))
    tiles = jax_fattn.mask_tiles(**abstract())
    for name, value in (("row", 2), ("head", -1), ("width", 0)):
        with pytest.raises(ValueError, match=f"{name} must be at least"):
            tiles.picture(**{name: value})
