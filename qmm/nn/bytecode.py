"""Finding the layers whose weight a module reads itself, instead of calling them."""

import dis
import functools
import inspect
from collections.abc import Iterator

_HARMLESS = ("dtype", "device", "shape")  # what a packed weight still answers


@functools.cache
def _chains(kind: type) -> list[list[str]]:
    """The attributes of `self` that `forward` uses, itself or in a method that it calls."""
    chains, methods = [], ["forward"]
    for method in methods:
        functions = [vars(base)[method] for base in kind.__mro__ if inspect.isfunction(vars(base).get(method))]
        for chain in (chain for function in functions for chain in _attribute_chains(inspect.unwrap(function))):
            if chain[0] not in methods:
                methods.append(chain[0])
            chains.append(chain)
    return chains


@functools.cache
def weights_read_by(kind: type) -> frozenset[str]:
    """Each `a.b` for which `forward`, or a method that it calls, uses the values of `self.a.b.weight`."""
    paths = set()
    for chain in _chains(kind):
        if "weight" in chain[1:]:
            end = chain.index("weight", 1)
            if not any(name in _HARMLESS for name in chain[end + 1 : end + 2]):
                paths.add(".".join(chain[:end]))
    return frozenset(paths)


def layers_only_read_by(kind: type) -> frozenset[str]:
    """Those of `weights_read_by` that are never called, so that no branch could use a quantized one."""
    return weights_read_by(kind).difference(map(".".join, _chains(kind)))


def _attribute_chains(function: object) -> Iterator[list[str]]:
    """`self.a.b` gives ["a", "b"]. Bytecode is read because a notebook or a frozen program has no source."""
    chain: list[str] | None = None
    for step in dis.get_instructions(function):  # type: ignore[arg-type]
        if step.opname == "EXTENDED_ARG":
            continue
        if chain is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
            continue
        if chain:
            yield chain
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval  # fused loads
        chain = [] if ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and loaded == "self" else None
