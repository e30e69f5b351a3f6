import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fattn._check.reference import Reference
from tests.support import cases
from tests.support.cases import BIASED, CASES, FAULTS, OPTIONS, RAGGED
from tests.support.hopper_cases import HOPPER_CASES, SEVERAL_LAUNCHES
from tests.support.problems import Case
from tests.support.routes import (
    BLOCKWISE,
    CUDNN,
    HOPPER_STAND_IN,
    OWN,
    PLAIN,
    PORTABLE,
    PORTABLE_STAND_IN,
    STAND_IN,
    on,
)

MIXES = [case for case in CASES if case.name.startswith("mix")]


@pytest.mark.parametrize("case", CASES, ids=str)
@on(STAND_IN, HOPPER_STAND_IN, CUDNN)
def test_case(case, route):
    case.check(route)


# To XLA, a few queries and a mask with structure are cases like any other.
@pytest.mark.parametrize(
    "case", [*cases.PLAIN, *RAGGED, *BIASED, *OPTIONS, *FAULTS, *MIXES], ids=str
)
@on(BLOCKWISE)
def test_case_on_xla(case, route):
    case.check(route)


# The forward is that of the test above, and the mixes pair every option with every other.
@pytest.mark.parametrize("case", [*RAGGED[-4:-2], *FAULTS, *MIXES], ids=str)
@on(PLAIN)
def test_case_differentiated_by_jax(case, route):
    case.check(route)


@pytest.mark.parametrize("case", MIXES, ids=str)
@on(PORTABLE_STAND_IN, PORTABLE)
def test_case_on_the_portable_kernels(case, route):
    case.check(route)


@pytest.mark.parametrize("case", HOPPER_CASES, ids=str)
@pytest.mark.usefixtures("kernels_of_long_rows")
@on(OWN)
def test_case_on_our_own_backward(case, route):
    case.check(route)


@on(HOPPER_STAND_IN, OWN)
def test_more_spans_than_one_launch_takes(route):
    SEVERAL_LAUNCHES.check(route)


@pytest.mark.parametrize(
    "case",
    [
        Case("float32", dtype=jnp.float32, lengths=(300, 203), heads=(4, 2), causal=True, cap=5.0),
        Case("float32, bias", dtype=jnp.float32, bias=(2, 1, 128), sinks=True, residual=True),
        Case("window off the diagonal", window=(9, -1)),
        Case(
            "several blocks",
            lengths=(600, 301),
            bias=(1, 2, 600, 301),
            mask=(2, 1, 1, 301),
            dropout=0.2,
            cap=3.0,
        ),
        Case(
            "several blocks, packed",
            batch=(1,),
            lengths=(530, 530),
            bias=(530,),
            ids=[np.arange(530) // 200],
            window=(150, 9),
        ),
        Case("head size 512", sizes=(512, 512)),
    ],
    ids=str,
)
@on(PLAIN, BLOCKWISE)
def test_case_beyond_cudnn(case, route):
    case.check(route)


@pytest.mark.parametrize(
    "case",
    [
        Case("skipped tiles", batch=(1,), lengths=(600, 2100), window=(260, 800), bias=(600, 2100)),
        Case(
            "skipped tiles, bottom right",
            batch=(1,),
            lengths=(700, 3100),
            window=(900, 0),
            bias=(3100,),
            bottom_right=True,
        ),
    ],
    ids=str,
)
@on(BLOCKWISE)
def test_the_xla_backward_skips_tiles(case, route):
    case.check(route)


def test_reference_agrees_with_jax_nn():
    case = Case("jax.nn", dtype=np.float32, heads=(4, 2), window=(30, 5), bias=(4, 128, 128))
    arrays, data, (dout, _) = case.inputs()
    with jax.default_matmul_precision("highest"):
        out, pullback = jax.vjp(
            lambda arrays: jax.nn.dot_product_attention(**arrays, local_window_size=(30, 5)), arrays
        )
        results = {"out": out, **{f"d{name}": x for name, x in pullback(dout)[0].items()}}
    reference = Reference(**arrays, dout=dout, visible=case.visible(data))
    assert reference.mismatches(results, np.float32) == []


def test_criterion_rejects_small_errors_and_nan():
    arrays, _, (dout, _) = Case("criterion").inputs()
    reference = Reference(**arrays, dout=dout)
    exact = reference.compute()["dkey"]
    assert reference.mismatches({"dkey": exact}, jnp.bfloat16) == []
    assert reference.mismatches({"dkey": exact * 1.05}, jnp.bfloat16)
    assert reference.mismatches({"dkey": np.where(exact > 0.5, np.nan, exact)}, jnp.bfloat16)
