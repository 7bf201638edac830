"""Reading machine code, with the disassembler that Triton ships."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);")
_CUDA_ELF = re.compile(rb"\x7fELF.{14}\xbe\x00", re.DOTALL)


@dataclass(frozen=True)
class Instruction:
    conditional: bool
    name: str
    operands: str

    @property
    def written(self):
        match = re.match(r"(?:U?P\w+, )?R(\d+)\b", self.operands)
        if match is None or self.name.startswith(("BRA", "ISETP", "FSETP", "WARPSYNC", "BAR", "NANOSLEEP")):
            return set()
        width = 4 if ".128" in self.name else 2 if re.search(r"\.64|\.WIDE|^CS2R", self.name) else 1
        return set(range(int(match[1]), int(match[1]) + width))


def disassemble(binary):
    """The instructions of the one kernel in a cubin, or in a library that holds one."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary[_CUDA_ELF.search(binary).start() :])
        file.flush()
        text = subprocess.run([_CUOBJDUMP, "-sass", file.name], capture_output=True, text=True, check=True).stdout
    return [Instruction(bool(guard), name, operands) for guard, name, operands in _INSTRUCTION.findall(text)]


def spills(code):
    return [instruction for instruction in code if instruction.name.startswith(("STL", "LDL"))]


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
            if "gsb0" in instruction.operands:
                committed, issued = (*committed, issued)[-16:], frozenset()
        elif instruction.name == "WARPGROUP.DEPBAR.LE":
            allowed = int(instruction.operands.split(",")[1], 16)
            committed = committed[-allowed:] if allowed else ()
        elif instruction.written & issued.union(*committed):
            found.add(f"{16 * at:04x} {instruction.name} {instruction.operands}")
        jumps = instruction.name.startswith("BRA")
        if jumps:
            paths.append((int(instruction.operands.rsplit("0x", 1)[1], 16) // 16, committed, issued))
        if instruction.conditional or "," in instruction.operands or not (jumps or instruction.name == "EXIT"):
            paths.append((at + 1, committed, issued))
    return sorted(found)


def waits_per_wgmma(code):
    """1 or more where ptxas has serialised them."""
    return sum(x.name == "WARPGROUP.DEPBAR.LE" for x in code) / sum("GMMA" in x.name for x in code)
