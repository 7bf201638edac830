"""Drawing a case from a seed and its number alone, so that any one can be run again."""

import random
from dataclasses import dataclass, replace

import torch

import qmm
from tests.stress.kernels import KERNELS, LAYER_USES, Kernel
from tests.support import FP16, Routing

LAYOUTS = ("own", "flat", "padded", "offset", "odd_stride", "stepped", "transposed")
_CASES_A_WEIGHT = 4  # making a weight takes longer than checking a product
_MOST_CODES = 1_000_000


@dataclass(frozen=True)
class Weight:
    experts: int | None
    n: int
    k: int
    seed: int
    unfoldable: bool = False


@dataclass(frozen=True)
class Case:
    kernel: Kernel
    config: qmm.Config
    weight: Weight
    m: int
    routing: Routing | None
    a_layout: str
    out_layout: str  # "own" leaves it to qmm
    bias_dtype: torch.dtype | None
    processors: int | None  # that the plan is told of; with few, each block takes many tiles
    seed: int
    tail: int = 0  # the first feature of a second launch, if there is one

    def __str__(self):
        drawn = {name: value for name, value in vars(self).items() if name not in ("kernel", "config")}
        return f"{self.kernel}, split_k={self.config.split_k}, " + ", ".join(f"{k}={v}" for k, v in drawn.items())


def numbers(kernel_index, rounds):
    return [kernel_index + turn * len(KERNELS) for turn in range(rounds)]


def _size(rng, tile, most):
    """A size that is tiny, beside a multiple of the tile, or anything."""
    beside = tile * rng.randint(1, max(1, most // tile)) + rng.choice((-8, -1, 0, 0, 1, 8))
    return max(1, rng.choice((rng.randint(1, 9), beside, beside, rng.randint(1, most), rng.randint(1, most))))


def _tile_k(config):
    return max(config.tile_k or 0, 128)


def _weight(rng, kernel, small):
    config = kernel.config
    ring = ((config.stages or 8) + 1) * _tile_k(config) * (config.warps if config.kernel == "mma" else 1)
    if small:  # yet with two tiles, and more steps than stages
        experts, n = 3, config.tile_n + rng.choice((8, rng.randint(1, 16)))
        k = ring * (1 + kernel.split) + rng.randint(1, 128)
    else:
        experts = rng.choice((1, 2, 3, 5, 8, 8, rng.randint(9, 70)))
        n, k = _size(rng, config.tile_n, 3 * config.tile_n + 64), _size(rng, 128, max(2 * ring, 1500))
        if kernel.grouped:
            n = min(n, max(8, _MOST_CODES // (experts * k)))
    if kernel.backend == "triton":
        k = min(k, 2048)  # past which the quantizer is another kernel
    if kernel.use:  # These are judged by whole rows, and a layer's second product has half of N as its K.
        n = 2 * max(n, 132) if kernel.use in LAYER_USES else max(n + n % 2, 128)
        k = min(k, 64 + k % 256) if experts > 8 and kernel.grouped else k
    if kernel.aligned_outs == (True,):
        n += -n % (16 if kernel.use else 8)
    least_k = [
        bool(kernel.use) * 64,
        kernel.split * (_tile_k(config) + 1),
        (kernel.kind.group_index == "uneven") * 300,  # with one group it would be even
        (kernel.out_dtype == FP16) * 16,  # a lone product can be subnormal, where no relative bound holds
    ]
    k, seed = k + max(least_k) * (k < max(least_k)), rng.getrandbits(31)
    # A lone tiny row would underflow the check.
    unfoldable = kernel.has_two_decoders and not kernel.use and n > 1 and rng.random() < 0.3
    return Weight(experts if kernel.grouped else None, n, k, seed, unfoldable)


def _routing(rng, experts, tile_m, small):
    if small:
        return Routing(tuple(rng.sample((tile_m + 1, 0, rng.randint(1, tile_m)), experts)), tail=rng.randint(0, 2))
    most = 2 * tile_m + 1 if experts <= 8 else 3
    counts = [0 if rng.random() < 0.3 else _size(rng, min(tile_m, most), most) for _ in range(experts)]
    if rng.random() < 0.15:  # all rows with one expert, or with none
        only = rng.randint(0, experts)
        counts = [sum(counts) * (expert == only) for expert in range(experts)]
    return Routing(tuple(counts), tail=rng.choice((0, 0, 1, tile_m + 1)))


def _out_layout(rng, kernel, n, m):
    if kernel.aligned_outs == (True,):
        return rng.choice(("own", "flat", "padded", "stepped"))
    if kernel.aligned_outs == (False,) and n % 8 == 0:
        return rng.choice(("offset", "odd_stride")) if m > 1 else "offset"
    return rng.choice(LAYOUTS)


def draw(seed, number, small=False):
    turn, index = divmod(number, len(KERNELS))
    kernel, rng = KERNELS[index], random.Random(f"case {seed} {number}")
    weight = _weight(random.Random(f"weight {seed} {index} {turn // (1 if small else _CASES_A_WEIGHT)}"), kernel, small)
    config, tile_m = kernel.config, kernel.config.tile_m
    if kernel.split and kernel.use not in LAYER_USES:
        parts = min(-(-weight.k // _tile_k(config)), 8 if config.kernel in ("wgmma", "direct") else 16)
        config = replace(config, split_k=2 if small else rng.randint(2, parts))
    if kernel.grouped:
        routing = _routing(rng, weight.experts, tile_m, small)
        m = routing.m
    else:
        routing, m = None, tile_m + rng.randint(1, 7) if small else _size(rng, tile_m, max(3 * tile_m, 140))
    layouts = rng.choice(LAYOUTS), _out_layout(rng, kernel, weight.n, m)
    if small and turn == 0:  # memcheck sees the ends of an allocation only
        layouts = "own", layouts[1] if kernel.aligned_outs == (False,) else "own"
    processors = 1 if small else rng.choice((None, None, 1, 3))
    bias_dtype = rng.choice(kernel.bias_dtypes)
    own_seed, may_cut = rng.getrandbits(31), config.kernel in ("wgmma", "direct") and not kernel.grouped
    tail = rng.choice((0, *range(0, weight.n, 128))) if may_cut else 0
    return Case(kernel, config, weight, m, routing, *layouts, bias_dtype, processors, own_seed, tail)
