"""What an engine is asked, and what it answers."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp

from jax_fattn._engines.tuning import Tuning, current
from jax_fattn._ffi.custom_call import Site
from jax_fattn._ffi.hardware import Hardware
from jax_fattn._problem import Cotangents, Operands, Options
from jax_fattn._problem.tangents import Moves

Engine = Literal["hopper", "portable", "cudnn", "xla"]  # The fastest comes first.
Implementation = Engine | None
OWN_ENGINES = ("hopper", "portable")

# These change no result, so an engine may ignore them.
_HINTS = {
    "implementation",
    "value_head_size",
    "max_segments",
    "has_other_keys",
    "mask_form",
    "origin",
    "traced_at",
    "chunk_starts",
    "chunk_left",
}
_ARGUMENTS = {
    "mask_bits": "mask",
    "window": "a traced local_window_size",
    "key_block_size": "key_indices",
    "return_key_weights": "key_indices",
    "cache_factors": "an FP8 cache",
    "seeds": "dropout_rate",
    "slopes": "alibi_slopes",
    "counts_from_end": "alibi_slopes",
    "position_offsets": "alibi_slopes",
    "scales": "a traced scale",
    "shared_dropout": "broadcast_dropout",
    "reproducible": "reproducible=True",
}


class Finding(NamedTuple):
    name: str
    text: str


@dataclasses.dataclass(frozen=True)
class Request:
    """One direction of a problem, where it is being lowered. Its arrays are tracers."""

    operands: Operands
    options: Options
    hardware: Hardware | None  # It is None for a device that is no CUDA GPU.
    site: Site
    cotangents: Cotangents | None = None  # Given for a backward. A tangent gets all but `dout`.
    moves: Moves | None = None  # Given for a tangent or a second derivative.
    with_residual: bool = False
    with_remainders: bool = False  # A backward follows. It comes with the residual.
    with_dbias: bool = False
    with_dslopes: bool = False
    trained_terms: tuple[int, ...] = ()  # These terms of the score_mod get a gradient.
    has_finite_padding: bool = False  # Its lengths were found in a mask.
    mapped_dims: int = 0  # How many batch dimensions come from vmap.
    # The GPU is not yet known. If it turns out to be a Hopper, our backward is the better.
    prefers_hopper: bool = False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def as_backward(self) -> Self:
        """The request that may follow this forward."""
        given = self.operands
        out = jnp.zeros((*given.query.shape[:-1], given.value.shape[-1]), given.query.dtype)
        residual = jnp.zeros((*given.batch, given.q_heads, given.q_len), jnp.float32)
        return self.replace(
            operands=given._replace(sinks=None),
            options=self.options.without_extras(),
            cotangents=Cotangents(out, residual, out),
            with_remainders=False,
            with_dbias=given.bias is not None,
        )

    def as_forward(self) -> Self:
        """The request that came before this derivative."""
        wanted: dict[str, Any] = {"with_dbias": False, "with_dslopes": False, "trained_terms": ()}
        return self.replace(
            cotangents=None, moves=None, with_residual=True, with_remainders=True, **wanted
        )

    @property
    def is_backward(self) -> bool:
        return self.cotangents is not None

    @property
    def is_trained(self) -> bool:
        return self.is_backward or self.with_remainders

    @property
    def is_default_on_a_known_gpu(self) -> bool:
        """Then NaN past a length stays out, as in our own kernels, whichever engine runs it."""
        is_known = self.hardware is not None and self.hardware.arch is not None
        return is_known and self.options.implementation is None

    @property
    def is_on_hopper(self) -> bool:
        return self.hardware is not None and self.hardware.arch == 90

    @property
    def is_wide(self) -> bool:
        return self.operands.query.dtype == "float32"

    @property
    def tuning(self) -> Tuning:
        return current()

    @property
    def multiprocessors(self) -> int:
        assert self.hardware is not None
        return self.hardware.multiprocessors

    def beyond(self, supported: Collection[str], who: str = "it") -> list[Finding]:
        """A finding for each operand and option that is in use, and not among `supported`."""
        used = [name for name, x in self.operands._asdict().items() if x is not None]
        fields = dataclasses.fields(self.options)
        used += [f.name for f in fields if getattr(self.options, f.name) != f.default]
        if "score" not in supported:  # Then the engine lists each of its options.
            used.remove("score")
            used += [name for name, x in vars(self.options.score).items() if x is not None]
        names = [_ARGUMENTS.get(x, x) for x in used if x not in supported and x not in _HINTS]
        return [Finding(name, f"{who} does not take {name}.") for name in dict.fromkeys(names)]


@dataclasses.dataclass(frozen=True)
class Refusal:
    findings: tuple[Finding, ...]  # Each text is a reason, and a remedy if there is one.


@dataclasses.dataclass(frozen=True)
class Plan:
    engine: Engine
    # Emits the computation, and gives `Results`, or its first two, or `Gradients`.
    run: Callable[[], Any]
    rewrites: tuple[str, ...] = ()  # What is changed in the problem, and why.
    refusals: tuple[Finding, ...] = ()  # Why the fused engines leave it to XLA.
    wants_structure: bool = False  # It skips no work for a mask or segment ids.
    # Where the device chooses by the structure it finds, `engine` is that of the cheapest branch,
    # and these are those of the others.
    other_engines: tuple[Engine, ...] = ()
    has_variants: bool = False  # The device may find one that skips work.

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    def then(self, finish: Callable[[Any], Any], *rewrites: str) -> "Plan":
        """This plan, as the plan of the problem that this one's was rewritten from."""
        return self.replace(run=lambda: finish(self.run()), rewrites=(*rewrites, *self.rewrites))


Answer = Plan | Refusal
Planner = Callable[[Request], Answer]
