"""The package's imports point one way, and torch's private names stay in one module."""

import ast
import graphlib
import importlib.util
import re
import types

import torch

from qmm.tensors import torch_compat
from tests.support import ROOT

# From the bottom up. `qmm` and `qmm.nn` also offer names from above them, but do nothing else in their `__init__`.
LAYERS = [
    *("errors", "epilogue", "elements", "formats", "tensors", "instructions", "layouts", "quantization", "reference"),
    *("backends", "ops", "api", "checkpoints", "startup", "nn", "parallel", "transformers", "models", "export"),
    *("vllm", "cli"),
]
FACES = ("qmm", "qmm.__main__", "qmm.nn")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
    for path in ROOT.glob("qmm/**/*.py")
}


def imported(statements):
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "qmm":
            yield from (name if (name := f"{node.module}.{x.name}") in MODULES else node.module for x in node.names)


def test_imports_point_down_even_inside_functions():
    for name, source in MODULES.items():
        for target in set(imported(ast.walk(ast.parse(source)))) - {"qmm"} if name not in FACES else ():
            assert LAYERS.index(target.split(".")[1]) <= LAYERS.index(name.split(".")[1]), (name, target)


def test_no_modules_import_each_other():
    graph = {name: set(imported(ast.parse(source).body)) for name, source in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_no_file_imports_a_test_file():
    importing = re.compile(r"^ *(from|import) tests\b.*\btest_\w", re.MULTILINE)
    assert [path for path in ROOT.glob("tests/**/*.py") if importing.search(path.read_text())] == []


def test_private_names_are_in_one_module():
    private = re.compile(r"\b(torch|environ)[\w.]*(\.| import )_[^_]")
    assert [name for name, source in MODULES.items() if private.search(source)] == ["qmm.tensors.torch_compat"]


def test_each_private_name_exists_today_and_has_a_fallback(monkeypatch):
    functions = ("current_device", "current_stream", "empty_on_current_gpu", "may_autocast")
    assert not torch_compat.is_observed(torch.ones(1)) and not torch_compat.may_autocast()
    bare = importlib.util.module_from_spec(torch_compat.__spec__)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_C", types.SimpleNamespace())
        torch_compat.__spec__.loader.exec_module(bare)
    assert all(getattr(bare, name) is not getattr(torch_compat, name) for name in functions)
    assert bare.is_observed(torch.ones(1)) and bare.may_autocast() and bare.current_device is torch.cuda.current_device
    if torch.cuda.is_available():
        assert bare.current_stream(0) == torch_compat.current_stream(0)
        assert bare.empty_on_current_gpu((2, 3), (3, 1), torch.half).stride() == (3, 1)
