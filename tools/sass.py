"""Reading NVIDIA machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*?)\s*;")
_LABEL = re.compile(r"\.L_x_\d+")
_CUDA_ELF = re.compile(rb"\x7fELF.{14}\xbe\x00", re.DOTALL)


@dataclass(frozen=True)
class Instruction:
    guard: str  # its predicate, such as "@!P0", or nothing
    name: str
    operands: str
    targets: tuple[int, ...] = ()  # the indices that a branch can go to

    def __str__(self) -> str:
        return f"{self.guard} {self.name} {self.operands}".strip()

    @property
    def mnemonic(self) -> str:
        return self.name.split(".")[0]

    @property
    def is_mma(self) -> bool:
        return self.mnemonic.endswith("MMA")


def disassemble(binary: bytes) -> list[Instruction]:
    """The instructions of every kernel in a cubin, or in a file that holds one."""
    from cuda.pathfinder import find_nvidia_binary_utility

    tool, cubin = find_nvidia_binary_utility("nvdisasm"), _CUDA_ELF.search(binary)
    if tool is None:
        raise OSError("nvdisasm is not installed; install nvidia-cuda-nvdisasm")
    if cubin is None:
        raise ValueError("binary must hold a cubin, got a file without one")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary[cubin.start() :])
        file.flush()
        text = subprocess.run([tool, "-c", file.name], capture_output=True, text=True, check=True).stdout
    found: list[tuple[str, str, str]] = []
    labels = {}
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[0]] = len(found)
        found += _INSTRUCTION.findall(line)

    def targets(name: str, operands: str) -> tuple[int, ...]:
        return tuple(labels[x] for x in _LABEL.findall(operands) if name.startswith("BR"))

    return [Instruction(guard.strip(), name, operands, targets(name, operands)) for guard, name, operands in found]


def spills(code: list[Instruction]) -> list[Instruction]:
    return [instruction for instruction in code if instruction.mnemonic in ("STL", "LDL")]


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """One pass of the shortest loop that multiplies, if no barrier keeps it waiting."""
    loops = [(start, end) for end, x in enumerate(code) for start in x.targets if start < end]
    multiplying = [(start, end) for start, end in loops if any(x.is_mma for x in code[start:end])]
    at, end = min(multiplying, key=lambda loop: loop[1] - loop[0])
    executed = []
    while at <= end:
        executed.append(code[at])
        target = max(code[at].targets, default=0)
        skipped = code[at + 1 : target] if at < target <= end else []
        retries = any(x.mnemonic == "SYNCS" for x in skipped) and not any(x.is_mma for x in skipped)
        at = target if retries else at + 1
    return executed
