import collections
import dataclasses
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.pop("QMM_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from qmm.backends import cute
from qmm.backends.base import Target
from qmm.backends.cute.runtime import cache, toolchain
from qmm.ops import operands
from tests import interpreter, model, simulator
from tests.support import HAS_GPU, HOPPER, forget_routes, reference_launcher

if not HAS_GPU:
    interpreter.speed_up()

settings.register_profile(
    "qmm",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate] if HAS_GPU else list(Phase),  # shrinking would compile kernel after kernel
)
settings.load_profile("qmm")


def pytest_addoption(parser):
    parser.addoption(
        "--fill-cache",
        action="store_true",
        help="compile the CuTe kernels that the suite needs into QMM_CACHE_DIR, for a GPU machine without the DSL",
    )
    parser.addoption("--simulate", action="store_true", help="with no GPU, simulate even the large CuTe tests, slowly")
    parser.addoption("--every-tile", action="store_true", help="test every listed kernel and SM120 tile, not a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "cute: runs a CuTe kernel, and so needs a Hopper GPU")
    config.addinivalue_line("markers", "small(every, first): with no GPU, runs its CuTe kernel on `tests.simulator`")
    config.addinivalue_line("markers", "cute_binary: reads a compiled CuTe kernel")


def _is_simulated(item):
    wanted = item.get_closest_marker("small") or item.config.getoption("--simulate")
    return wanted and item.get_closest_marker("cute") and not HAS_GPU and not item.config.getoption("--fill-cache")


def _keep_a_sample(config, items):
    """A simulated kernel takes a second or more, so a test marked `small(every=n)` runs one case in `n`.

    With `small(first=n)` it runs its first `n`.
    """
    seen, left_out = collections.Counter(), []
    for item in items:
        sample, index = getattr(item.get_closest_marker("small"), "kwargs", {}), seen[item.function]
        left_out += [item] * (index % sample.get("every", 1) != 0 or index >= sample.get("first", index + 1))
        seen[item.function] += 1
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--fill-cache"):
        items[:] = [item for item in items if item.get_closest_marker("cute") or item.get_closest_marker("cute_binary")]
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]  # these use the others' kernels
        return
    if not (HAS_GPU or config.getoption("--every-tile") or config.getoption("--simulate")):
        _keep_a_sample(config, items)
    for item in items:
        if item.get_closest_marker("cute") and not HOPPER and not _is_simulated(item):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
        elif item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(torch.AcceleratorError) and "PYTEST_XDIST_WORKER" in os.environ:
        print(report.longreprtext, file=sys.__stderr__, flush=True)
        os._exit(1)  # the GPU's context is lost, and every later test would fail; xdist starts a new worker
    if HOPPER and report.skipped and item.get_closest_marker("cute"):
        report.outcome, report.longrepr = "failed", f"a CuTe test may not be skipped on Hopper: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _simulate(request, monkeypatch):
    if _is_simulated(request.node):
        simulator.install(monkeypatch)
        monkeypatch.setattr(model, "install", simulator.retarget)


@pytest.fixture(autouse=True)
def _fill_cache(request, monkeypatch):
    """Plan as for an H100 and compile that kernel, but let the reference compute, so that each test runs to its end."""
    if not request.config.getoption("--fill-cache") or request.node.get_closest_marker("cute_binary"):
        return

    def launcher(problem, plan):
        cute.precompile(problem, plan)
        return reference_launcher(dataclasses.replace(problem, invariant=False), plan)  # An invariant one is slow.

    def converter(conversion, backend, target):
        if backend == "cute":
            cache.ensure(*cute._row_kernel(conversion, target))

    def packer(*kernel):
        with monkeypatch.context() as patch:
            patch.setattr(cache, "load", cache.ensure)
            cute.packer(*kernel)

    monkeypatch.setattr(operands, "_packer", packer)
    monkeypatch.setattr(Target, "of", lambda device: Target.named("sm_90"))
    monkeypatch.setattr(cute, "launcher", launcher)
    monkeypatch.setattr("qmm.startup.compiling.compile_all", lambda kernels: None)
    monkeypatch.setattr(cute, "verify", lambda problem, plan, device: True)
    forget_routes(monkeypatch)
    monkeypatch.setattr(operands, "_converter", converter)


@pytest.fixture
def with_compiler(monkeypatch):
    """Let the planner pick CuTe kernels where there is no DSL. Planning needs none, but asks whether there is one."""
    monkeypatch.setattr(cache, "missing_compiler", lambda: None)


@pytest.fixture
def instant_compiler(monkeypatch):
    """A CuTe compiler that takes no time. Its output is each process's own, and cannot be loaded."""
    monkeypatch.setattr(toolchain, "missing", lambda: None)
    monkeypatch.setattr(toolchain, "build", lambda *kernel: kernel[2].write_bytes(b"%8d" % os.getpid() * 8000))


@pytest.fixture
def on_the_reference(monkeypatch):
    """Run every product on the reference, for tests of what is loaded or quantized."""
    monkeypatch.setenv("QMM_BACKEND", "reference")


@pytest.fixture
def reference_without_a_gpu(monkeypatch):
    """Keep products off Triton's interpreter, which is slow and has its own tests."""
    if not HAS_GPU:
        monkeypatch.setenv("QMM_BACKEND", "reference")
