"""Starting workers, and reading what became of their cases."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field

from tests.stress.kernels import KERNELS
from tests.support import ROOT

SANITIZERS = ("memcheck", "racecheck", "synccheck")
WORKER = [sys.executable, "-m", "tests.stress.worker"]
_NO_REPORT = r"COMPUTE-SANITIZER|\w+ SUMMARY|Target application returned"
_TORCH_KERNELS = ["--kernel-name-exclude", "kns=native", "--kernel-name-exclude", "kns=gemm"]


@dataclass
class Outcome:
    passed: int = 0
    not_run: int = 0
    faults: list = field(default_factory=list)  # (the case's number or None, what happened)


def _execute(command, environment, log, seconds):
    """The exit status, or None if time ran out."""
    with log.open("w") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True, **streams)
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # a sanitizer's program is its child
                process.wait()


def _sanitizer_reports(text, log):
    """The first report during each case. Reports come when a kernel ends, and a case waits for its kernels."""
    reports, number = {}, None
    for started, report in re.findall(rf"^started (\d+)|^========= (?!{_NO_REPORT})(\S.*)", text, re.M):
        if started:
            number = int(started)
        else:
            reports.setdefault(number, f"{report} (see {log})")
    return list(reports.items())


def run(step, seed, numbers, stem, seconds):
    """A kernel that crashes or hangs its worker loses its other cases, and a new worker takes the rest."""
    command, environment = [*WORKER, str(seed), "small" if step in SANITIZERS else "any"], {}
    if step in SANITIZERS:
        command = ["compute-sanitizer", "--tool", step, "--error-exitcode", "1", *_TORCH_KERNELS, *command]
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if step == "memcheck" else {}
    outcome, deadline, attempt = Outcome(not_run=len(numbers)), time.monotonic() + seconds, 0
    while numbers:
        log, attempt = stem.with_name(f"{stem.name}{f'.{attempt}' * (attempt > 0)}.log"), attempt + 1
        status = _execute([*command, *map(str, numbers)], environment, log, deadline - time.monotonic())
        text = log.read_text(errors="replace")
        started, passed = (re.findall(rf"^{word} (\d+)", text, re.M) for word in ("started", "passed"))
        faults = [(int(number), why) for number, why in re.findall(r"^failed (\d+): (.*)", text, re.M)]
        cut_short = len(started) > len(passed) + len(faults)
        faults += _sanitizer_reports(text, log)
        if cut_short or status is None or (status != 0 and not faults):
            how = "ran out of time" if status is None else f"ended with status {status}"
            last_line = text.strip().rpartition("\n")[2][:200]
            faults.append((int(started[-1]) if cut_short else None, f"the worker {how}: {last_line} (see {log})"))
        outcome.passed += len(set(map(int, passed)) - {number for number, _ in faults})
        outcome.not_run -= len(started)
        outcome.faults += faults
        if status is None or not cut_short:
            break
        numbers = [number for number in numbers[len(started) :] if (number - int(started[-1])) % len(KERNELS)]
    return outcome
