"""The table of docs/reference/fused.md, against `explain` and against the GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import ROOT, assert_close, normal, with_gradients
from tests.support.routes import CUDNN, on, own_engine

TABLE = re.findall(
    r"^\| (.+) \| `(.+)` \| (\w+) \| (\w+) \|$",
    (ROOT / "docs/reference/fused.md").read_text(),
    re.M,
)
each_row = pytest.mark.parametrize(
    ("code", "engines"), [(r[1], r[2:]) for r in TABLE], ids=[r[0] for r in TABLE]
)


def documented_call(code):
    options = eval(f"dict({code})", {"np": np, "jax": jax})
    size, v_size = options.pop("sizes", (64, 64))
    dtype = jnp.dtype(options.pop("dtype", "bfloat16"))
    arrays = normal(*[(2, 256, 4, n) for n in (size, size, v_size)], dtype=dtype)
    return dict(zip(("query", "key", "value"), arrays, strict=True)) | options


@each_row
def test_the_manual_agrees_with_explain(code, engines):
    found = jax_fattn.explain(**documented_call(code), device="H100")
    assert (found.forward_engine, found.backward_engine or "none") == engines


@each_row
@pytest.mark.filterwarnings("ignore::jax_fattn.FallbackWarning")
@on(CUDNN)
def test_the_manual_agrees_with_the_gpu(route, code, engines):
    call = documented_call(code)
    trained = {name: call[name] for name in ("query", "key", "value", "bias") if name in call}

    def results(**changes):
        def attend(x):
            return jax_fattn.attention(**call | changes | x)

        if engines[1] == "none":
            return attend({})
        # Two orders of TF32 products would differ by far more than a step of float32.
        with jax.default_matmul_precision("highest" if call["query"].dtype == np.float32 else None):
            return jax.jit(with_gradients(attend))(trained)

    actual = jax.block_until_ready(results())
    if own_engine() != "hopper":
        found = jax_fattn.explain(**call)
        engines = found.forward_engine, found.backward_engine or "none"
    said = zip(("forward", "backward"), engines, strict=True)
    assert route.ran() == {(direction, x) for direction, x in said if x not in ("xla", "none")}
    expected = results(implementation="xla", dropout_rate=0.0)
    if not (rate := call.get("dropout_rate")):
        return assert_close(actual, expected)
    # Engines draw different masks. For independent values, any mask moves the output this far.
    out, whole = np.float32(actual[0]), np.float32(expected[0])
    moved = np.linalg.norm(out - whole) / np.linalg.norm(whole)
    assert moved == pytest.approx((rate / (1 - rate)) ** 0.5, rel=0.1)
