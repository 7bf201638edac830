"""Sound checkpoints in formats that qmm lacks: their names, and what to do instead."""

from collections.abc import Iterable

from qmm.errors import UnsupportedError

ADVICE = "load it with its own library, or run `qmm quantize` on the float model that it was made from"
FORMAT_NAMES = {
    "bitsandbytes": "bitsandbytes' NF4, FP4 or LLM.int8 format",
    "gguf": "the GGUF format",
    "mlx": "MLX's format",
    "torchao": "torchao's format",
}
# Endings of names that only one library gives its tensors.
_MARKS = {
    "bitsandbytes": (".bitsandbytes__nf4", ".bitsandbytes__fp4", ".SCB"),
    "mlx": ("_proj.biases",),
    "torchao": ("._weight_qdata",),
}


def refusal(source: object, library: str) -> UnsupportedError:
    return UnsupportedError(f"{source} is in {FORMAT_NAMES[library]}, which qmm does not read: {ADVICE}")


def check_names(source: object, names: Iterable[str]) -> None:
    for name in names:
        for library, endings in _MARKS.items():
            if name.endswith(endings):
                raise refusal(source, library)
