"""What a compressed-tensors config says of each layer."""

from dataclasses import dataclass, replace

from qmm.checkpoints.patterns import Matcher, Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.common import Scheme, integer_scheme, read_block, read_group_size
from qmm.errors import UnsupportedError
from qmm.formats import ACTIVATION_FORMATS, FORMATS, activation_group

# Whether each `format` packs its codes into `weight_packed`. With None, the tensors tell.
_PACKED = {
    "pack-quantized": True,
    "nvfp4-pack-quantized": True,
    "mxfp4-pack-quantized": True,
    "mxfp6-pack-quantized": True,
    "int-quantized": False,
    "float-quantized": False,
    "naive-quantized": False,
    "mxfp8-quantized": False,
    "mixed-precision": None,
}


@dataclass(frozen=True)
class Group:
    """An entry of `config_groups`."""

    scheme: Scheme
    packed: bool | None
    symmetric: bool | None
    reordered: bool


class Config:
    def __init__(self, settings: Settings) -> None:
        check_transforms(settings)
        patterns, sparsity = Patterns(settings.file), settings.section("sparsity_config")
        self.has_bitmasks = sparsity.choice("format", ("dense", "sparse-24-bitmask"), "dense") != "dense"
        self.ignores = _any_of(settings.strings("ignore"), patterns)
        self._is_two_of_four, targets = sparsity.get("sparsity_structure", str) == "2:4", sparsity.strings("targets")
        self._prunes_all = not targets or any(map(_is_class, targets))
        self._pruned, self._unpruned = _any_of(targets, patterns), _any_of(sparsity.strings("ignore"), patterns)
        self._named: dict[str, Group] = {}
        for entry in settings.sections("config_groups").values():
            if entry.section("weights"):
                group = read_group(entry, settings)
                self._named |= dict.fromkeys(entry.strings("targets") or ["Linear"], group)
        self._matched: list[tuple[Matcher, Group]] = [
            (patterns.regex(target[3:]), self._named[target])
            for target in sorted(self._named)
            if target.startswith("re:")
        ]
        self._classes = list(filter(_is_class, self._named))

    def prunes(self, name: str) -> bool:
        """Whether the layer is said to be 2:4, however it is stored."""
        return self._is_two_of_four and (self._prunes_all or self._pruned(name)) and not self._unpruned(name)

    def group(self, name: str) -> Group:
        """As in the tool, a name beats a pattern, which beats a class. A file has no classes, so the name stands in."""
        if group := self._named.get(name) or next((group for matches, group in self._matched if matches(name)), None):
            return group
        if not self._classes:
            raise ValueError(f"{name} is quantized, but no entry of config_groups targets it")
        likely = "Embedding" if "embed" in name.rpartition(".")[2] else "Linear"
        return self._named.get(likely) or self._named[self._classes[0]]


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _any_of(entries: list[str], patterns: Patterns) -> Matcher:
    names, matchers = set(entries), [patterns.regex(entry[3:]) for entry in entries if entry.startswith("re:")]
    return lambda name: name in names or any(matches(name) for matches in matchers)


def check_transforms(settings: Settings) -> None:
    """Rotations that are folded into the weights need nothing of us. The others would have to run in the model."""
    for transform in settings.section("transform_config").sections("config_groups").values():
        for use in transform.listed_sections("apply"):
            if (location := use.get("location", str) or "").lower() not in ("weight_input", "weight_output"):
                raise UnsupportedError(
                    f"{use.file}: transform_config rotates at {location!r} at run time, which qmm does not do"
                )


def read_group(entry: Settings, settings: Settings) -> Group:
    weights, inputs = entry.section("weights"), entry.section("input_activations")
    layout = (entry if entry.get("format", str) else settings).choice("format", _PACKED, "mixed-precision")
    scheme = _scheme(weights, ("tensor", "channel", "group", "tensor_group", "block"), layout.startswith("mx"))
    if isinstance(scheme.group_size, tuple) and scheme.format != "fp8":
        raise UnsupportedError(
            f"{entry.file}: strategy 'block' is read for 8-bit floats only, got it with {scheme.format}"
        )
    if entry.section("output_activations") and settings.wants_activations:
        raise UnsupportedError(f"{entry.file}: output_activations must be null, since qmm does not quantize results")
    if inputs and settings.wants_activations:
        scheme = _with_activations(scheme, inputs)
    order = weights.choice("actorder", ("group", "dynamic", "weight", "static", True, False), False)
    return Group(scheme, _PACKED[layout], weights.get("symmetric", bool), order in ("group", "dynamic", True))


def _scheme(arguments: Settings, strategies: tuple[str, ...], mx: bool) -> Scheme:
    integer = arguments.choice("type", ("int", "float"), "int") == "int"
    bits = arguments.choice("num_bits", range(2, 9) if integer else (4, 6, 8), 8)
    size = read_group_size(arguments)
    implied = "tensor" if size is None else "channel" if size == "channel" else "group"
    strategy = arguments.choice("strategy", strategies, implied)
    if strategy == "block":
        size = read_block(arguments, "block_structure")
    elif strategy in ("tensor", "channel", "token"):
        size = "tensor" if strategy == "tensor" else "channel"
    elif size is None:
        raise ValueError(f"{arguments.file} lacks group_size, which strategy {strategy!r} needs")
    if integer:
        return integer_scheme(bits, size)
    if bits == 4:
        return Scheme("nvfp4" if arguments.choice("group_size", (16, 32)) == 16 else "mxfp4", size)
    if bits == 6:
        return Scheme("mxfp6_e2m3", arguments.choice("group_size", (32,)))
    byte_scales = mx or (arguments.get("scale_dtype", str) or "").endswith("uint8")
    return Scheme("mxfp8" if size == 32 and byte_scales else "fp8", size)


def _with_activations(weights: Scheme, inputs: Settings) -> Scheme:
    """Where the tool computes one scale a tensor, or FP8 scales for other groups, qmm computes one a token."""
    scheme = _scheme(inputs, ("tensor", "token", "group", "tensor_group"), mx=True)
    act, size = f"int{scheme.bits}" if scheme.narrow_bits else scheme.format, scheme.group_size
    static = inputs.choice("dynamic", (False, True, "local"), size != "tensor" and act != "nvfp4") is not True
    if act not in ACTIVATION_FORMATS or inputs.get("symmetric", bool) is False:
        kind = "asymmetric" if act in ACTIVATION_FORMATS else act
        raise UnsupportedError(
            f'{inputs.file}: input_activations are {kind}, which qmm cannot quantize to; load_model has act="none"'
        )
    if isinstance(size, int) and size != activation_group(act, weights.group_size) and (act != "fp8" or static):
        raise UnsupportedError(
            f"{inputs.file}: input_activations are {act} in groups of {size}, "
            f"which qmm does not pair with a weight of group_size {weights.group_size!r}"
        )
    return replace(weights, act=act, calibrated=static and FORMATS[act].scale != "e8m0")
