"""Makes every first and second derivative of four maps, on one device or on a ring.

| Map | It is linear in | Its transpose | Its derivative by the operands |
| tangent | the tangents | backward | second_tangent |
| backward | the cotangents | tangent | second |
| second | the tangents, with those of the cotangents | second, and tangent | |
| second_tangent | either set of tangents | second | |

`second` is a Hessian, and so its own transpose. Each map accounts for how the forward's saved
results move with the operands, so their tangents are ignored.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jax_fattn._problem import Operands, Results, accumulator_dtype
from jax_fattn._problem.tangents import Trained
from jax_fattn._transforms.debug_checks import checked_output_p
from jax_fattn._transforms.linear import Sparse, linear_call

CHECKPOINT_NAME = "jax_fattn_attention"
"""Saved by a `jax.checkpoint` policy, it keeps the backward from running the forward again."""

Pair = Sequence[Any]  # One is for the output, and one for the residual. None is zero.


class Saved(NamedTuple):
    """What derivatives need of a forward. All but the output are bits: see debug_checks.py."""

    out: Array
    residual: Array
    remainders: Any


class Rules(Protocol):
    """It is hashable. `wanted` has None for each operand that needs no gradient."""

    @property
    def axis_names(self) -> tuple[Any, ...]: ...

    def forward(self, operands: Operands) -> Results: ...

    def forward_and_saved(self, operands: Operands) -> tuple[Results, Saved]: ...

    def tangent(self, operands: Operands, saved: Saved, tangents: Trained) -> Pair: ...

    def backward(
        self, operands: Operands, saved: Saved, cotangents: Pair, wanted: Trained
    ) -> Trained: ...

    def second(
        self,
        operands: Operands,
        saved: Saved,
        cotangents: Pair,
        tangents: Trained,
        moved: Pair,
        wanted: Trained,
    ) -> Trained:
        """The backward's tangent. `moved` are the tangents of the cotangents."""

    def second_tangent(self, operands: Operands, tangents: Trained, outer: Trained) -> Pair: ...


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend_with(rules: Rules, operands: Operands) -> Results:
    return _attached(rules, operands, rules.forward(lax.stop_gradient(operands)), None)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend_and_save(rules: Rules, operands: Operands) -> tuple[Results, Saved]:
    return _attached(rules, operands, *rules.forward_and_saved(lax.stop_gradient(operands)))


def _attached(rules: Rules, operands: Operands, results: Results, saved: Saved | None) -> Any:
    """Before 0.12, JAX drops the rule of a `custom_jvp` in a `scan` that it has differentiated."""
    arrays, tree = jax.tree.flatten((operands, (results, saved)))
    attached = linear_call(_Attachment(rules, tree), arrays)
    return jax.tree.unflatten(jax.tree.structure((results, saved)), attached)


def named_for_checkpoints(results: Results, saved: Saved) -> tuple[Results, Saved]:
    residual, saved = checkpoint_name(
        (results.residual, saved._replace(out=results.out)), CHECKPOINT_NAME
    )
    return results._replace(out=saved.out, residual=residual), saved


def _differentiate(rules: Rules, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (operands,), (moved,) = primals, tangents
    results, saved = _attend_and_save(rules, operands)
    results, saved = named_for_checkpoints(
        results._replace(out=checked_output_p.bind(results.out)), saved
    )
    moved = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, moved)
    wanted = (True, results.residual is not None)
    out, residual = Point(rules, operands, saved).tangent(trained_leaves(operands, moved), wanted)
    zeros = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), (results, saved))
    found = {name: x for name, x in {"out": out, "residual": residual}.items() if x is not None}
    return (results, saved), (zeros[0]._replace(**found), zeros[1])


_attend_and_save.defjvp(_differentiate, symbolic_zeros=True)
attend_with.defjvp(lambda *x: tuple(y[0] for y in _differentiate(*x)), symbolic_zeros=True)


def trained_structure(operands: Operands) -> Any:
    return jax.tree.structure(Trained.of(operands))


def trained_leaves(operands: Operands, like: Operands) -> tuple[Any, ...]:
    """`like` has anything at all for each array. This picks those of the arrays in `Trained`."""
    mod = operands.score_mod
    own = Trained(*(getattr(like, name) for name in Trained._fields))
    own = own._replace(score_mod=mod and own.score_mod and own.score_mod.trained(mod.float_terms))
    return tuple(trained_structure(operands).flatten_up_to(own))


class _Arguments(NamedTuple):
    """The last four are flat, and in the order of the leaves of `Trained`, or pairs."""

    operands: Operands
    saved: Saved
    tangents: Sparse = ()
    outer: Sparse = ()
    cotangents: Sparse = ()
    moved: Sparse = ()


Wanted = tuple[bool, ...]
Kind = Literal["tangent", "backward", "second", "second_tangent"]


def _is_zero(arrays: Sparse) -> bool:
    return all(x is None for x in arrays)


def _sum(first: Sparse, second: Sparse) -> Sparse:
    return [
        y if x is None else x if y is None else x + y for x, y in zip(first, second, strict=True)
    ]


class Point(NamedTuple):
    """The four maps at some operands. Each gives None for a result that is zero or not wanted."""

    rules: Rules
    operands: Operands
    saved: Saved

    def tangent(self, tangents: Sparse, wanted: Wanted) -> Sparse:
        return self.call("tangent", wanted, tangents=tangents)

    def backward(self, cotangents: Sparse, wanted: Wanted) -> Sparse:
        return self.call("backward", wanted, cotangents=cotangents)

    def second(
        self, cotangents: Sparse, tangents: Sparse, wanted: Wanted, moved: Sparse = (None, None)
    ) -> Sparse:
        if _is_zero(cotangents) or _is_zero(tangents):
            return self.backward(moved, wanted)
        extra: dict[str, Any] = {} if _is_zero(moved) else {"moved": moved}
        return self.call("second", wanted, cotangents=cotangents, tangents=tangents, **extra)

    def second_tangent(self, tangents: Sparse, outer: Sparse, wanted: Wanted) -> Sparse:
        return self.call("second_tangent", wanted, tangents=tangents, outer=outer)

    def call(self, kind: Kind, wanted: Wanted, is_third: bool = False, **factors: Sparse) -> Sparse:
        if any(map(_is_zero, factors.values())) or not any(wanted):
            return [None] * len(wanted)
        given = _Arguments(
            self.operands, self.saved, **{name: tuple(x) for name, x in factors.items()}
        )
        arrays, tree = jax.tree.flatten(given)
        return _spread(linear_call(_Map(self.rules, kind, tree, wanted, is_third), arrays), wanted)


def _spread(results: Sparse, wanted: Wanted) -> Sparse:
    found = iter(results)
    return [next(found) if x else None for x in wanted]


@dataclasses.dataclass(frozen=True)
class _Attachment:
    """The identity on what a forward gave, with the forward's derivative by the operands."""

    rules: Rules
    tree: Any

    @property
    def axis_names(self) -> tuple[Any, ...]:
        return self.rules.axis_names

    def apply(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return jax.tree.leaves(self.tree.unflatten(arrays)[1])

    def types(self, avals: Sequence[Any]) -> Sequence[Any]:
        return self.apply(avals)

    def transposed(self, arrays: Sparse, cotangents: Sparse) -> Sparse:
        return [*[None] * (len(arrays) - len(cotangents)), *cotangents]

    def derivative(self, arrays: Sequence[Array], tangents: Sparse) -> Sparse:
        operands, (results, saved) = self.tree.unflatten(arrays)
        at = Point(self.rules, operands, saved or _attend_and_save(self.rules, operands)[1])
        moved = trained_leaves(operands, self.tree.unflatten(tangents)[0])
        out, residual = at.tangent(moved, (True, results.residual is not None))
        _, (places, _) = self.tree.unflatten(range(len(arrays)))
        found = {places.out: out, places.residual: residual}
        return [found.get(i) for i in self.apply(range(len(arrays)))]


def _refuse_third_order() -> NoReturn:
    raise TypeError(
        "jax_fattn's fused engines have first and second derivatives. For a third, pass "
        'implementation="xla".'
    )


@dataclasses.dataclass(frozen=True)
class _Map:
    rules: Rules
    kind: Kind
    tree: Any
    wanted: Wanted
    is_third: bool  # It stands for a third derivative, which is refused only if it is used.

    @property
    def axis_names(self) -> tuple[Any, ...]:
        return self.rules.axis_names

    def _kept(self, results: Sequence[Any]) -> list[Any]:
        return [x for x, is_wanted in zip(results, self.wanted, strict=True) if is_wanted]

    def apply(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if self.is_third:
            _refuse_third_order()
        operands, saved, tangents, outer, cotangents, moved = self.tree.unflatten(arrays)
        structure = trained_structure(operands)
        named = structure.unflatten
        if self.kind == "tangent":
            return self._kept(self.rules.tangent(operands, saved, named(tangents)))
        if self.kind == "second_tangent":
            return self._kept(self.rules.second_tangent(operands, named(tangents), named(outer)))
        wanted = named([x or None for x in self.wanted])
        if self.kind == "backward":
            found = self.rules.backward(operands, saved, cotangents, wanted)
        else:
            moved = moved or (None, None)
            found = self.rules.second(operands, saved, cotangents, named(tangents), moved, wanted)
        return self._kept(structure.flatten_up_to(found))

    def types(self, avals: Sequence[Any]) -> Sequence[Any]:
        operands, saved, *_ = self.tree.unflatten(avals)
        if self.kind in ("backward", "second"):
            return self._kept(
                [x.update(weak_type=False) for x in jax.tree.leaves(Trained.of(operands))]
            )
        return self._kept(
            [saved.out, saved.residual.update(dtype=accumulator_dtype(saved.out.dtype))]
        )

    def transposed(self, arrays: Sparse, cotangents: Sparse) -> Sparse:
        if self.is_third:
            _refuse_third_order()
        given, places = self.tree.unflatten(arrays), self.tree.unflatten(range(len(arrays)))
        at, pulled = Point(self.rules, *given[:2]), _spread(cotangents, self.wanted)
        partial = functools.partial
        transposes: dict[Kind, dict[str, Callable[[Wanted], Sparse]]] = {
            "tangent": {"tangents": partial(at.backward, pulled)},
            "backward": {"cotangents": partial(at.tangent, pulled)},
            "second": {
                "tangents": partial(at.second, given.cotangents, pulled),
                "moved": partial(at.tangent, pulled),
                "cotangents": partial(at.second_tangent, given.tangents, pulled),
            },
            "second_tangent": {
                "tangents": partial(at.second, pulled, given.outer),
                "outer": partial(at.second, pulled, given.tangents),
            },
        }
        found: dict[int | None, Any] = {}
        for name, transpose in transposes[self.kind].items():
            own = getattr(places, name)
            found |= zip(
                own, transpose(tuple(i is not None and arrays[i] is None for i in own)), strict=True
            )
        return [found.get(i) for i in range(len(arrays))]

    def derivative(self, arrays: Sequence[Array], tangents: Sparse) -> Sparse:
        given, new = self.tree.unflatten(arrays), self.tree.unflatten(tangents)
        at, wanted = Point(self.rules, *given[:2]), self.wanted
        shift = trained_leaves(given.operands, new.operands)
        if self.is_third or (self.kind in ("second", "second_tangent") and not _is_zero(shift)):
            return self._kept(at.call(self.kind, wanted, is_third=True, tangents=tangents))
        if self.kind == "tangent":
            parts = (
                at.tangent(new.tangents, wanted),
                at.second_tangent(given.tangents, shift, wanted),
            )
        elif self.kind == "backward":
            return self._kept(at.second(given.cotangents, shift, wanted, new.cotangents))
        elif self.kind == "second":
            first = at.second(given.cotangents, new.tangents, wanted, new.moved)
            parts = first, at.second(new.cotangents, given.tangents, wanted)
        else:
            first = at.second_tangent(new.tangents, given.outer, wanted)
            parts = first, at.second_tangent(given.tangents, new.outer, wanted)
        return self._kept(_sum(*parts))
