"""The `qmm` command."""

import argparse
import sys
from collections.abc import Sequence

import qmm
from qmm.cli import demo, export, info, inspect, precompile, quantize, selftest, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qmm", description="Quantized matrix multiplication.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"qmm {qmm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (
        ("demo", demo),
        ("export", export),
        ("info", info),
        ("inspect", inspect),
        ("precompile", precompile),
        ("quantize", quantize),
        ("selftest", selftest),
        ("tune", tune),
    ):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, TypeError, OSError) as error:
        print(f"qmm {arguments.command}: {error}", file=sys.stderr)
        return 2
