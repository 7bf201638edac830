"""Time vLLM with qmm beside vLLM with its own kernels, on random checkpoints."""

import argparse
import contextlib
import itertools
import json
import operator
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench import checkpoints, offline, report
from qmm.cli.options import positive

ENGINES: dict[str, dict[str, Any]] = {
    "stock": {},  # which on Hopper is Machete for int4 in vLLM 0.26
    "marlin": {"linear_backend": "marlin"},
    "qmm": {"quantization": "qmm"},
}
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", nargs="+", choices=checkpoints.MODELS, default=["llama"])
    parser.add_argument("--scheme", nargs="+", choices=checkpoints.SCHEMES, default=["ct-int4"], metavar="SCHEME")
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--restarts", type=int, default=1, help="starts to time with warm caches (default: 1)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check-only", action="store_true", help="compare log-probabilities, eagerly, and time nothing")
    mode.add_argument("--graphs-only", action="store_true", help="time only the decode graphs, which starts sooner")
    mode.add_argument("--soak", type=positive, metavar="REQUESTS", help="send these, and watch for faults and leaks")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for a start or a timing (default: 600)")


class Engine:
    """A process of `bench.engine`, with compile caches of its own."""

    def __init__(self, folder: Path, name: str, arguments: argparse.Namespace) -> None:
        self.folder, self.name, self.deadline = folder, name, time.monotonic() + arguments.timeout
        self.result, self.log = folder / f"{name}.result", arguments.out.with_suffix(f".{folder.name}-{name}.log")
        self.result.unlink(missing_ok=True)
        caches = {x: str(folder / name / x) for x in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        eager = {"enforce_eager": True, "kv_cache_memory_bytes": 2**29, "max_num_batched_tokens": 4096}
        timed = {"graphs_only": arguments.graphs_only, "soak": arguments.soak}
        options = ENGINES[name] | (eager if arguments.check_only else timed)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "bench.engine", folder, json.dumps(options), self.result],
                env=os.environ | offline.ENVIRONMENT | caches,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def wait(self) -> Row:
        """Wait for the engine's next figures."""
        while self.process.poll() is None and not self.result.exists() and time.monotonic() < self.deadline:
            time.sleep(0.2)
        if not self.result.exists():
            return {"failed": f"see {self.log}"}
        figures: Row = json.loads(self.result.read_text())
        self.result.unlink()
        return figures

    def time(self, seconds: float) -> Row:
        assert self.process.stdin is not None
        self.deadline = time.monotonic() + seconds
        os.write(self.process.stdin.fileno(), b"\n")
        return self.wait()

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def _started(folders: list[Path], arguments: argparse.Namespace) -> Iterator[dict[Engine, Row]]:
    """Engines start side by side, since that takes minutes and little of the GPU."""
    with contextlib.ExitStack() as stack:
        pairs = itertools.product(folders, arguments.engine)
        engines = [stack.enter_context(contextlib.closing(Engine(x, name, arguments))) for x, name in pairs]
        yield {engine: engine.wait() for engine in engines}


def _compare(rows: list[Row]) -> None:
    """Replace each engine's log-probabilities with their largest difference from the first engine's, by batch."""
    first = rows[0].get("log_probabilities")
    for row in rows:
        if (own := row.pop("log_probabilities", None)) and first:
            for batch, values in own.items():
                differences = (abs(x - y) for x, y in zip(values, first[batch], strict=True))
                row[f"log_probability_difference_{batch}"] = max(differences)


def _labelled(by_engine: dict[str, Row], model: str, scheme: str, caches: str) -> Iterator[Row]:
    """Compare the engines that ran one checkpoint, and print and yield a row for each."""
    _compare(list(by_engine.values()))
    for name, figures in by_engine.items():
        print(row := {"model": model, "scheme": scheme, "contender": name, "caches": caches} | figures)
        yield row


def summary(rows: list[Row]) -> str:
    tables, labels = [], ("model", "scheme", "caches")
    for (model, scheme, caches), group in itertools.groupby(rows, operator.itemgetter(*labels)):
        engines = {row["contender"]: row for row in group}
        names = dict.fromkeys(name for row in engines.values() for name in row if name not in (*labels, "contender"))
        lines = [[name, *(report.figure_text(row.get(name, "")) for row in engines.values())] for name in names]
        tables.append(report.markdown((f"`{model}`, {scheme}, {caches} caches", *engines), lines))
    return "\n\n".join(tables)


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        cases = {Path(temporary, "-".join(case)): case for case in itertools.product(arguments.model, arguments.scheme)}
        for folder, (model, scheme) in cases.items():
            checkpoints.write(folder, checkpoints.MODELS[model], checkpoints.SCHEMES[scheme], one_global_scale=True)
        torch.cuda.empty_cache()
        rows: dict[Path, dict[str, Row]] = {folder: {} for folder in cases}
        with _started(list(cases), arguments) as engines:
            for engine, figures in engines.items():
                is_timed = "failed" not in figures and not arguments.check_only
                rows[engine.folder][engine.name] = engine.time(arguments.timeout) if is_timed else figures
                engine.close()
        for folder, (model, scheme) in cases.items():
            yield from _labelled(rows[folder], model, scheme, "cold")
        for folder, _ in itertools.product(cases, range(0 if arguments.check_only else arguments.restarts)):
            with _started([folder], arguments) as engines:
                yield from _labelled({x.name: figures for x, figures in engines.items()}, *cases[folder], "warm")
