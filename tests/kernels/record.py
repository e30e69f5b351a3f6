"""`python -m tests.kernels.record [WORD...]` records the machine code of the covering variants.

Words select the variants whose labels have them all, beside new ones. It prints what has changed.
"""

import concurrent.futures
import hashlib
import pathlib
import re
import sys
from typing import NamedTuple

from jax_fattn import _native
from tests.kernels import machine_code
from tests.kernels.variants import VARIANTS
from tests.programs.compile_kernels import load_nvrtc

FILE = pathlib.Path(__file__).with_name("recorded.txt")
NVRTC = 13000  # The release that the tests pin. Another gives other code.


class Compiled(NamedTuple):
    code: str
    log: str

    @classmethod
    def of(cls, variant):
        load_nvrtc()
        cubin, log = _native.compile(*variant)
        return cls(machine_code.disassemble(cubin), log)

    @property
    def spills(self):
        """The bytes that each kernel spills."""
        found = re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", self.log)
        return {kernel: int(count) for kernel, count in found}

    @property
    def summary(self):
        """Names and the offsets of parameters are left out, so that a move or a rename keeps it."""
        kernels = [machine_code.instructions(x) for x in self.code.split(".section")]
        digest = hashlib.sha256(repr(sorted(filter(None, kernels))).encode()).hexdigest()[:12]
        return f"{digest} {sum(map(len, kernels))} {sum(self.spills.values())}"


def recorded():
    """Each line has a label, and then a digest, the instructions and the spilled bytes."""
    return dict(line.split(": ") for line in FILE.read_text().splitlines())


def main(words):
    load_nvrtc()
    assert _native.nvrtc_version() == NVRTC
    old = recorded()
    labels = [x for x in VARIANTS if x not in old or set(words) <= set(x.split())]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        summaries = pool.map(lambda x: Compiled.of(VARIANTS[x]).summary, labels)
        new = old | dict(zip(labels, summaries, strict=True))
    for label in (x for x in labels if new[x] != old.get(x)):
        print(f"{label}: {old.get(label)} -> {new[label]}")
    FILE.write_text("".join(f"{label}: {new[label]}\n" for label in VARIANTS))


if __name__ == "__main__":
    main(sys.argv[1:])
