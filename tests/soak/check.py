"""Runs one program's problems, and compares them with a reference that the device computes."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from jax_fattn._check.reference import Reference
from jax_fattn._check.serving import ServingCase
from tests.soak.problems import EightBitCase, implementation_of, problem
from tests.support.eight_bits import MODES
from tests.support.routes import tuned
from tests.support.server_steps import ServerStep

_STATIC = (
    "scale",
    "soft_cap",
    "has_tf32",
    "has_wide_logits",
    "has_rounded_delta",
    "shares_value",
    "xp",
)


@dataclasses.dataclass
class Report:
    program: int
    engines: str = "no engine"
    # For each problem, its worst error as a share of what is allowed.
    shares: list[float] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    has_raised: bool = False  # The GPU may then be of no more use to this process.


@functools.partial(
    jax.jit,
    static_argnums=(2, 3),
    compiler_options={
        "xla_allow_excess_precision": False,
        # These only shorten its compilation.
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
    },
)
def _errors_on_device(arrays, results, static, dtype):
    return Reference(**arrays, **dict(static)).errors(results, dtype)


def _errors(reference, results, dtype):
    if reference.score_mod or reference.key_weights:  # Each is evaluated on the host.
        return reference.errors(jax.device_get(results), dtype)
    fields = vars(dataclasses.replace(reference, xp=jnp))
    static = tuple((name, fields.pop(name)) for name in _STATIC)
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return jax.device_get(_errors_on_device(fields, results, static, dtype))


def _engines(function, *arguments):
    (found,) = jax_fattn.explain_calls(function, *arguments)
    engines = " then ".join(filter(None, (found.forward_engine, found.backward_engine)))
    return engines, "an error" in str(found).splitlines()[0]


class Program:
    def __init__(self, seed):
        first = problem(seed, 0)
        if isinstance(first, ServerStep):
            function, arguments = first.attend, (first.arguments(first.draw()),)
        else:
            function, arguments = first.train, first.inputs()
        arguments = jax.tree.map(np.asarray, arguments)
        for implementation in (implementation_of(seed), None):
            call = functools.partial(function, implementation=implementation)
            self.engines, is_refused = _engines(call, *arguments)
            if not is_refused:
                break
        self.run = jax.jit(call)
        self.unseen = 0.0 if implementation == "cudnn" else np.nan  # As the manual allows.

    def errors(self, case):
        if isinstance(case, ServerStep):
            drawn = case.draw()
            results = case.in_rows(drawn, *self.run(case.arguments(drawn, self.unseen)))
            return _errors(case.reference(drawn), results, case.dtype)
        arrays, *rest = case.inputs()
        on_device = jax.device_put(rest)

        def step(arrays):
            return self.run(arrays, *on_device)

        if isinstance(case, ServingCase):
            return {"out": (case.fp8_share(step(arrays)["out"], arrays, rest[0]), 1.0)}
        if isinstance(case, EightBitCase):
            exact = case.reference(step, arrays, *rest).compute(with_gradients=False)["out"]
            error = np.linalg.norm(np.float64(np.float32(step(arrays)["out"])) - exact)
            return {"out": (error, MODES[case.mode][2] * np.linalg.norm(exact) or 1e-30)}
        has_tf32 = case.has_tf32 and jax.default_backend() == "gpu"
        reference = dataclasses.replace(
            case.reference(step, arrays, *rest),
            has_tf32=has_tf32,
            has_rounded_delta="cudnn" in self.engines,
        )
        return _errors(reference, step(arrays), case.dtype)


def _check_problem(program, number, report):
    """Each result is held to its own problem's bound: twice the error of naive attention."""
    case = problem(report.program, number)
    shares = {name: np.divide(*x) for name, x in program.errors(case).items()}
    report.shares.append(float(np.max(list(shares.values()))))
    beyond = {result: share for result, share in shares.items() if not share <= 1}
    report.faults += [f"{case}: {name} has {x:.2f} of its bound" for name, x in beyond.items()]


def check(seed, count):
    warnings.simplefilter("ignore")  # Of fallbacks, and of masks whose shape is ambiguous.
    first, report = problem(seed, 0), Report(seed)
    is_exact = first.dtype == jnp.float32 and not first.has_tf32
    number, forced = 0, "eight bits" if isinstance(first, EightBitCase) else None
    try:
        with jax.default_matmul_precision("highest" if is_exact else None), tuned(first=forced):
            program = Program(seed)
            report.engines = program.engines
            for number in range(count):
                _check_problem(program, number, report)
    except Exception as error:
        message = " ".join(str(error).split())[:500]
        report.faults.append(f"{problem(seed, number)}: {type(error).__name__}: {message}")
        report.has_raised = True
    finally:
        jax.clear_caches()
    return report
