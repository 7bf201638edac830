"""Decode with a randomly initialised transformers Llama of the 8B shape, one CUDA graph a step, beside bf16."""

import argparse
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import qmm
from bench.timing import checked, relative_error
from qmm.cli import options
from qmm.cli.timing import capture
from qmm.formats import FORMATS

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SIZES = {"8b": ((4096, 14336, 32, 32, 8), 128256), "small": ((128, 448, 2, 4, 1), 512)}
_CHECKED_STEPS = 4
_ALLOWED_ERROR = 2.0**-3  # of two bf16 models that round differently, through 32 random blocks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=["int4"], help="default: int4")
    parser.add_argument("--size", choices=_SIZES, default="8b", help="small is for a quick trial")
    parser.add_argument("--batch", type=options.positive, default=1, help="default: 1")
    parser.add_argument("--tokens", type=options.positive, default=128, help="timed steps and cache length (128)")


def build(size: str, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    widths, vocabulary = _SIZES[size]
    fields: dict[str, Any] = dict(zip(_FIELDS, widths, strict=True))
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(vocab_size=vocabulary, **fields), dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    return model.eval()


class Decoder:
    """Greedy decoding with all of its state on the device, so that a step can be captured."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        from transformers import StaticCache

        self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=length)
        self.token = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self.position = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.slots = torch.arange(length, device=model.device).expand(batch, 1, 1, length)

    def restart(self) -> None:
        self.cache.reset()
        self.position.zero_()
        self.token.zero_()

    def step(self) -> torch.Tensor:
        # Given a mask and positions, transformers looks at no tensor's value on the host.
        mask = torch.zeros_like(self.slots, dtype=torch.bfloat16).masked_fill_(self.slots > self.position, -torch.inf)
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN would compile at first use
            output = self.model(self.token, mask, self.position, past_key_values=self.cache, use_cache=True)
        logits: torch.Tensor = output.logits
        self.token.copy_(logits.argmax(-1))
        self.position.add_(1)
        return logits

    def logits(self, step: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The logits of a few steps over fixed tokens, since two models' own choices would part ways."""
        self.restart()
        rows = []
        for index in range(_CHECKED_STEPS):
            self.token.copy_(torch.arange(len(self.token))[:, None] % 100 + 100 * index)
            rows.append(step().float())
        return torch.cat(rows, dim=1)


def _captured(decoder: Decoder) -> Callable[[], torch.Tensor]:
    graph, logits = capture(decoder.step, warm_up=decoder.step)

    def replay() -> torch.Tensor:
        graph.replay()
        return logits  # type: ignore[no-any-return]

    return replay


def _seconds(decoder: Decoder, step: Callable[[], torch.Tensor], steps: int) -> float:
    decoder.restart()
    decoder.token.cpu()  # waits for the device
    start = time.perf_counter()
    for _ in range(steps):
        step()
    decoder.token.cpu()
    return time.perf_counter() - start


def _dequantize(model: Any, names: list[str]) -> None:
    for name in names:
        w = qmm.dequantize(model.get_submodule(name).to_quantized(), torch.bfloat16)
        dense = torch.nn.Linear(w.shape[1], w.shape[0], bias=False, device="meta")
        dense.weight = torch.nn.Parameter(w)
        model.set_submodule(name, dense)


def _backends(model: Any, names: list[str], batch: int) -> Counter[str]:
    def backend(layer: qmm.nn.Linear) -> str:
        a = torch.empty(batch, 1, layer.in_features, dtype=torch.bfloat16, device=model.device)
        return qmm.explain(a, *layer._packed()).backend

    layers = [model.get_submodule(name) for name in names]
    by_shape = {shape: backend(layer) for shape, layer in {layer.weight.shape: layer for layer in layers}.items()}
    return Counter(by_shape[layer.weight.shape] for layer in layers)


def _measure(format: str | None, arguments: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    model, on_gpu = build(arguments.size, device), device.type == "cuda"
    names = [] if format is None else qmm.nn.quantize_model(model, format, method="absmax").quantized
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    decoder = Decoder(model, arguments.batch, max(arguments.tokens, _CHECKED_STEPS))
    step = _captured(decoder) if on_gpu else decoder.step
    logits = decoder.logits(step)
    seconds = _seconds(decoder, step, arguments.tokens)
    backends = _backends(model, names, arguments.batch)
    row = {
        "format": format or "bf16",
        "contender": max(backends, key=backends.__getitem__, default="torch"),
        "layers": dict(backends),
        "batch": arguments.batch,
        "tokens_per_s": round(arguments.batch * arguments.tokens / seconds, 1),
        "weights_mb": round(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6, 2),
        "peak_mb": round(torch.cuda.max_memory_allocated() / 1e6, 2) if on_gpu else None,
    }
    print(row, flush=True)
    _dequantize(model, names)
    error = relative_error([logits], decoder.logits(decoder.step))
    print(f"{row['format']}: the logits differ by {error:.2g} from eager torch's on the same weights", flush=True)
    return checked(row | {"error": error}, error <= _ALLOWED_ERROR)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for format in (None, *arguments.format):
        yield _measure(format, arguments, device)
