"""What the methods of linear layers and of experts share: packing what vLLM has loaded, and readying its kernels."""

from collections import Counter

import torch

from qmm.backends.base import Problem, Target
from qmm.checkpoints.layers import blaming
from qmm.startup import compiling, kernels, warming
from qmm.tensors.packed import Spec
from qmm.vllm import internals
from qmm.vllm.weight import Weight

_unannounced: list["Method"] = []  # those that were created since a model was last prepared
_warm: set[tuple[object, ...]] = set()


class Method:
    """One for each layer. A constructor raises `UnsupportedError` if the layer must be left to vLLM."""

    noun: str  # what the log calls its layer, with a place for the plural's ending
    weights: list[Weight]

    def _problems(self, specs: list[Spec], target: Target) -> list[Problem]:
        raise NotImplementedError

    def _use(self, layer: torch.nn.Module) -> warming.Use | warming.LayerUse:
        raise NotImplementedError

    @property
    def _kind(self) -> tuple[object, ...]:
        """Methods of one kind have the same problems."""
        raise NotImplementedError

    def _await_weights(self, name: str) -> None:
        self._name, self._is_dummy = name, internals.loads_dummy_weights()
        _unannounced.append(self)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        loaded = self.weights[0].parameters(layer)
        if not any(tensor.numel() for tensor in loaded):  # vLLM prepares a shared layer twice.
            return
        if _unannounced:
            _compile_and_announce(Target.of(loaded[0].device))
        with blaming(self._name):
            for weight in self.weights:
                weight.pack(layer, self._is_dummy)
        if (use := self._use(layer)).kind not in _warm:
            warming.warm([use])
            _warm.add(use.kind)


def _compile_and_announce(target: Target) -> None:
    """For all the model's layers at once, so that their kernels compile side by side."""
    methods, _unannounced[:] = list(_unannounced), []
    kinds = {method._kind: method for method in methods}
    specs = {kind: [weight.spec(target) for weight in method.weights] for kind, method in kinds.items()}
    needed = kernels.distinct(x for kind, method in kinds.items() for x in method._problems(specs[kind], target))
    compiling.compile_all(needed)

    taken: dict[str, Counter[str]] = {}
    for method in methods:
        spec = specs[method._kind][0]
        taken.setdefault(method.noun, Counter())[f"{spec.format} with {spec.act or '16-bit'} activations"] += 1
    layers = (
        f"{counts.total()} {noun.format('s' * (counts.total() > 1))} ({_listed(counts, ', ')})"
        for noun, counts in taken.items()
    )
    backends = Counter(plan.backend for _, plan in needed)
    internals.log(f"qmm multiplies {' and '.join(layers)}, with {_listed(backends, ' and ')} kernels.")
    for backend, reason in {name: why for _, plan in needed for name, why in plan.passed_over.items()}.items():
        internals.log(f"qmm passes over its {backend} backend: {reason}.")


def _listed(counts: Counter[str], separator: str) -> str:
    return separator.join(f"{count} {what}" for what, count in counts.items())
