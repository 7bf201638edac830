"""The kinds and shapes of a checkpoint's quantized weights, without loading the model."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.layouts.packing import describe
from qmm.tensors.packed import Spec

_EXPERT = re.compile(r"(.*\bexperts)\.(?:\d+\.(\w+)|(\w+?)s?\.\d+)")  # The number may come first or last.
_PARTNERS = {"gate_proj": "up_proj", "up_proj": "gate_proj", "w1": "w3", "w3": "w1"}


def layer_specs(checkpoint: Checkpoint) -> dict[str, Spec]:
    """By the layer's name. Of layers with the same headers one is read, since only values show unused zero points."""
    known: dict[object, Spec] = {}
    specs = {}
    for key, layer in checkpoint.quantized.items():
        headers = (layer.format, layer.shape, layer.group_size, layer.act, *((x.dtype, x.shape) for x in layer.parts))
        if headers not in known:
            known[headers] = describe(checkpoint._read_for_packing(key))
        specs[key.removesuffix(".weight")] = known[headers]
    return specs


def loaded_specs(layers: Mapping[str, Spec]) -> Iterator[tuple[Spec, ...]]:
    """The weights of each layer that `load_model` builds. Experts have two stacks, and their gate joins `up`."""
    stacks: dict[str, dict[str, list[Spec]]] = defaultdict(lambda: defaultdict(list))
    for name, spec in layers.items():
        if spec.experts:
            owner, _, role = name.rpartition(".")
            stacks[owner][role].append(spec)
        elif expert := _EXPERT.fullmatch(name):
            stacks[expert[1]][expert[2] or expert[3]].append(spec)
        else:
            yield (spec,)
    for roles in stacks.values():
        joined = {}
        for role, (spec, *others) in sorted(roles.items(), key=lambda item: item[0].startswith(("down", "w2"))):
            parts = 1 + (_PARTNERS.get(role) in roles)
            whole = dataclasses.replace(spec, n=parts * spec.n, experts=spec.experts or 1 + len(others))
            joined[min(role, _PARTNERS.get(role, role))] = whole
        yield tuple(joined.values())
        if any(spec.act_scale for spec in joined.values()):  # Only the values show whether experts share that scale.
            yield tuple(dataclasses.replace(spec, act_scale="experts") for spec in joined.values())
