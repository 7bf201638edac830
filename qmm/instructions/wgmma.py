"""The PTX of `wgmma`. Tokens are given as a shared address over 16, of swizzled rows of 128 bytes."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32

from qmm.instructions import ptx

_SWIZZLED_128 = 1 << 30 | 1024 >> 4  # A descriptor's high word has the swizzle, and the bytes of eight rows.


class Step(NamedTuple):
    """One MMA's inputs."""

    fragment: list
    tokens: Int32
    metadata: list  # A sparse weight has one word, and a dense one none.
    selector: int = 0

    @property
    def registers(self):
        return [*self.fragment, self.tokens, *self.metadata]


def _descriptor(name: str, operand: int):
    return f"mov.b64 {name}, {{${operand}, {_SWIZZLED_128:#x}}};"


def _text(dtype: str, acc: list, step: Step, first_input: int, descriptor: str, keep: str):
    """One MMA's PTX. `acc` are names of registers, and `first_input` is the number of an operand."""
    kind, halves, sparse = ptx.MMA_TYPES[dtype], dtype in ptx.PAIR_TYPES, len(step.metadata)
    types = f"{'s32' if dtype == 'int8' else 'f32'}.{'e5m2' if dtype == 'e5m2_by_fp8' else kind}.{kind}"
    form = f"m64n{2 * len(acc)}k{(16 if halves else 32) << sparse}.{types}"
    places = [f"{{{', '.join(acc)}}}", ptx.vector(first_input, 4)[1], descriptor]
    places += [f"${first_input + 5}, {step.selector}"] * sparse + [keep]
    places += ["1, 1"] * (dtype != "int8") + ["0"] * halves  # No sign changes, and nothing is transposed.
    return f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.{form} {', '.join(places)};"


def multiply(dtype: str, acc: list, step: Step, accumulate: ptx.When):
    """Start one MMA. Its results are ready after a wait and `ptxas.fence_accumulators`."""
    count, names = len(acc), [f"${i}" for i in range(len(acc))]
    results = {"returns": [type(x) for x in acc]} if accumulate is False else {"updates": acc}
    text = (
        f"{{ .reg .pred keep; .reg .b64 tokens; setp.ne.b32 keep, ${count + len(step.registers)}, 0;"
        f" {_descriptor('tokens', count + 4)} {_text(dtype, names, step, count, 'tokens', 'keep')} }}"
    )
    return ptx.asm(text, *step.registers, Int32(accumulate), **results)


def multiply_group(dtype: str, acc: list, steps: list, widths: Sequence[int], choice: Int32):
    """A committed group, in which `steps` add to each list of `acc` in turn, for its first `widths[choice]` tokens.

    `acc` are names of registers. An MMA's width is part of its opcode, so this jumps through a table. ptxas keeps the
    MMAs asynchronous across the jump, which it does not for predicated ones.
    """
    starts = [len(steps[0].registers) * i for i in range(len(steps) + 1)]
    lines = [f".reg .b64 tokens<{len(steps)}>;"]
    lines += [_descriptor(f"tokens{i}", starts[i] + 4) for i in range(len(steps))]
    if len(widths) > 1:
        lines.append(f"widths: .branchtargets {', '.join(f'width{width}' for width in widths)};")
        lines.append(f"brx.idx.uni ${starts[-1]}, widths;")
    for width in reversed(widths):  # The widest runs most, so it comes last and needs no jump.
        lines.append(f"width{width}: wgmma.fence.sync.aligned;")
        for i, step in enumerate(steps):
            lines.append(_text(dtype, acc[i % len(acc)][: width // 2], step, starts[i], f"tokens{i}", "1"))
        lines.append("wgmma.commit_group.sync.aligned; bra.uni done;")
    ptx.asm(f"{{ {' '.join(lines)} done: }}", *(x for step in steps for x in step.registers), choice)


def multiply_from_shared(acc: list, tokens: Int32, weights: Int32, octet_bytes: int, accumulate: ptx.When):
    """Start an FP8 MMA with tokens as its rows. `weights` is the low word of an unswizzled descriptor."""
    count = len(acc)
    results = {"returns": [Float32] * count} if accumulate is False else {"updates": acc}
    text = (
        f"{{ .reg .pred keep; .reg .b64 tokens, weights; setp.ne.b32 keep, ${count + 2}, 0;"
        f" {_descriptor('tokens', count)} mov.b64 weights, {{${count + 1}, {octet_bytes >> 4}}};"
        f" wgmma.mma_async.sync.aligned.m64n{2 * count}k32.f32.e4m3.e4m3"
        f" {ptx.vector(0, count)[1]}, tokens, weights, keep, 1, 1; }}"
    )
    return ptx.asm(text, tokens, weights, Int32(accumulate), **results)


def promoted(value: Float32, factors: ptx.Floats):
    """An FP8 MMA's sum times its float scales. Those are multiplied first, since many sums share them."""
    return value * functools.reduce(operator.mul, factors) if factors else value
