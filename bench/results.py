"""Write a run's page of tables, and any plot, from its JSON."""

import argparse
import json
from pathlib import Path
from typing import Any

from bench import epilogues, experts, layer, report, serve, steps, training, whole_calls

_BESIDE_HUMMING = "Times are in microseconds. Bold marks a loss."
_TABLES = {
    "serve": (serve.summary, "A figure's last number is its batch. Differences are from the first engine."),
    "experts": (experts.summary, f"{_BESIDE_HUMMING} The first table is Humming's time over CuTe's."),
    "layer": (layer.summary, _BESIDE_HUMMING),
    "epilogues": (epilogues.summary, "Each column is a number of tokens."),
    "whole-calls": (whole_calls.summary, "Each column is a number of tokens."),
    "steps": (steps.summary, "A step is an M after which one more token changes the tiles or their waves."),
    "training": (training.summary, "MB is a gradient's temporaries, or a step's peak memory."),
    "chain": (report.plain_table, "The error is relative, after sixteen products in a row."),
    "decode": (report.plain_table, "The error is that of the logits, against eager torch on the same weights."),
    "overheads": (report.plain_table, "Host times depend on the CPU."),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, nargs="+", help="the JSON that a benchmark wrote")


def run(arguments: argparse.Namespace) -> int:
    for path in arguments.results:
        write(path, arguments.recorded)
    return 0


def page(results: dict[str, Any], recorded: Path | None) -> str:
    benchmark, rows = results["command"].split()[0], results["rows"]
    if benchmark == "matmul":
        body = report.tables(rows, recorded)
    else:
        summary, legend = _TABLES[benchmark]
        body = f"{legend}\n\n{summary(rows)}"
    variables = "".join(f"{name}={value} " for name, value in results.get("environment", {}).items())
    used = [(name, version) for name, version in results["versions"].items() if version != "not installed"]
    setting = ", ".join([results["card"], *(f"{name} {version}" for name, version in used)])
    return f"# `{variables}python -m bench {results['command']}`\n\n{setting}. {body}\n"


def write(path: Path, recorded: Path | None) -> None:
    results = json.loads(path.read_text())
    text = page(results, recorded)
    path.with_suffix(".md").write_text(text)
    if results["command"].startswith("matmul"):
        report.plot(report.times_of(results["rows"], recorded), results["card"], path.with_suffix(".png"))
    print(text.partition("\n## ")[0], f"Every cell is in {path.with_suffix('.md')}", sep="\n")
