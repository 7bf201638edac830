"""The simulated card. A value is an array of 32 lanes, and each warp is a thread that runs until it has to wait."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

SHARED_BASE = 1024
RANK_SHIFT = 24  # `mapa` puts one more than a CTA's rank in these bits of a shared address.
LANE = np.arange(32)


class Lanes(np.ndarray):
    """As in the DSL, nothing changes a value in place, and only a value that all lanes share can steer a branch."""

    def __index__(self):
        values = self.tolist()
        assert values.count(values[0]) == 32, "lanes disagree about a branch that the simulator cannot mask"
        return int(values[0])

    def __bool__(self):
        return bool(self.__index__())

    __int__ = __index__
    __iadd__, __isub__, __imul__ = np.ndarray.__add__, np.ndarray.__sub__, np.ndarray.__mul__


def lanes(value, dtype):
    return (value.astype(dtype) if np.ndim(value) else np.full(32, value).astype(dtype)).view(Lanes)


class Stopped(Exception):
    """A warp has run `exit`, or another has failed."""


class Card:
    def __init__(self):
        self.capability, self.tensors = 0, {}

    def map(self, tensor):
        storage = tensor.untyped_storage()
        self.tensors[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()

    def find(self, first, last):
        for start, memory in self.tensors.items():
            if start <= first and last <= start + len(memory):
                return memory, start
        raise AssertionError(f"{first:#x} to {last:#x} is not within one of the launch's tensors")


@dataclass
class Mbarrier:
    count: int
    pending: int
    nbytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, nbytes=0):
        self.pending, self.nbytes = self.pending - arrivals, self.nbytes + nbytes
        assert self.pending >= 0, "a barrier has more arrivals than its count"
        if self.pending == 0 and self.nbytes == 0:
            self.pending, self.phase = self.count, self.phase ^ 1


@dataclass
class Cta:
    index: int
    rank: int
    shared: np.ndarray
    mbarriers: dict = field(default_factory=dict)
    arrived: dict = field(default_factory=lambda: defaultdict(int))  # Threads, ever, at each named barrier.


class Cluster:
    """The CTAs that run together. One warp runs at a time, so a failure repeats, and a deadlock is seen at once."""

    def __init__(self, index, count, size, threads, shared_bytes):
        # Stale shared memory reads as NaN.
        memories = np.full((size, SHARED_BASE + shared_bytes), 0xFF, np.uint8)
        self.ctas = [Cta(index * size + rank, rank, memory) for rank, memory in enumerate(memories)]
        self.warps = [Warp(self, cta, i) for cta in self.ctas for i in range(threads // 32)]
        self.index, self.count, self.threads, self.errors = index, count, threads, []

    def hand_on(self, warp):
        """Wake the next warp that can go on."""
        after = self.warps.index(warp) + 1
        alive = [other for other in self.warps[after:] + self.warps[:after] if other.alive]
        if alive and not self.errors and not any(other.can_go() for other in alive):
            self.errors.append(AssertionError("every warp waits for another"))
        if alive:
            next(other for other in alive if self.errors or other.can_go()).turn.release()

    def run(self, body):
        threads = [threading.Thread(target=warp.run, args=(body,), daemon=True) for warp in self.warps]
        for thread in threads:
            thread.start()
        self.warps[0].turn.release()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]


class Warp:
    def __init__(self, cluster, cta, index):
        self.cluster, self.cta, self.index = cluster, cta, index
        self.turn, self.can_go, self.alive = threading.Semaphore(0), lambda: True, True
        self.active, self.registers = np.ones(32, bool), {}
        self.copies, self.cluster_arrivals = [[]], 0  # The groups of `cp.async` that have not landed.
        self.has_waited = card.capability < 90

    def run(self, body):
        local.warp = self
        self.turn.acquire()
        try:
            with np.errstate(all="ignore"):
                if not self.cluster.errors:
                    body()
        except Stopped:
            pass
        except Exception as error:  # noqa: BLE001  `Cluster.run` raises it.
            self.cluster.errors.append(error)
        self.alive = False
        self.cluster.hand_on(self)

    def wait(self, condition):
        if not condition():
            self.can_go = condition
            self.cluster.hand_on(self)
            self.turn.acquire()
            if self.cluster.errors:
                raise Stopped

    def wait_for_phase(self, address, phase):
        barrier, phase = self.mbarrier(address), int(phase)
        self.wait(lambda: barrier.phase != phase)

    def arrive(self, barrier, threads, waits):
        self.cta.arrived[barrier] += 32
        goal = -(-self.cta.arrived[barrier] // threads) * threads
        self.wait(lambda: not waits or self.cta.arrived[barrier] >= goal)

    def shared_of(self, address):
        """The CTA that a shared address belongs to, and the address within it."""
        rank = int(address) >> RANK_SHIFT
        return self.cluster.ctas[rank - 1] if rank else self.cta, int(address) % (1 << RANK_SHIFT)

    def mbarrier(self, address):
        cta, place = self.shared_of(address)
        return cta.mbarriers[place]

    def locate(self, space, addresses, nbytes):
        """The memory that holds some addresses, and the indices of `nbytes` from each."""
        addresses = np.asarray(addresses, np.int64)
        alignment = nbytes if nbytes in (1, 2, 4, 8) else 16  # Other sizes are bulk copies, perhaps cut short.
        assert not (addresses % alignment).any(), f"an access of {nbytes} bytes is misaligned"
        if space in ("global", "settled"):  # What is settled was written before the previous kernel's own wait.
            assert self.has_waited or space == "settled", "global memory is used before the PDL wait"
            memory, start = card.find(addresses.min(), addresses.max() + nbytes)
        else:
            memory, start = self.shared_of(addresses[0])[0].shared, addresses[0] >> RANK_SHIFT << RANK_SHIFT
            assert addresses.min() - start >= SHARED_BASE
        return memory, (addresses - start)[:, None] + np.arange(nbytes)

    def read(self, space, addresses, nbytes):
        memory, indices = self.locate(space, addresses, nbytes)
        return memory[indices]

    def write(self, space, addresses, values):
        memory, indices = self.locate(space, addresses, values.shape[1])
        memory[indices] = values


card, local = Card(), threading.local()
