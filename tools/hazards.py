"""Checks on machine code, for faults that compilers do not rule out."""

import re


def _written(instruction):
    match = re.match(r"(?:U?P\w+, )?R(\d+)\b", instruction.operands)
    if match is None or instruction.name.startswith(("BRA", "ISETP", "FSETP", "WARPSYNC", "BAR", "NANOSLEEP")):
        return set()
    width = 4 if ".128" in instruction.name else 2 if re.search(r"\.64|\.WIDE|^CS2R", instruction.name) else 1
    return set(range(int(match[1]), int(match[1]) + width))


def clobbered_operands(code):
    """Writes to a register that a `wgmma` may still be reading, along any path. Compilers do not rule them out."""
    found, seen, paths = set(), set(), [(0, (), frozenset())]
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


def waits_per_wgmma(code):
    """1 or more where ptxas has serialised them."""
    return sum(x.name == "WARPGROUP.DEPBAR.LE" for x in code) / sum("GMMA" in x.name for x in code)


def unwritten_uniform_registers(code):
    """The `cp.async`s that read a uniform register which no instruction writes, as ptxas before 13.4 can make them."""
    written = set()
    for instruction in code:
        if match := re.match(r"(?:U?P\w+, )?UR(\d+)\b", instruction.operands):
            width = 4 if ".128" in instruction.name else 2 if re.search(r"\.64|\.WIDE", instruction.name) else 1
            written |= set(range(int(match[1]), int(match[1]) + width))
    copies = (instruction for instruction in code if instruction.mnemonic == "LDGSTS")
    return [x for x in copies if not written.issuperset(map(int, re.findall(r"\bUR(\d+)", x.operands)))]
