"""Stored results: a file for each run, with a line of JSON added as each race ends."""

import contextlib
import json
import pathlib
from collections.abc import Iterable
from typing import Any

OURS = "jax_fattn"
CLIFFS = "cliffs"  # The names of the races on ordinary calls begin with this.
MATMUL, COPY = "yardstick/matmul", "yardstick/copy"
CUT_OFF = "the run was cut off"
UNCOUNTED = "uncounted"  # A label: why a race is no fair one, and stays out of the means.

# Has the race's "name", and either a "failure" or its "entrants" and those "absent".
Record = dict[str, Any]


def row_of(race: str) -> str:
    return race.rpartition("/")[0]


def reason_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def append(path: pathlib.Path, record: Record) -> None:
    # One unbuffered write, so that the lines of several processes never mix.
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(record).encode() + b"\n")


def read(path: pathlib.Path) -> list[Record]:
    records = []
    for line in path.read_text().splitlines():
        with contextlib.suppress(json.JSONDecodeError):  # A line that was cut off.
            records.append(json.loads(line))
    return records


def merge(paths: Iterable[pathlib.Path]) -> dict[str, Record]:
    """The last record of each race. A folder stands for its runs, from the oldest."""
    files = [f for p in paths for f in (sorted(p.glob("*.jsonl")) if p.is_dir() else [p])]
    latest: dict[str, Record] = {}
    for record in (record for file in files for record in read(file)):
        # Being cut off says nothing against an earlier result.
        if record["name"] not in latest or not record.get("failure", "").startswith(CUT_OFF):
            latest[record["name"]] = record
    return dict(sorted(latest.items(), key=lambda item: item[1].get("place", 0)))
