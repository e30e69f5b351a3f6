"""Draws docs/pictures/masks.png: some masks, and the tiles that `mask_tiles` finds in them."""

import pathlib

import jax
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import jax_fattn

_TOKENS = 1024
_KINDS = {"Empty, and skipped": "white", "Partly visible": "#f5b461", "Wholly visible": "#3b6ea5"}


def masks() -> dict[str, np.ndarray]:
    query, key = np.ogrid[:_TOKENS, :_TOKENS]
    causal, ends = key <= query, [150, 500, 620]
    image = (np.minimum(query, key) >= 300) & (np.maximum(query, key) < 556)
    return {
        "Causal": causal,
        "Packed documents": causal & (np.digitize(query, ends) == np.digitize(key, ends)),
        "A window and an image": causal & (key > query - 128) | image,
        "Video frames": key // 196 <= query // 196,
    }


def main() -> None:
    x = jax.ShapeDtypeStruct((1, _TOKENS, 1, 64), "bfloat16")
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    columns = figure.subplots(2, 4, subplot_kw={"xticks": [], "yticks": []}).T
    for (above, below), (name, mask) in zip(columns, masks().items(), strict=True):
        tiles = jax_fattn.mask_tiles(x, x, x, mask=mask)
        above.imshow(mask, cmap="Greys", vmax=1.5)
        above.set_title(name, fontsize=10)
        colours = ListedColormap(list(_KINDS.values()))
        below.pcolormesh(tiles.kinds[0, 0], cmap=colours, vmin=0, vmax=2, ec="lightgrey", lw=0.3)
        below.set(aspect=1, xlabel=f"{tiles.share:.0%} of the tiles")
        below.invert_yaxis()
    columns[0][0].set(ylabel="Queries", xlabel="Keys")
    handles = [Patch(fc=colour, ec="grey", label=kind) for kind, colour in _KINDS.items()]
    figure.legend(handles=handles, ncols=3, frameon=False, loc="outside lower center")
    path = pathlib.Path(__file__).parent.parent / "docs/pictures/masks.png"
    figure.savefig(path, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
