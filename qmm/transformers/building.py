"""The transformers model in a checkpoint: transformers loads the floats, and then qmm puts its layers in."""

import warnings
from typing import Any

import torch
import transformers

from qmm.checkpoints import calibration
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.documents import read_json
from qmm.errors import FLOAT_DTYPES, UnsupportedError, some_of
from qmm.nn import stand_ins
from qmm.nn.convert import Report
from qmm.reference import dequantize
from qmm.transformers import experts
from qmm.transformers.architecture import Unread, architecture, skeleton
from qmm.transformers.plan import Plan, make_plan
from qmm.transformers.quantizer import QmmConfig, mark_quantized, narrow_norms, untie
from qmm.transformers.sources import Reader

_DEQUANTIZED = "it was dequantized, since it is not a product that qmm computes"
_MOST_IN_FP32 = 1 << 24  # A model may keep its routers in fp32, but an embedding is too large to pass through it.


def _state_dict(outline: Any, checkpoint: Checkpoint, plan: Plan, dtype: torch.dtype) -> dict[str, object]:
    """What transformers loads. Quantized keys that have no place stay in it, for it to ignore or report."""
    stacks = {
        f"{name}.{experts.parameters(outline.get_submodule(name))[part]}": source
        for name, parts in plan.experts.items()
        for part, source in parts.items()
    }
    taken = {key for source in (plan.linears | stacks | plan.floats).values() for key in source.keys}
    state: dict[str, object] = {}
    for key in checkpoint.keys() - {*taken, *plan.leftovers, *plan.blank_biases}:
        if key in plan.dequantized:
            wide = checkpoint.shape(key).numel() <= _MOST_IN_FP32
            state[key] = dequantize(checkpoint._read_for_packing(key)._widened(), torch.float32 if wide else dtype)
        else:
            state[key] = checkpoint.plain[key].read() if key in checkpoint.plain else Unread(checkpoint.shape(key))
    for parameter, source in plan.floats.items():
        w = source.read_floats(checkpoint) if source.matrices else checkpoint.plain[source.keys[0]].read()
        owner = outline.get_submodule(parameter.rpartition(".")[0])
        state[parameter] = experts.as_stack(owner, w).contiguous() if w.ndim == 3 else w
    for name, source in plan.linears.items():
        module, shape = outline.get_submodule(name), source.shape(checkpoint)
        if shape in stand_ins.stored_shapes(module):
            shape = module.weight.shape
        elif shape == module.weight.shape:
            raise ValueError(f"{checkpoint.path}: {source.keys[0]} must be stored as [N, K], got {list(shape)}")
        # Under its own key where it can be, so that `save_pretrained` undoes the same renaming.
        state[f"{name}.weight" if source.matrices else source.keys[0]] = Unread(shape)
    return state | {parameter: Unread(outline.get_parameter(parameter).shape) for parameter in stacks}


def build(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, act: str | None) -> Any:
    kind, config = architecture(checkpoint)
    outline = skeleton(kind, config)
    plan = make_plan(outline, checkpoint)
    _check_leftovers(checkpoint, plan.leftovers if act is None else [])
    untie(outline, config, plan.linears)
    floats = (stored.dtype for key, stored in checkpoint.plain.items() if key not in plan.leftovers)
    dtype = dtype or config.dtype or next((each for each in floats if each in FLOAT_DTYPES), torch.bfloat16)
    model, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=_state_dict(outline, checkpoint, plan, dtype),
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,  # those are code from the Hub
    )
    _check_complete(checkpoint, kind.__name__, found)
    narrow_norms(model, dtype)

    reader = Reader(checkpoint, act)
    for name, source in plan.linears.items():
        model.set_submodule(name, stand_ins.replacement(model.get_submodule(name), reader.read(source).to(device)))
    for name, parts in plan.experts.items():
        stacks = {part: reader.read(source).to(device) for part, source in parts.items()}
        model.set_submodule(name, experts.replacement(model.get_submodule(name), stacks))
        del stacks  # or they would last until the next layer's are read
    calibration.warn(checkpoint.path, reader.missing, reader.unequal, [] if act == "none" else plan.leftovers)
    model.qmm_report = Report([*plan.linears, *plan.experts], dict.fromkeys(plan.dequantized.values(), _DEQUANTIZED))
    if plan.dequantized:
        warnings.warn(f"{checkpoint.path}: {some_of([*model.qmm_report.skipped])}: {_DEQUANTIZED}", stacklevel=3)

    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    if plan.linears or plan.experts:
        record: Any = checkpoint.config.get("quantization_config")
        is_ours = isinstance(record, dict) and record.get("quant_method") == "qmm"
        mark_quantized(model, QmmConfig.from_dict(record) if is_ours and act is None else QmmConfig())
    if model.can_generate() and (file := checkpoint.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(file))
    return model.to(device)


def _check_leftovers(checkpoint: Checkpoint, keys: list[str]) -> None:
    for key in keys:
        layer = checkpoint.quantized.get(key.removesuffix("input_zero_point") + "weight")
        if layer is not None and layer.act is not None and checkpoint.plain[key].read().float().any():
            raise UnsupportedError(
                f'{checkpoint.path}: {key} is not zero, but qmm quantizes activations symmetrically; pass act="none"'
            )


def _check_complete(checkpoint: Checkpoint, model: str, found: dict[str, Any]) -> None:
    resized = [f"{name} as {list(given)} for {list(wanted)}" for name, given, wanted in found["mismatched_keys"]]
    faults = {"lacks": found["missing_keys"], "has the unexpected": found["unexpected_keys"], "holds": resized}
    if told := [f"{fault} {some_of(sorted(names))}" for fault, names in faults.items() if names]:
        raise ValueError(f"{checkpoint.path} does not fit {model}: it {', and '.join(told)}")
