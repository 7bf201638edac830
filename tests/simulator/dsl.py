"""A stand-in for the names of the CuTe DSL that kernels use, and the loader that gives kernels those instead."""

import ast
import builtins
import contextlib
import functools
import importlib.util
import re
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.simulator import instructions, machine
from tests.simulator.machine import LANE, Cluster, Mbarrier, lanes, local


def _number(dtype):
    return type(dtype.__name__, (), {"dtype": dtype, "__new__": lambda cls, value: lanes(value, dtype)})


Int32, Int64, Uint32, Float32, Boolean = map(_number, (np.int32, np.int64, np.uint32, np.float32, np.bool_))


class Registers:
    """A tensor in registers, whose first index is the fastest."""

    def __init__(self, values):
        self.values = values

    def _index(self, index):
        if isinstance(index, int):
            return np.unravel_index(index, self.values.shape, order="F")
        return tuple(slice(None) if i is None else i for i in index)

    def __getitem__(self, index):
        value = self.values[self._index(index)]
        return Registers(value) if value.dtype == object else value

    def __setitem__(self, index, value):
        self.values[self._index(index)] = value

    def fill(self, value):
        for i in range(self.values.size):
            self[i] = Float32(value)


@contextlib.contextmanager
def _only(mask):
    """Let only some lanes load and store, and say whether there are any."""
    before, local.warp.active = local.warp.active, local.warp.active & np.asarray(mask, bool)
    yield local.warp.active.any()
    local.warp.active = before


class _Branches(ast.NodeTransformer):
    """Lanes may disagree about an `if` in the body of a kernel, unless it has an `else`."""

    def visit_FunctionDef(self, node):
        return self.generic_visit(node) if "cute.kernel" in map(ast.unparse, node.decorator_list) else node

    def visit_If(self, node):
        if self.generic_visit(node).orelse:
            return node
        (masked,) = ast.parse(f"with _only({ast.unparse(node.test)}) as _taken:\n if _taken: pass").body
        masked.body[0].body = node.body
        return masked


def _range(*bounds, unroll=None):
    """Lanes may leave a loop at different times."""
    value, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    value = value if np.ndim(value) else Int32(value)
    while np.asarray(value < stop).any():
        with _only(value < stop):
            yield value
        value = value + step


def _elementwise(function):
    def typed(*values):
        dtypes = [x.dtype for x in values[-2:] if np.ndim(x)]
        return lanes(function(*values), np.result_type(*dtypes) if dtypes else np.int32)

    return typed


def _kernel(function):
    def launch(arguments, grid, block, cluster=None, smem=0, **hints):
        size = int(cluster[0]) if cluster else 1
        for index in range(count := int(grid[0]) // size):
            Cluster(index, count, size, int(block[0]), int(smem)).run(functools.partial(function, *arguments))

    return lambda *arguments: SimpleNamespace(launch=functools.partial(launch, arguments))


def _land_copies(pending):
    while len(local.warp.copies) > pending + 1:
        for copy in local.warp.copies.pop(0):
            copy()


def _cluster_arrive():
    local.warp.cluster_arrivals += 1


def _cluster_wait():
    warp = local.warp
    warp.wait(lambda: all(x.cluster_arrivals >= warp.cluster_arrivals for x in warp.cluster.warps if x.alive))


def _mbarrier_init(address, count):
    local.warp.cta.mbarriers[int(address)] = Mbarrier(count, count)


def _expect(address, nbytes):
    threads = int(local.warp.active.sum())
    local.warp.mbarrier(address).update(threads, threads * int(nbytes))


def _nothing(*arguments):
    pass


_ARCH = SimpleNamespace(
    thread_idx=lambda: [Int32(32 * local.warp.index + LANE)],
    lane_idx=lambda: Int32(LANE),
    block_idx=lambda: [Int32(local.warp.cta.index)],
    block_idx_in_cluster=lambda: Int32(local.warp.cta.rank),
    cluster_idx=lambda: [Int32(local.warp.cluster.index)],
    cluster_dim=lambda: [Int32(local.warp.cluster.count)],
    get_dyn_smem=lambda kind, alignment: SimpleNamespace(toint=lambda: machine.SHARED_BASE),
    make_warp_uniform=lambda x: Int32(int(x)),
    shuffle_sync=lambda x, lane: x[np.broadcast_to(lane, 32)],
    shuffle_sync_bfly=lambda x, mask: x[LANE ^ mask],
    elect_one=lambda: _only(LANE == 0),
    barrier=lambda: local.warp.arrive(0, local.warp.cluster.threads, True),
    cp_async_commit_group=lambda: local.warp.copies.append([]),
    cp_async_wait_group=_land_copies,
    cluster_arrive_relaxed=_cluster_arrive,
    cluster_wait=_cluster_wait,
    mbarrier_init=_mbarrier_init,
    mbarrier_wait=lambda address, phase: local.warp.wait_for_phase(address, phase),
    mbarrier_arrive_and_expect_tx=_expect,
    **dict.fromkeys(
        ("sync_warp", "mbarrier_init_fence", "setmaxregister_increase", "setmaxregister_decrease"), _nothing
    ),
    cp_async_bulk_commit_group=lambda: local.warp.copies.append([]),
    cp_async_bulk_wait_group=lambda pending, read: _land_copies(pending),
)
_CUTE = SimpleNamespace(
    arch=_ARCH,
    jit=lambda function: function,
    kernel=_kernel,
    Tensor=Registers,
    make_rmem_tensor=lambda shape, kind: Registers(np.empty(shape, object)),
    size=lambda tensor: tensor.values.size,
    make_ptr=lambda kind, address, space, assumed_align: address,
)
# One namespace answers for every module of the DSL.
_CUTLASS = SimpleNamespace(
    **{name: globals()[name] for name in ("Int32", "Int64", "Uint32", "Float32", "Boolean")},
    **dict.fromkeys(("Uint8", "ir", "llvm", "CuTeDSL", "CUstream")),
    cute=_CUTE,
    warpgroup=SimpleNamespace(fence=_nothing, commit_group=_nothing, wait_group=_nothing),
    AddressSpace=SimpleNamespace(smem=None),
    CUDA_VERSION=SimpleNamespace(major=13, minor=4),
    Constexpr=list,
    const_expr=lambda x: x,
    range=_range,
    range_constexpr=range,
    select_=_elementwise(np.where),
    min=_elementwise(np.minimum),
    max=_elementwise(np.maximum),
)


def _copy_box(v, maps, which, target, token, column, barrier):
    """`tma.copy`: a box of the activations, with zeros past their end, as swizzled panels."""
    (p, (rows, width)), warp = maps[which], local.warp
    first, row_bytes = int(column) * width, int(p.a_stride if v.act_quantized else 2 * p.k)
    box, present = np.zeros((rows, width), np.uint8), np.arange(int(token), min(int(token) + rows, int(p.m)))
    if len(present) and (nbytes := min(width, row_bytes - first)) > 0:
        box[: len(present), :nbytes] = warp.read("global", int(p.a) + first + present * int(p.a_stride), nbytes)
    places = int(target) + np.arange(box.size)
    panels = box.reshape(rows, -1, v.panel_bytes).swapaxes(0, 1)
    warp.cta.shared[places ^ (places >> 3 & v.panel_bytes - 16)] = panels.flatten()
    warp.mbarrier(barrier).update(nbytes=-box.size)


def _copy_outputs(v, tensor, place, token, rows, column, barrier):
    """`tma.copy_outputs`. A store reads its panel only when it is waited for, so that an early release shows."""
    (p, is_aligned, loads), warp = tensor, local.warp
    assert is_aligned and loads == (barrier is not None) and 0 < int(rows) <= v.tile_m
    places, nbytes = int(place) + np.arange(128 * v.tile_m).reshape(-1, 128), 2 * min(64, int(p.n) - int(column))
    places ^= places >> 3 & 0x70
    rows = min(v.tile_m, int(p.m) - int(token)) if loads else int(rows)
    addresses = int(p.out) + 2 * int(column) + (int(token) + np.arange(rows)) * int(p.out_stride)
    inside = places[:rows, : max(nbytes, 0)]
    if loads:
        warp.cta.shared[places] = 0
        warp.cta.shared[inside] = warp.read("global", addresses, nbytes) if nbytes > 0 else 0
        warp.mbarrier(barrier).update(nbytes=-places.size)
    elif nbytes > 0:
        warp.copies[-1].append(lambda: warp.write("global", addresses, warp.cta.shared[inside]))


def _import(name, scope=None, names=None, fromlist=(), level=0):
    if name.split(".")[0] in ("cutlass", "cuda"):
        return _CUTLASS
    if name == "importlib":
        return SimpleNamespace(import_module=load)
    if not name.startswith("qmm."):
        return builtins.__import__(name, scope, names, fromlist, level)
    module = load(name)
    is_module = lambda x: hasattr(module, "__path__") and importlib.util.find_spec(f"{name}.{x}")  # noqa: E731
    return SimpleNamespace(**{x: load(f"{name}.{x}") if is_module(x) else getattr(module, x) for x in fromlist})


@functools.cache
def load(name):
    """A module of qmm. One that needs the DSL is a private copy, so that the real one can be compiled beside it."""
    if name.endswith("common.tma"):
        maps = {
            "tensor_map": lambda p, v, box: (p, box),
            "output_map": lambda p, v, aligned, loads: (p, aligned, loads),
        }
        return SimpleNamespace(**maps, OUTPUT_COLUMNS=64, prefetch=_nothing, copy=_copy_box, copy_outputs=_copy_outputs)
    path = Path(importlib.util.find_spec(name).origin)
    if not re.search(r"^(from|import) (cutlass|qmm.instructions)", source := path.read_text(), re.MULTILINE):
        return importlib.import_module(name)
    module = ModuleType(name)
    module.__builtins__ = vars(builtins) | {"__import__": _import, "_only": _only}
    exec(compile(_Branches().visit(ast.parse(source)), path, "exec", dont_inherit=True), vars(module))
    if name.endswith("instructions.ptx"):
        module.asm, module.capability = instructions.asm, lambda: machine.card.capability
        module.constant = functools.cache(module.constant)
    return module
