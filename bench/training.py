"""Time the input's gradient beside bf16's, and a LoRA step on Llama-3-8B's shape beside bf16 and bitsandbytes."""

import argparse
import copy
import functools
import gc
import importlib.util
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import qmm
from bench import cases, experts, report, timing
from qmm.cli import options
from qmm.ops import gradients, weights

Row = dict[str, Any]
_PARTS = ("dequantize", "dense", "experts", "lora")
_DENSE = (28672, 4096)
_STACKS = {"gate_up": experts.LAYERS["qwen3"], "down": experts.Layer(128, 8, 2048, 768)}
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_TOKENS, _VOCABULARY = 4096, 128256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", nargs="+", choices=qmm.formats.FORMATS, default=["int4", "nvfp4"])
    parser.add_argument("--part", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--blocks", type=options.positive, default=32, help="of the model (default: %(default)s)")


def _weight(format: str, *shape: int) -> qmm.Quantized:
    return qmm.quantize(torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02, format, method="absmax")


def _compare(case: str, calls: Mapping[str, Callable[[], torch.Tensor]], expected: torch.Tensor) -> Iterator[Row]:
    for name, call in calls.items():
        call()
        torch.cuda.reset_peak_memory_stats()
        y = call()
        temporaries = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        us, error = timing.measure_each([call] * 2, [expected] * 2)
        row = {"case": case, "contender": name, "ms": us / 1000, "mb": temporaries / 1e6, "error": error}
        yield timing.checked(row, error <= timing.CONTRACT_ERROR)
        del y


def _dequantize(format: str) -> Iterator[Row]:
    q = _weight(format, *_DENSE)
    w, packed = qmm.reference.dequantize(q), qmm.pack(q)
    w16 = w.bfloat16()
    calls = {"Packed": lambda: weights.values(*packed, w16.dtype), "Quantized": lambda: qmm.dequantize(q, w16.dtype)}
    for name, call in calls.items():
        yield from _compare(f"`{format}` from `{name}`, beside a copy", {"bf16": w16.clone, "qmm": call}, w)


def _dense(format: str) -> Iterator[Row]:
    q = _weight(format, *_DENSE)
    w, packed = qmm.dequantize(q), qmm.pack(q)
    for m in (16, 256, 1024, 4096):
        grad = cases.gaussian(m, _DENSE[0], torch.bfloat16)
        calls = {
            "bf16": functools.partial(torch.mm, grad, w.bfloat16()),
            "qmm": functools.partial(gradients.of_input, grad, None, *packed, None),
        }
        yield from _compare(f"`{format}` dense gradient, M = {m}", calls, grad.float() @ w)


def _experts(format: str) -> Iterator[Row]:
    for name, layer in _STACKS.items():
        q = _weight(format, layer.experts, layer.n, layer.k)
        w, packed = qmm.dequantize(q), qmm.pack(q)
        for tokens in (1024, 4096):
            offsets = experts.routings(layer, tokens)[0]
            grad, ends = cases.gaussian(tokens * layer.top, layer.n, torch.bfloat16), offsets[1:].cuda()
            calls = {
                "bf16": functools.partial(torch._grouped_mm, grad, w.bfloat16(), ends),
                "qmm": functools.partial(gradients.of_input, grad, ends, *packed, None),
            }
            expected = experts.expected_output(grad, w.mT, offsets)
            yield from _compare(f"`{format}` experts' `{name}` gradient, {tokens} tokens", calls, expected)


def _to_nf4(model: Any) -> None:
    import bitsandbytes as bnb  # type: ignore[import-not-found]

    for name, dense in [*model.model.named_modules()]:
        if isinstance(dense, torch.nn.Linear):
            layer = bnb.nn.LinearNF4(dense.in_features, dense.out_features, False, torch.bfloat16, device="meta")
            layer.weight = bnb.nn.Params4bit(dense.weight.data, False, quant_type="nf4", module=layer).to("cuda")
            model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def _step(base: Any, contender: str, tokens: torch.Tensor, autocast: bool) -> Row:
    """Forward, backward and AdamW, with checkpointing. `mb` is the peak, with the model."""
    import peft

    before, model = torch.cuda.memory_allocated(), copy.deepcopy(base)
    if contender == "nf4":
        _to_nf4(model)
    elif contender != "bf16":
        qmm.nn.quantize_model(model, contender, method="absmax")
    model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    if contender == "bf16" and autocast:  # The others skip this cast by themselves.
        for module in model.modules():
            vars(module)["cast_input_dtype_enabled"] = False
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3, fused=True)
    times, losses = [], []
    for _ in range(6):
        torch.cuda.reset_peak_memory_stats()
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        with torch.autocast("cuda", torch.bfloat16, autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
        losses.append(loss.item())
    row = {"ms": statistics.median(times[2:]), "mb": (torch.cuda.max_memory_allocated() - before) / 1e6}
    return row | {"losses": losses} | ({} if losses[-1] < losses[0] else {"failed": "the loss did not fall"})


def _lora(formats: list[str], blocks: int) -> Iterator[Row]:
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=blocks, vocab_size=_VOCABULARY, **_LLAMA)  # type: ignore[arg-type]
    with torch.device("cuda"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(_VOCABULARY, (2, _TOKENS // 2))
    peers = ("bf16", "nf4") if importlib.util.find_spec("bitsandbytes") else ("bf16",)
    for autocast, contender in itertools.product((True, False), (*peers, *formats)):
        name = f"qmm `{contender}`" if contender in formats else contender
        case = f"LoRA step, {blocks} blocks, {'autocast' if autocast else 'adapters in fp32'}"
        gc.collect()
        yield {"case": case, "contender": name} | _step(base, contender, tokens, autocast)


def summary(rows: list[Row]) -> str:
    bf16 = {row["case"]: row["ms"] for row in rows if row["contender"] == "bf16"}
    lines = [
        [row["case"], row["contender"], f"{row['ms']:.3f}", f"{row['ms'] / bf16[row['case']]:.2f}", f"{row['mb']:.0f}"]
        for row in rows
        if "failed" not in row
    ]
    return report.markdown(("Case", "Contender", "ms", "Over bf16", "MB"), lines)


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    parts = {"dequantize": _dequantize, "dense": _dense, "experts": _experts}
    sources = [parts[name](format) for name in parts if name in arguments.part for format in arguments.format]
    for source in sources + [_lora(arguments.format, arguments.blocks)] * ("lora" in arguments.part):
        for row in source:
            print(row, flush=True)
            yield row
