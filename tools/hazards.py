"""Checks on machine code, for faults that compilers do not rule out."""

import re

from tools.sass import Instruction


def _written(instruction: Instruction) -> set[int]:
    match = re.match(r"(?:U?P\w+, )?R(\d+)\b", instruction.operands)
    if match is None or instruction.name.startswith(("BRA", "ISETP", "FSETP", "WARPSYNC", "BAR", "NANOSLEEP")):
        return set()
    width = 4 if ".128" in instruction.name else 2 if re.search(r"\.64|\.WIDE|^CS2R", instruction.name) else 1
    return set(range(int(match[1]), int(match[1]) + width))


def clobbered_operands(code: list[Instruction]) -> list[str]:
    """Writes to a register that a `wgmma` may still be reading, along any path. Compilers do not rule them out."""
    paths: list[tuple[int, tuple[frozenset[int], ...], frozenset[int]]] = [(0, (), frozenset())]
    found, seen = set(), set()
    while paths:
        state = at, committed, issued = paths.pop()
        if state in seen or at >= len(code):
            continue
        seen.add(state)
        instruction = code[at]
        if "GMMA" in instruction.name:
            if operand := re.match(r"R\w+, R(\d+),", instruction.operands):
                issued |= {int(operand[1]) + i for i in range(4)}
            if ".SP" in instruction.name:
                issued |= {int(re.findall(r"\bR(\d+)", instruction.operands)[-1])}  # the metadata
            if "gsb0" in instruction.operands:
                committed, issued = (*committed, issued)[-16:], frozenset()
        elif instruction.name == "WARPGROUP.DEPBAR.LE":
            allowed = int(instruction.operands.split(",")[1], 16)
            committed = committed[-allowed:] if allowed else ()
        elif _written(instruction) & issued.union(*committed):
            found.add(f"{16 * at:04x} {instruction.name} {instruction.operands}")
        paths += [(target, committed, issued) for target in instruction.targets]
        guarded = instruction.guard or (instruction.mnemonic == "BRA" and "," in instruction.operands)
        if guarded or not (instruction.targets or instruction.name == "EXIT"):
            paths.append((at + 1, committed, issued))
    return sorted(found)


def waits_per_wgmma(code: list[Instruction]) -> float:
    """The waits for each `wgmma`, which are 1 or more where ptxas has serialised them."""
    return sum(x.name == "WARPGROUP.DEPBAR.LE" for x in code) / sum("GMMA" in x.name for x in code)


def unwritten_uniform_registers(code: list[Instruction]) -> list[Instruction]:
    """The `cp.async`s that read a uniform register which no instruction writes, as ptxas before 13.4 can make them."""
    written = set[int]()
    for instruction in code:
        if match := re.match(r"(?:U?P\w+, )?UR(\d+)\b", instruction.operands):
            width = 4 if ".128" in instruction.name else 2 if re.search(r"\.64|\.WIDE", instruction.name) else 1
            written |= set(range(int(match[1]), int(match[1]) + width))
    copies = (instruction for instruction in code if instruction.mnemonic == "LDGSTS")
    return [x for x in copies if not written.issuperset(map(int, re.findall(r"\bUR(\d+)", x.operands)))]


def unfenced_releases(code: list[Instruction]) -> list[Instruction]:
    """Arrivals that hand a stage back to TMA with no proxy fence since the thread last read shared memory."""
    found, fenced = [], False
    for instruction in code:
        reads = instruction.mnemonic in ("LDS", "LDSM")
        fenced = instruction.name.startswith("FENCE.VIEW.ASYNC") or (fenced and not reads)
        found += [instruction] * (instruction.name.startswith("SYNCS.ARRIVE.TRANS64.A1T0") and not fenced)
    return found
