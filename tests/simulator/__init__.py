"""The CuTe kernels' own source, run on the CPU with stand-ins for the DSL, for `ptx.asm` and for TMA.

Plans, the launcher's arguments, addresses, barriers and arithmetic are the real ones. Reading outside a tensor, or
before the PDL wait, is an error. The compilers, speed, the accumulator's rounding and most races are not covered.
"""

import dataclasses
import functools

import torch

from qmm.backends import cute, verified
from qmm.backends.base import Target
from qmm.backends.cute.runtime import cache, launch
from qmm.ops import operands
from tests.simulator import dsl, machine
from tests.support import plan_for


def _run(variant, arch, *values):
    entry = dsl.load("qmm.backends.cute.common.entry")
    machine.card.capability = int(arch[3:].rstrip("a"))
    kinds = entry.argument_types(variant).values()
    typed = [kind(value) for kind, value in zip(kinds, values[:-1], strict=True)]
    entry.call(variant, *typed, values[-1])


def _watching(launcher):
    """Global memory is the tensors whose addresses the launcher takes."""
    data_ptr = torch.Tensor.data_ptr

    def mapped(tensor):
        machine.card.map(tensor)
        return data_ptr(tensor)

    def watched(launch_once, *arguments):
        torch.Tensor.data_ptr = mapped
        try:
            launch_once(*arguments)
        finally:
            del torch.Tensor.data_ptr
            machine.card.tensors.clear()

    return lambda *kernel: functools.partial(watched, launcher(*kernel))


def retarget(patch, arch, *, processors=2):
    """Make products plan for `arch`. Few SMs make small inputs take many tiles each."""
    plan_for(patch, dataclasses.replace(Target.named(arch), processors=processors))


def install(patch):
    """Make products on CPU tensors plan for Hopper and run here."""
    retarget(patch, "sm_90")
    patch.setattr(cache, "missing_compiler", lambda: None)
    patch.setattr(cache, "load", lambda variant, arch: functools.partial(_run, variant, arch))
    patch.setattr(verified, "has_passed", lambda *kernel: True)
    patch.setattr(launch, "current_stream", lambda device: 0)
    patch.setattr(cute, "launcher", _watching(cute.launcher))


def convert_as(patch, arch, *, processors=2):
    """Simulate the activations' kernels too. They are otherwise left to the reference, since a row takes a CTA."""
    for name in ("converter", "packer"):
        patch.setattr(cute, name, _watching(getattr(cute, name)))
        patch.setattr(operands, f"_{name}", getattr(operands, f"_{name}").__wrapped__)
    patch.setattr(Target, "of", lambda device: dataclasses.replace(Target.named(arch), processors=processors))
