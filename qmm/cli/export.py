"""Write a quantized model as compressed-tensors, which vLLM and transformers read without qmm."""

import argparse
import sys

from qmm.cli import folders, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a quantized model's folder or Hub name")
    options.add_output_argument(parser)
    parser.add_argument("--act", choices=("none",), help="leave out the activations' format")


def run(arguments: argparse.Namespace) -> int:
    options.require_transformers()
    from qmm.export.writing import write

    folder = arguments.output.expanduser()
    folders.check_free(folder)
    checkpoint = folders.open_source(arguments.model)
    if not checkpoint.quantized:
        raise ValueError(f"MODEL must be quantized, got {checkpoint.path}, which is in floats; see qmm quantize")
    with folders.filling(folder) as draft:
        config, warnings = write(checkpoint, draft, arguments.act)
        folders.write_rest(checkpoint, draft, config)
    for warning in warnings:
        print(f"qmm export: warning: {warning}", file=sys.stderr)
    print(
        f"Wrote {len(checkpoint.quantized)} quantized weights to {folder} as compressed-tensors ({config['format']})."
    )
    return 0
