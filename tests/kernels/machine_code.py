"""Reads a kernel's machine code for faults that a run shows only now and then."""

import collections
import functools
import importlib.metadata
import re
import subprocess
import tempfile
from typing import NamedTuple

_LINE = re.compile(
    r"^(\.L_\w+):|/\*\w{4,}\*/ +(@!?\w+ )? *([^;]+);\s+/\* \w+ \*/\s+/\* (\w+) \*/", re.M
)


class Instruction(NamedTuple):
    text: str
    is_conditional: bool
    signals: int  # The scoreboard that it clears once its result is there, as a bit.
    waits: int  # The scoreboards that it waits for.


def disassemble(cubin):
    package = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    tool = package.locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        code = subprocess.check_output([tool, "-c", "-hex", file.name], text=True)
    return re.sub(r"\b[IQ]GMMA", "HGMMA", code)  # Products of 8 bits have the same hazards.


def instructions(code):
    """Their texts, without labels, symbols and the offsets of parameters."""
    texts = (predicate + text for _, predicate, text, _ in _LINE.findall(code) if text)
    return [re.sub(r"`\(.*\)|c\[0x\w\]\[\S*\]", "", x) for x in texts]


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


def _following(instructions, labels, index):
    text, is_conditional = instructions[index][:2]
    jumps = text.startswith(("BRA", "EXIT", "RET"))
    targets = [labels[x] for x in re.findall(r"\.L_\w+", text) if jumps]
    goes_on = not jumps or is_conditional or re.match(r"BRA\S* +[!~]?U?[PR]", text)
    return targets + [index + 1] * bool(goes_on and index + 1 < len(instructions))


def fragments_in_flight_at_arrivals(code):
    """Each ldmatrix that nothing waits for before the warp arrives at an mbarrier.

    The arrival may free the tile's slot, and the TMA may then fill it before the load has read it.
    """
    instructions, labels = _parse(code)
    following = functools.partial(_following, instructions, labels)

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


_PRODUCT = re.compile(r"HGMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
# Their first register is a source.
_WRITE_NONE = ("BAR", "BRX", "CALL", "MATCH", "NANOSLEEP", "RET", "SYNCS", "WARPSYNC", "R2", "FCHK")


def _written(text):
    name, *modifiers = text.split()[0].split(".")
    first = re.match(r"\S+ +(?:U?P\w+, )?R(\d+)\b", text)
    if not first or name.startswith(_WRITE_NONE) or name.endswith("SETP"):
        return set()
    if name == "LDSM":
        count = int(modifiers[-1]) if modifiers[-1].isdigit() else 1
    else:
        count = 4 if "128" in modifiers else 1 + bool({"64", "WIDE", "CS2R"} & {name, *modifiers})
    return set(range(int(first[1]), int(first[1]) + count))


def registers_touched_in_flight(code):
    """Each instruction that overwrites a running wgmma's operand, or uses its sum.

    Before CUDA 13.3, ptxas may emit one where `wgmma.wait_group` leaves some groups running.
    """
    instructions, labels = _parse(code)
    products = [_PRODUCT.match(x.text) for x in instructions]
    waits = [None if x.is_conditional else _WAIT.match(x.text) for x in instructions]
    named = [set(map(int, re.findall(r"\bR(\d+)", x.text))) for x in instructions]
    written = [_written(x.text) for x in instructions]
    for index, product in enumerate(products):
        if product:  # It may add to a running sum, since products run in order.
            first = int(product[2])
            named[index], written[index] = set(), set(range(first, first + int(product[1]) // 2))
    most_groups = max((int(x[1], 16) for x in waits if x), default=0) + 1

    def touching(start):
        operand = products[start][3]
        operand = set(range(int(operand), int(operand) + 4)) if operand else set()
        # `groups` counts the commits since the product, from that of its own group on.
        seen, ahead = set(), [(start, 0)]
        while ahead:
            index, groups = state = ahead.pop()
            if state in seen or (waits[index] and groups > int(waits[index][1], 16)):
                continue
            seen.add(state)
            if index != start and (written[index] & operand or named[index] & written[start]):
                yield index
            text = instructions[index].text
            commits = text.startswith("HGMMA") and "gsb0" in text
            groups = min(groups + commits, most_groups)
            ahead += [(x, groups) for x in _following(instructions, labels, index)]

    found = {x for start, product in enumerate(products) if product for x in touching(start)}
    return [instructions[index].text for index in sorted(found)]


def held_fragments_overwritten(code):
    """Each result of arithmetic that reaches a wgmma as a held vector, which is only ever loaded.

    ptxas may take such a fragment for dead after its last use in a loop.
    """
    instructions, labels = _parse(code)
    before = collections.defaultdict(list)
    for index in range(len(instructions)):
        for later in _following(instructions, labels, index):
            before[later].append(index)

    def writers(start, register):
        seen, ahead = set(), list(before[start])
        while ahead:
            if (index := ahead.pop()) not in seen:
                seen.add(index)
                writes = register in _written(instructions[index].text)
                yield from [index] * writes
                ahead += before[index] * (not writes or instructions[index].is_conditional)

    found = set()
    for index, instruction in enumerate(instructions):
        product = _PRODUCT.match(instruction.text)
        # FP8 weights are multiplied with no transposition too.
        if product and product[3] and not re.search("tnspB|F32.E4M3", instruction.text):
            for register in range(int(product[3]), int(product[3]) + 4):
                found.update(writers(index, register))
    texts = (instructions[index].text for index in sorted(found))
    return [x for x in texts if not re.match(r"LD|MOV|IMAD\.MOV|IMAD\.U32|CS2R|SEL", x)]
