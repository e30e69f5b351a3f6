"""The portable engine with an A100's code, and with the tilings for each size of shared memory."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.harness.race import Race
from benchmarks.harness.races import race_of, race_with_peers
from benchmarks.harness.workloads import Inputs, Workload
from benchmarks.peers.contenders import Contender, ours
from benchmarks.suites import families, rows
from jax_fattn._engines import tuning

_IMITATED = {"163 KiB": "sm80", "99 KiB": "sm86"}
_portable = functools.partial(ours, implementation="portable")


def portable_races() -> Iterator[Race]:
    others = families.GROUPS["other shapes"][::2]
    for w in (*rows.GROUPS["dense"], *others, *rows.GROUPS["masks"], *rows.GROUPS["serving"]):
        for training in (False,) if w.layout == "cache" else (False, True):
            yield _race(w, training)


def _race(w: Workload, training: bool) -> Race:
    contenders: dict[str, Contender] = dict.fromkeys(_IMITATED, _portable)
    if w.layout == "cache":
        contenders["hopper"] = ours
    if is_sparse := bool(w.mask or w.layout == "packed"):
        contenders["unmasked"] = _unmasked
    race, peer = race_of(w, contenders, training), race_with_peers(w, ["FA2"], training)
    return dataclasses.replace(
        race,
        name=f"portable {race.name}",
        tolerance=None if is_sparse else race.tolerance,
        lowering_context=_imitating,
        outside_jax=peer.outside_jax,
        modules=peer.modules,
    )


def _unmasked(w: Workload, x: Inputs) -> jax.Array:
    plain = dataclasses.replace(w, mask=None, causal=False, layout="full")
    return _portable(plain, {name: x[name] for name in ("query", "key", "value")})


def _imitating(entrant: str) -> Any:
    imitated = None if entrant == "hopper" else _IMITATED.get(entrant, "sm80")
    return tuning.use(tuning.Tuning(imitates=imitated))
