"""The PTX of `wgmma`. Tokens are given as a shared address over 16, of swizzled rows of 128 bytes."""

from typing import NamedTuple

from cutlass import Float32, Int32

from qmm.backends.cute.kernels import ptx

_SWIZZLED_128 = 1 << 30 | 1024 >> 4  # a matrix descriptor's high word: the swizzle, and the bytes of eight rows


class Step(NamedTuple):
    """One MMA's inputs."""

    fragment: list
    tokens: Int32
    metadata: list  # a sparse weight's word, or nothing
    selector: int = 0

    @property
    def registers(self):
        return [*self.fragment, self.tokens, *self.metadata]


def _descriptor(name, operand):
    return f"mov.b64 {name}, {{${operand}, {_SWIZZLED_128:#x}}};"


def _text(dtype, sums, step, first_input, descriptor, keep):
    """`sums` are names of registers, and `first_input` is the number of an operand."""
    kind, halves, sparse = ptx.MMA_TYPES[dtype], dtype in ptx.PAIR_TYPES, len(step.metadata)
    form = f"m64n{2 * len(sums)}k{(16 if halves else 32) << sparse}.{'s32' if dtype == 'int8' else 'f32'}.{kind}.{kind}"
    places = [f"{{{', '.join(sums)}}}", ptx.vector(first_input, 4)[1], descriptor]
    places += [f"${first_input + 5}, {step.selector}"] * sparse + [keep]
    places += ["1, 1"] * (dtype != "int8") + ["0"] * halves  # no signs change, and tokens are not transposed
    return f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.{form} {', '.join(places)};"


def multiply(dtype, sums, step, accumulate):
    """The results are ready once `settled`."""
    count, names = len(sums), [f"${i}" for i in range(len(sums))]
    results = {"returns": [type(x) for x in sums]} if accumulate is False else {"updates": sums}
    text = (
        f"{{ .reg .pred keep; .reg .b64 tokens; setp.ne.b32 keep, ${count + len(step.registers)}, 0;"
        f" {_descriptor('tokens', count + 4)} {_text(dtype, names, step, count, 'tokens', 'keep')} }}"
    )
    return ptx.asm(text, *step.registers, Int32(accumulate), **results)


def multiply_group(dtype, sums, steps, widths, choice):
    """A committed group, in which `steps` add to each list of `sums` in turn, for its first `widths[choice]` tokens.

    `sums` are names of registers. An MMA's width is part of its opcode, so this jumps through a table. ptxas keeps the
    MMAs asynchronous across the jump, which it does not for predicated ones.
    """
    starts = [len(steps[0].registers) * i for i in range(len(steps) + 1)]
    lines = [f".reg .b64 tokens<{len(steps)}>;"]
    lines += [_descriptor(f"tokens{i}", starts[i] + 4) for i in range(len(steps))]
    if len(widths) > 1:
        lines.append(f"widths: .branchtargets {', '.join(f'width{width}' for width in widths)};")
        lines.append(f"brx.idx.uni ${starts[-1]}, widths;")
    for width in reversed(widths):  # the widest runs most, and so needs no jump at its end
        lines.append(f"width{width}: wgmma.fence.sync.aligned;")
        for i, step in enumerate(steps):
            lines.append(_text(dtype, sums[i % len(sums)][: width // 2], step, starts[i], f"tokens{i}", "1"))
        lines.append("wgmma.commit_group.sync.aligned; bra.uni done;")
    ptx.asm(f"{{ {' '.join(lines)} done: }}", *(x for step in steps for x in step.registers), choice)


def multiply_from_shared(sums, tokens, weights, octet_bytes, accumulate):
    """FP8, with tokens as the rows. `weights` is the low word of an unswizzled descriptor."""
    count = len(sums)
    results = {"returns": [Float32] * count} if accumulate is False else {"updates": sums}
    text = (
        f"{{ .reg .pred keep; .reg .b64 tokens, weights; setp.ne.b32 keep, ${count + 2}, 0;"
        f" {_descriptor('tokens', count)} mov.b64 weights, {{${count + 1}, {octet_bytes >> 4}}};"
        f" wgmma.mma_async.sync.aligned.m64n{2 * count}k32.f32.e4m3.e4m3"
        f" {ptx.vector(0, count)[1]}, tokens, weights, keep, 1, 1; }}"
    )
    return ptx.asm(text, tokens, weights, Int32(accumulate), **results)


def settled(sums):
    """Keep the compiler from reading the results of `wgmma` before the wait that precedes this."""
    return ptx.asm("", updates=sums)
