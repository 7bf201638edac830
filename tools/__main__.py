"""Tools for those who change kernels. Only `tune` and `rates` need a GPU."""

import argparse
import sys

from tools import compare, compiles, faults, fit, loops, rates, tune

_COMMANDS = {
    module.__name__.removeprefix("tools."): module for module in (compare, faults, tune, fit, loops, rates, compiles)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args()
    return int(_COMMANDS[arguments.command].run(arguments))


if __name__ == "__main__":
    sys.exit(main())
