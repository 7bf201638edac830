"""What a backend is asked, and what it answers."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from qmm.epilogue import PLAIN, Epilogue
from qmm.errors import check_choice
from qmm.formats import ceil_div
from qmm.layouts.columns import sorted_spec
from qmm.layouts.groups import Encoding
from qmm.tensors.activations import Activations
from qmm.tensors.packed import Packed, Scales, Spec, dtype_name
from qmm.tensors.routing import named_experts, row_experts


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90", "gfx942", or a device type such as "cpu"
    processors: int = 1
    shared_bytes: int = 0  # the most that one block can have
    index: int = 0  # of the device, since a loaded kernel belongs to one

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; 0 elsewhere."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @functools.cached_property
    def key(self) -> str:
        return repr(self)

    @property
    def is_gpu(self) -> bool:
        return self.shared_bytes > 0

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Target":
        if device.type != "cuda":
            return Target(device.type)
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            arch, shared_bytes = gpu.gcnArchName.split(":")[0], gpu.shared_memory_per_block
        else:
            arch, shared_bytes = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Target(arch, gpu.multi_processor_count, shared_bytes, device.index or 0)

    @staticmethod
    def named(arch: str) -> "Target":
        """The best-known card of an architecture; "sm_90a" is "sm_90"."""
        name = arch.removesuffix("a") if isinstance(arch, str) and arch.startswith("sm_") else arch
        check_choice("arch", name, _KNOWN_TARGETS)
        return Target(name, *_KNOWN_TARGETS[name])


_KNOWN_TARGETS = {
    "cpu": (1, 0),
    "sm_80": (108, 166_912),
    "sm_86": (84, 101_376),
    "sm_89": (128, 101_376),
    "sm_90": (132, 232_448),
    "sm_100": (148, 232_448),
    "sm_120": (170, 101_376),
    "sm_121": (48, 101_376),
    "gfx942": (304, 65_536),
}


@dataclass(frozen=True)
class Routing:
    """A product's part in a layer of experts. Its M counts slots, of which a token has one for each expert it chose.

    The first product sorts the slots by expert, and `gathers` each one's token. The second adds up each token's
    weighted rows. A few slots are not worth sorting, and each is then a tile of its own.
    """

    gathers: bool
    by_slot: bool
    top_k: int = 0  # It is given only where a plan depends on it, which is in a second product by slot.


@dataclass(frozen=True)
class Problem:
    spec: Spec
    m: int
    dtype: torch.dtype  # of `a`, before any quantization
    out_dtype: torch.dtype
    target: Target
    act: str | None = None  # the format that `a` reaches the kernel in
    act_group: int | None = None
    epilogue: Epilogue = PLAIN
    residual_dtype: torch.dtype | None = None
    routing: Routing | None = None
    fast: bool = False  # This is set only with an `act`.
    invariant: bool = False
    quantized_already: bool = False  # Whether the caller gave `Activations`.
    widened: bool = False  # Only `emulation` sets this and the next two.
    unquantized: tuple[str, str, int | None] | None = None  # The dtype, `act` and group, if a product may quantize `a`.
    has_codes: bool = False  # Whether `a` is FP8 with a scale for each token, which a product may widen itself.

    @functools.cached_property
    def weight(self) -> Spec:
        """As the kernels see it: with any `group_index` sorted away."""
        return self.spec if self.spec.group_index is None else sorted_spec(self.spec)

    @functools.cached_property
    def for_any_m(self) -> str:
        """A key for what holds at every M. It is a string, which is hashed once."""
        types = f"{self.dtype} {self.out_dtype} {self.act} {self.act_group} {self.residual_dtype}"
        options = f"{self.epilogue} {self.routing} {self.fast} {self.invariant} {self.quantized_already} {self.widened}"
        return f"{self.spec.key} {self.target.key} {types} {options} {self.unquantized} {self.has_codes}"

    @functools.cached_property
    def encoding(self) -> Encoding:
        return Encoding.of(self.weight)

    def with_m(self, m: int) -> "Problem":
        """A copy that keeps the cached properties, none of which depends on M."""
        other = object.__new__(Problem)
        other.__dict__.update(self.__dict__, m=m)
        return other

    def with_n(self, n: int) -> "Problem":
        """The product with some of the features. It keeps `for_any_m`, since no kernel's variant depends on N."""
        other, key = self.with_m(self.m), self.for_any_m
        specs = {name: dataclasses.replace(getattr(self, name), n=n) for name in ("spec", "weight")}
        other.__dict__.update(specs, for_any_m=key)
        return other

    def emulation(self) -> "Problem":
        """The weight-only product of `Widened` activations, which stands in for a pair that has no MMA."""
        plain: dict[str, Any] = {"act": None, "act_group": None, "fast": False, "quantized_already": False}
        if self.dtype.itemsize == 2 and not self.quantized_already and self.spec.act_scale in (None, "scalar"):
            plain["unquantized"] = dtype_name(self.dtype), self.act, self.act_group
        is_fp8_by_token = self.act == "fp8" and self.act_group is None
        plain["has_codes"] = self.quantized_already and is_fp8_by_token and not self.spec.sparse
        return dataclasses.replace(self, dtype=torch.bfloat16, widened=True, **plain)

    @property
    def grouped(self) -> bool:
        """Whether the M rows are shared out among a stack of experts."""
        return self.spec.experts is not None

    @property
    def by_slot(self) -> bool:
        return self.routing is not None and self.routing.by_slot

    def most_token_tiles(self, tile_m: int) -> int:
        """Under any routing. Each expert's rows start a tile."""
        if self.by_slot:
            return self.m
        return (self.m + min(self.spec.experts or 1, self.m) * (tile_m - 1)) // tile_m

    def token_tiles(self, tile_m: int) -> int:
        """Those to expect if rows go to experts at random."""
        if self.by_slot:
            return self.m
        if self.spec.experts in (None, 1):
            return ceil_div(self.m, tile_m)
        return _expected_tiles(self.m, self.spec.experts, tile_m)


@functools.lru_cache(maxsize=4096)
def _expected_tiles(m: int, experts: int, tile_m: int) -> int:
    """An expert takes one more tile for each multiple of `tile_m` that its count of rows, nearly normal, passes."""
    mean = m / experts
    spread = math.sqrt(mean * (1 - 1 / experts))
    if spread > tile_m:
        return round(m / tile_m + experts * (tile_m - 1) / (2 * tile_m))
    sure = max(1, int((mean - 4 * spread) / tile_m))
    chances = [math.erfc(((sure + i) * tile_m + 0.5 - mean) / (spread * math.sqrt(2))) / 2 for i in range(10)]
    tiles = sure - (1 - 1 / experts) ** m + sum(chances)
    return max(1, round(experts * tiles))


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """How a kernel divides a product. Fields left as None are chosen for you.

    A block computes up to `tile_m` tokens by `tile_n` features with `warps` warps, `tile_k` columns a step and `stages`
    steps in flight. `split_k` blocks share the sum of one tile.
    """

    kernel: str | None = None
    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    warps: int | None = None
    stages: int | None = None
    split_k: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if name == "kernel":
                if not (isinstance(value, str) and value.isidentifier()):
                    raise TypeError(f"kernel must be a kernel's name or None, got {value!r}")
            elif type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a positive integer or None, got {value!r}")
        # torch's op takes a config as this string.
        object.__setattr__(self, "_key", " ".join([f"{name}={value}" for name, value in self._given().items()]))

    def _given(self) -> dict[str, int | str]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"


def config_key(config: Config) -> str:
    return config._key  # type: ignore[attr-defined, no-any-return]


def parse_config(key: str) -> Config:
    pairs = (pair.split("=") for pair in key.split())
    return Config(**{name: value if name == "kernel" else int(value) for name, value in pairs})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Plan:
    """What `matmul` runs. `emulated` says that quantized activations are widened to 16 bits or more for the MMA."""

    backend: str
    kernel: str
    config: Config | None = None
    emulated: bool = False
    passed_over: dict[str, str] = field(default_factory=dict, hash=False)  # the reason, for each faster backend
    tuned: bool = False  # Whether the config is the one that `qmm tune` recorded.
    act: str | None = None  # What `precision="fast"` puts in the place of the call's `act`: "fp8" or "none".
    gives_up: tuple[str, ...] = ()  # What else that leaves out of the exact contract.
    quantizes: bool = False  # Whether the product's own kernel quantizes `a`, so that the call is one launch.
    _reads_codes: bool = field(default=False, repr=False)  # Whether it emulates a pair with no `Widened` copy.
    _tail: tuple[int, Config] | None = field(default=None, repr=False)  # A second launch's first feature and config.

    def __str__(self) -> str:
        notes = " (emulated)" * self.emulated + " (tuned)" * self.tuned
        lines = [f"{self.backend}: {self.kernel}{notes} {self.config or ''}".rstrip()]
        lines += [f"from feature {self._tail[0]}: {self._tail[1]}"] if self._tail else []
        lines += [f"fast: {change}" for change in [f"act is {self.act!r}"] * bool(self.act) + [*self.gives_up]]
        return "\n".join(lines + [f"not {backend}: {reason}" for backend, reason in self.passed_over.items()])


def announce_compile(kernel: str) -> None:
    """Tell the user why a call takes seconds."""
    logging.getLogger("qmm").warning(
        "qmm: compiling %s, once; qmm.nn.warm_up(model) or `qmm precompile` does this ahead of time", kernel
    )


Input = torch.Tensor | Activations


class Slots(NamedTuple):
    """A router's choices, as contiguous [tokens, top_k]."""

    routing: Routing
    ids: torch.Tensor
    weights: torch.Tensor
    table: torch.Tensor | None  # A first product writes each expert's end, each row's token and each slot's row here.


@dataclass(slots=True)
class GemmArgs:
    """The arguments of one product, from `matmul` down to the launcher.

    `dispatch.run` lowers them in place. A launcher then finds `out` present, and contiguous rows in `a`, `out`
    and any `residual`, which is a matrix that is either `out` or apart from it.
    `bias` and `ends` are contiguous, and `ends` is present for any stack. The rows of a tensor `a` start on 16 bytes
    and have zeros up to a multiple of 8 elements. The tensors' device is current.

    An expert layer's products have `slots` in place of `ends`. The first's `a` and the second's `out` then have a row
    for each token. The rows between them that have no expert may hold anything.
    """

    a: Input
    b_packed: Packed
    scales: Scales
    ends: torch.Tensor | None
    bias: torch.Tensor | None
    out: torch.Tensor | None
    out_dtype: torch.dtype
    act: str | None = None
    backend: str | None = None
    config: str = ""  # as `config_key` gives it
    precision: str | None = None
    batch_invariant: bool | None = None
    epilogue: Epilogue | None = None
    residual: torch.Tensor | None = None
    slots: Slots | None = None
    # Lowering sets these. Strides are from row to row, in elements.
    m: int = 0
    a_stride: int = 0
    out_stride: int = 0

    def owners(self) -> torch.Tensor:
        """The expert of each row of a stack's `a`, or E for none. If `a` is gathered, these are of its slots."""
        experts, slots = self.b_packed.shape[0], self.slots
        if slots is not None and (slots.table is None or slots.routing.gathers):
            return named_experts(slots.ids, experts).flatten()
        ends = self.ends if slots is None else slots.table
        assert ends is not None
        return row_experts(ends[:experts], self.m)


Launcher = Callable[[GemmArgs], None]


class Backend(Protocol):
    """A module of these functions. The first five compile nothing."""

    def unavailable(self, target: Target) -> str | None:
        """Why nothing can run on `target`, if so."""

    def plan(self, problem: Problem, config: Config) -> Plan:
        """Complete `config`, or raise `UnsupportedError`."""

    def supported(self, problem: Problem) -> list[Config]:
        """Every tile that `plan` accepts."""

    def worth_timing(self, problem: Problem) -> list[Config]:
        """The complete configs that `qmm tune` tries. The first is `plan`'s pick, which is empty if that has a tail."""

    def is_compiled(self, problem: Problem, plan: Plan) -> bool:
        """Whether the disk cache holds all that the plan launches."""

    def precompile(self, problem: Problem, plan: Plan) -> None:
        """Fill the disk cache, with no GPU."""

    def verify(self, problem: Problem, plan: Plan, device: torch.device) -> bool:
        """Try a kernel that is new to this hardware. False if that must wait; `UnsupportedError` if it is wrong."""

    def launcher(self, problem: Problem, plan: Plan) -> Launcher:
        """Load the plan's kernels. The result serves every M, whatever `problem.m` is."""
