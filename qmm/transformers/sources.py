"""Which of a checkpoint's rows make each quantized weight of a model, and reading them.

transformers' conversions merge, split and reorder tensors. They cannot run on codes, so they are run on the rows'
numbers, and the result says what to do with the codes. Experts that no conversion covers go by their names.
"""

import copy
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import Transpose, dot_natural_key

from qmm.checkpoints import calibration, joining
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.layouts.packing import with_act
from qmm.tensors.quantized import Quantized
from qmm.transformers import experts, names

# One projection of one expert, with the expert's number before it or after it.
_PIECE = re.compile(r"(.+)\.(?:(\d+)\.(\w+)|(\w+?)s?\.(\d+))\.(weight|bias)")
# The part that each projection belongs to, and its place among that part's rows.
_ROLES = {
    **dict.fromkeys(("gate_up_proj", "gate_proj", "w1"), ("gate_up", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down", 0)),
}
_ROW_BITS = 32
Piece = tuple[str, int | None]  # a key, and the expert if it holds a stack


@dataclass(frozen=True)
class Rows:
    """One matrix of the model: the rows of `pieces`, one after another, taken in `order`."""

    pieces: list[Piece]
    order: torch.Tensor | None = None


@dataclass
class Source:
    """One parameter of the model. With no `matrices`, it is its one key as it stands, or transposed."""

    keys: list[str]
    matrices: list[Rows] = field(default_factory=list)
    is_stack: bool = False
    transposed: bool = False
    is_traced: bool = True  # False if its keys do not fit together, or their conversion does more than move rows

    def shape(self, checkpoint: Checkpoint) -> tuple[int, ...]:
        if not self.matrices:
            *leading, n, k = checkpoint.shape(self.keys[0])
            return (*leading, k, n) if self.transposed else (*leading, n, k)
        first, sizes = self.matrices[0], [checkpoint.shape(key)[-2:] for key, _ in self.matrices[0].pieces]
        n = sum(size[0] for size in sizes) if first.order is None else len(first.order)
        return (*[len(self.matrices)] * self.is_stack, n, sizes[0][-1])

    def read_floats(self, checkpoint: Checkpoint) -> torch.Tensor:
        """Experts that a tool split up but did not quantize, or their biases."""
        joined = ((torch.cat([checkpoint.plain[key].read() for key, _ in x.pieces]), x.order) for x in self.matrices)
        try:
            return torch.stack([rows if order is None else rows[order] for rows, order in joined])
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"{checkpoint.path}: {self.keys[0]} and the other experts do not fit ({error})") from error


@dataclass
class Reader:
    """Reads quantized sources, and notes the keys whose activation scales had to be mended."""

    checkpoint: Checkpoint
    act: str | None
    missing: list[str] = field(default_factory=list)
    unequal: list[str] = field(default_factory=list)

    def read(self, source: Source) -> Quantized:
        if not source.matrices:
            q = self._read_key(source.keys[0])
            return joining.transposed(q) if source.transposed else q
        stacks = functools.cache(self._read_key)
        matrices = []
        for rows in source.matrices:
            parts = [self._read_key(key) if expert is None else stacks(key)[expert] for key, expert in rows.pieces]
            if len({float(q.act_scale) for q in parts if q.act_scale is not None}) > 1:
                self.unequal.append(" and ".join(key for key, _ in rows.pieces))
            with blaming(f"{self.checkpoint.path}: {rows.pieces[0][0]} and {rows.pieces[-1][0]} cannot be joined"):
                q = joining.join_rows(parts)
            matrices.append(q if rows.order is None else joining.take_rows(q, rows.order))
        if not source.is_stack:
            return matrices[0]
        with blaming(f"{self.checkpoint.path}: {source.keys[0]} and the other experts cannot be joined"):
            return calibration.filled(joining.join_experts(matrices))[0]

    def _read_key(self, key: str) -> Quantized:
        q, layer = with_act(self.checkpoint._read_for_packing(key), self.act), self.checkpoint.quantized[key]
        if layer.calibrated and self.act in (None, layer.act):
            q, has_gaps = calibration.filled(q)
            self.missing.extend([key] * has_gaps)
        return q


def find_sources(model: Any, checkpoint: Checkpoint) -> tuple[list[dict[str, Source]], dict[str, names.Place]]:
    """The sources by parameter, together where one conversion makes several; and the place of each key that has one.

    They cover the quantized keys, and the floats that transformers would not find by itself.
    """
    fused, spellings = experts.find(model), {}
    for name, module in fused.items():
        for part, parameter in experts.parameters(module).items():
            for spelling in (part, parameter):  # As qmm names a stack, and as `load` names another tool's.
                spellings[f"{name}.{spelling}.weight"] = f"{name}.{parameter}"
                if experts.has_bias(module):
                    spellings[f"{name}.{spelling}.bias"] = f"{name}.{parameter}_bias"
    places = names.places(model, checkpoint, [*spellings, *dict(model.named_buffers())])
    keys = defaultdict(list)
    for key, place in places.items():
        keys[spellings.get(place.parameter, place.parameter)].append(key)
    found = [
        _converted(model, checkpoint, parameter, {key: places[key] for key in sorted(own, key=dot_natural_key)})
        for parameter, own in keys.items()
        if any(key in checkpoint.quantized or places[key].parameter in spellings for key in own)
    ]
    return found + _by_name(model, checkpoint, fused, [key for key in checkpoint if key not in places]), places


def _converted(model: Any, checkpoint: Checkpoint, parameter: str, places: dict[str, names.Place]) -> dict[str, Source]:
    (first, *_) = keys = list(places)
    converter = copy.deepcopy(places[first].converter)
    if converter is not None and len(checkpoint.shape(first)) == 3:  # Shapes will say which way round a stack is.
        converter.operations = [step for step in converter.operations if not isinstance(step, Transpose)]
    if converter is None or not converter.operations or any(place.converter is None for place in places.values()):
        if len(keys) > 1:
            raise ValueError(f"{checkpoint.path} holds {parameter} twice, as {keys[0]} and {keys[1]}")
        return {parameter: Source(keys)}

    pieces: list[Piece] = []
    for key, place in places.items():
        *stack, n, _ = checkpoint.shape(key)
        start = len(pieces)
        pieces += [(key, expert) for expert in range(stack[0])] if stack else [(key, None)]
        numbers = ((torch.arange(start, len(pieces)) << _ROW_BITS)[:, None] + torch.arange(n)).view(*stack, n)
        # The second column shows whether a conversion keeps the columns in place.
        converter.add_tensor(parameter, key, place.pattern, torch.stack((numbers, ~numbers), dim=-1))
    try:
        results = converter.convert(parameter, model=model, config=model.config)
    except (RuntimeError, ValueError):  # The pieces do not fit, or the conversion needs their columns.
        return {parameter: Source(keys, is_traced=False)}
    sources = {}
    for name, result in results.items():
        numbers = result[0] if isinstance(result, list) else result
        if numbers.shape[-1] != 2 or numbers.is_floating_point() or (numbers[..., 0] != ~numbers[..., 1]).any():
            return {parameter: Source(keys, is_traced=False)}
        matrices = [_rows(each, pieces, checkpoint) for each in numbers[..., 0].reshape(-1, numbers.shape[-2])]
        sources[name] = Source(keys, matrices, is_stack=numbers.ndim == 3)
    return sources


def _rows(numbers: torch.Tensor, pieces: list[Piece], checkpoint: Checkpoint) -> Rows:
    which, inverse = (numbers >> _ROW_BITS).unique(return_inverse=True)
    used = [pieces[index] for index in which.tolist()]
    sizes = torch.tensor([checkpoint.shape(key)[-2] for key, _ in used])
    order = (sizes.cumsum(0) - sizes)[inverse] + numbers % (1 << _ROW_BITS)
    return Rows(used, None if torch.equal(order, torch.arange(int(sizes.sum()))) else order)


def _by_name(model: Any, checkpoint: Checkpoint, fused: dict[str, Any], keys: list[str]) -> list[dict[str, Source]]:
    matches = [match for key in keys if (match := _PIECE.fullmatch(key)) and (match[3] or match[4]) in _ROLES]
    # Every such module has this parameter, so its place shows what the checkpoint calls the module.
    probes = names.places(model, {f"{match[1]}.down_proj" for match in matches})
    pieces: dict[tuple[str, str, str], dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for match in matches:
        place, (part, position) = probes.get(f"{match[1]}.down_proj"), _ROLES[match[3] or match[4]]
        name = place.parameter.removesuffix(".down_proj") if place else None
        if name in fused and (match[6] == "weight" or experts.has_bias(fused[name])):
            pieces[name, part, match[6]][int(match[2] or match[5])].setdefault(position, match[0])

    found = []
    for (name, part, kind), by_expert in pieces.items():
        (count, n, _), order = experts.stack_shape(fused[name], part), None
        lists = [[key for _, key in sorted(by_expert[expert].items())] for expert in sorted(by_expert)]
        sizes = {(len(each), *{checkpoint.shape(key)[:1] for key in each}) for each in lists}
        if sorted(by_expert) != list(range(count)) or sizes not in ({(1, (n,))}, {(2, (n // 2,))}):
            raise ValueError(
                f"{checkpoint.path}: {lists[0][0]} and its like must give each of the {count} experts of {name} "
                f"{n} rows, got some that are missing or of another size"
            )
        if len(lists[0]) == 2 and experts.is_interleaved(fused[name]):
            order = torch.arange(n).view(2, -1).T.flatten()
        matrices = [Rows([(key, None) for key in each], order) for each in lists]
        parameter = f"{name}.{experts.parameters(fused[name])[part]}{'_bias' * (kind == 'bias')}"
        found.append({parameter: Source([key for each in lists for key in each], matrices, is_stack=True)})
    return found
