"""Random problems of any size as traced programs, which need no values."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fattn._check.drawn import Dice, Scope, drawn_case
from jax_fattn._check.serving import ServingCase
from jax_fattn._transforms.marks import marking

Shape = jax.ShapeDtypeStruct
_USUAL_SIZES = (64, 128) * 40 + (32, 192, 256, 512) * 10
_SCOPE = Scope(
    batches=((1,), (1,), (2,), (5,), (64,), (2, 3)),
    groups=(1, 1, 1, 1, 2, 4, 5, 8, 32, 128),
    sizes=(*_USUAL_SIZES, *range(8, 257, 8), *range(1, 577, 19), 576),
    most_pairs=float("inf"),
    most_elements=float("inf"),
    most_dropout_calls=float("inf"),
)


def random_call(seed):
    """Gives a case, an implementation, and whether a bias is trained."""
    dice = Dice(seed, 0, 2)
    longest = dice.pick(300, 5000, 32768)
    # Most real calls have few options, and cuDNN has kernels of their own for those.
    share, queries = dice.pick(0.2, 0.8, 1.8), dice.pick(8, longest, longest, longest)
    scope = dataclasses.replace(_SCOPE, longest=(queries, longest), option_share=share)
    case = drawn_case(seed, scope)
    kind = "training" if case.ragged else dice.pick(*["training"] * 6, "dense", "paged", "FP8")
    if kind == "paged":
        kept = {x: getattr(case, x) for x in ("lengths", "heads", "sizes", "causal", "cap")}
        page_size = dice.pick(1, 2, 8, 16, 16, 48, 64, 128, 256, 1024, dice.up_to(100))
        case = ServingCase(case.name, case.batch[:1], **kept, page_size=page_size)
    elif kind != "training":
        dtype = dice.pick(jnp.float8_e4m3fn, jnp.float8_e5m2) if kind == "FP8" else case.dtype
        unheld = {"dropout": 0.0, "blocks": None, "trains_alibi": False, "dtype": dtype}
        case = ServingCase(**vars(case) | unheld | {"bias_dtype": case.bias_dtype or case.dtype})
    return case, dice.pick(None, "cudnn"), dice.chance(0.6)


def jaxpr_of(case, implementation="cudnn", trains_bias=True):
    page_size = getattr(case, "page_size", None)
    empty = {"lengths": (0, 0), "bias": None, "mask": None, "blocks": None}
    unpaged = {"page_size": None} if page_size else {}
    arrays, data, (_, dresidual) = dataclasses.replace(case, **empty, **unpaged).inputs()
    for name in ("query", "key", "value"):
        tokens = case.lengths[name != "query"]
        arrays[name] = Shape((*case.batch, tokens, *arrays[name].shape[-2:]), case.dtype)
    if case.bias:
        (arrays if trains_bias else data)["bias"] = Shape(case.bias, case.bias_dtype or case.dtype)
    for name, x in (("mask", case.mask), ("block_mask", case.blocks)):
        data |= {} if x is None else {name: Shape(getattr(x, "shape", x), bool)}
    if page_size:
        table = Shape((*case.batch, -(-case.lengths[1] // page_size)), jnp.int32)
        data = {"page_table": table, "key_value_seq_lengths": Shape(case.batch, jnp.int32)}
        for name in ("key", "value"):
            shape = (table.size, page_size, *arrays[name].shape[-2:])
            data[f"{name}_pages"] = Shape(shape, case.dtype)
    rows = arrays["query"].shape[:-1]
    dout = Shape((*rows, case.sizes[1]), case.dtype)
    cotangents = dout, None if dresidual is None else Shape(rows, jnp.float32)
    with marking(object()):  # The program then shows its backward.
        train = jax.make_jaxpr(lambda *x: case.train(*x, implementation))
        return train(arrays, data, cotangents).jaxpr
