"""Forward mode and second derivatives, beside our own forward and training step."""

import dataclasses
import functools
import importlib.util
from collections.abc import Iterator

import jax
from jax import Array

from benchmarks.harness.race import Race
from benchmarks.harness.races import race_of, torch_runner
from benchmarks.harness.results import OURS
from benchmarks.harness.workloads import Inputs, Workload
from benchmarks.peers import flash_hog_call
from benchmarks.peers.contenders import Contender, ours

ROWS = [
    Workload("video_128", 1, 16384, (12, 12), (128, 128)),
    Workload("video_64", 1, 16384, (12, 12), (64, 64)),
    Workload("images_64", 256, 256, (16, 16), (64, 64)),
    Workload("images_72", 128, 256, (16, 16), (72, 72)),
    Workload("images_128", 128, 256, (16, 16), (128, 128)),
    Workload("causal_128", 1, 8192, (12, 12), (128, 128), causal=True),
]
_ARRAYS = ("query", "key", "value")
_MOST_UNFUSED_TOKENS = 4096


def derivative_races() -> Iterator[Race]:
    """Each row has a process of its own."""
    for w in (dataclasses.replace(x, name=f"derivatives {x.name}") for x in ROWS):
        yield from (race_of(w, {OURS: ours}, training) for training in (False, True))
        inputs, has_usual_heads = functools.partial(with_tangents, w), w.sizes[0] in (64, 128)
        contenders: dict[str, Contender] = {OURS: ours}
        if w.tokens <= _MOST_UNFUSED_TOKENS:
            contenders["jax.nn"] = _unfused
        tangents, products = (
            Race(
                f"{w.name}/{name}",
                inputs,
                {n: functools.partial(step, c, w) for n, c in contenders.items()},
            )
            for name, step in (("jvp", jvp), ("hessian product", hessian_product))
        )
        if has_usual_heads and importlib.util.find_spec("jvp_flash_attention"):
            runner = functools.partial(torch_runner, "jvp_flash_attention", w, False)
            tangents.outside_jax = {"jvp_flash_attention": runner}
        yield from (tangents, products)
        if has_usual_heads and importlib.util.find_spec("flash_hog"):
            steps = {OURS: functools.partial(_backward_of_backward, w)} | {
                f"flash-hog {tile}": functools.partial(flash_hog_call.backward_of_backward, tile, w)
                for tile in flash_hog_call.TILES
            }
            yield Race(f"{w.name}/backward of backward", inputs, steps)


def with_tangents(w: Workload) -> Inputs:
    x = w.inputs()
    return x | {f"t{name}": x[name][:, ::-1, :, ::-1] for name in _ARRAYS}


def _unfused(w: Workload, x: Inputs) -> Array:
    """Its cuDNN route has neither of these derivatives."""
    return jax.nn.dot_product_attention(*(x[name] for name in _ARRAYS), is_causal=w.causal)


def _arrays(x: Inputs, prefix: str = "") -> Inputs:
    return {name: x[prefix + name] for name in _ARRAYS}


def jvp(contender: Contender, w: Workload, x: Inputs) -> Inputs:
    out, tout = jax.jvp(lambda y: contender(w, x | y), [_arrays(x)], [_arrays(x, "t")])
    return {"out": out, "tout": tout}


def hessian_product(contender: Contender, w: Workload, x: Inputs) -> tuple[Inputs, Inputs]:
    """It gives the gradient too. The loss is not linear in the output, so its cotangent moves."""

    def gradient(y: Inputs) -> Inputs:
        out, pullback = jax.vjp(lambda y: contender(w, x | y), y)
        return pullback(out - x["dout"])[0]

    return jax.jvp(gradient, [_arrays(x)], [_arrays(x, "t")])


def _backward_of_backward(w: Workload, x: Inputs) -> Inputs:
    def backward(y: Inputs, dout: Array) -> Inputs:
        return jax.vjp(lambda y: ours(w, x | y), y)[1](dout)[0]

    grads, dout = jax.vjp(backward, _arrays(x), x["dout"])[1](_arrays(x, "t"))
    return grads | {"dout": dout}
