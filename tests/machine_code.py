"""Reads a kernel's machine code for faults that a run shows only now and then."""

import importlib.metadata
import re
import subprocess
from typing import NamedTuple

_LINE = re.compile(
    r"^(\.L_\w+):|/\*\w{4,}\*/ +(@!?\w+ )? *([^;]+);\s+/\* \w+ \*/\s+/\* (\w+) \*/", re.M
)


class Instruction(NamedTuple):
    text: str
    is_conditional: bool
    signals: int  # The scoreboard that it clears once its result is there, as a bit.
    waits: int  # The scoreboards that it waits for.


def disassemble(cubin, folder):
    (folder / "kernel.cubin").write_bytes(cubin)
    package = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    tool = package.locate_file("nvidia/cu13/bin/nvdisasm")
    command = [tool, "-c", "-hex", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def spills_among_the_products(code):
    """Those of the warps that multiply. The helpers have few registers, and may spill."""
    roles = (x for x in code.split("USETMAXREG") if "HGMMA" in x)
    loops = (x[x.index("HGMMA") : x.rindex("WARPGROUP.DEPBAR")] for x in roles)
    return re.findall(r"\b(?:LDL|STL)\b", "".join(loops))


def _parse(code):
    instructions, labels = [], {}
    for label, predicate, text, high_word in _LINE.findall(code):
        if label:
            labels[label] = len(instructions)
        else:
            control = int(high_word, 16) >> 46
            instructions.append(
                Instruction(text.strip(), bool(predicate), 1 << control % 8, control >> 6 & 63)
            )
    return instructions, labels


def fragments_in_flight_at_arrivals(code):
    """Each ldmatrix that nothing waits for before the warp arrives at an mbarrier.

    The arrival may free the tile's slot, and the TMA may then fill it before the load has read it.
    """
    instructions, labels = _parse(code)

    def following(index):
        text, is_conditional = instructions[index][:2]
        jumps = text.startswith(("BRA", "EXIT", "RET"))
        targets = [labels[x] for x in re.findall(r"\.L_\w+", text) if jumps]
        goes_on = not jumps or is_conditional or re.match(r"BRA\S* +[!~]?U?[PR]", text)
        return targets + [index + 1] * bool(goes_on and index + 1 < len(instructions))

    def reaches_an_arrival(load):
        seen, ahead = set(), [(index, instructions[load].signals) for index in following(load)]
        while ahead:
            index, signals = state = ahead.pop()
            text, _, own, waits = instructions[index]
            if state in seen or waits & signals or text.startswith("MEMBAR"):
                continue
            if text.startswith("SYNCS.ARRIVE"):
                return True
            seen.add(state)
            # Loads and shuffles end in order, so ptxas may wait for a later one instead.
            signals |= own * text.startswith(("LDS", "SHFL"))
            ahead += [(x, signals) for x in following(index)]
        return False

    loads = (i for i, x in enumerate(instructions) if x.text.startswith("LDSM"))
    return [instructions[i].text for i in loads if reaches_an_arrival(i)]
