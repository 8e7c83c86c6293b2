"""Communicate between the ranks: the processes that torchrun starts for one job.

Without torchrun there is one rank, and nothing is sent.
"""

import datetime as dt
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from barstore.errors import BarstoreError, RemoteError, SettingsError
from barstore.machine import launched_rank
from barstore.train.runtime.devices import choose_device

T = TypeVar("T")

_TIMEOUT = dt.timedelta(days=1)  # the other ranks wait while rank 0 reads bars


@dataclass(frozen=True)
class Ranks:
    """This process's rank, the number of ranks, and the operations that involve them all.

    Every rank must make the same calls in the same order. They use torch's gloo backend, which
    runs on the CPU, so no GPU has to wait.
    """

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that writes files and prints."""
        return self.rank == 0

    def device(self, name: str) -> torch.device:
        """Return this rank's device. With several ranks on CUDA, each takes its own GPU."""
        if self.size == 1 or name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
            return choose_device(name)
        if name not in ("auto", "cuda"):
            raise SettingsError(f"each rank takes its own GPU, not {name}; use --device cuda")
        torch.cuda.set_device(device := choose_device(int(os.environ.get("LOCAL_RANK", 0))))
        return device

    def sum(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum of every rank's `values`."""
        if self.size == 1:
            return list(values)
        distributed.all_reduce(total := torch.tensor(values, dtype=torch.float64), group=self.group)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def scatter(self, values: list[T] | None) -> T:
        """Return this rank's element of rank 0's `values`. The other ranks pass None."""
        distributed.scatter_object_list(received := [None], values, 0, self.group)
        return cast(T, received[0])

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0. Return its result, or raise its BarstoreError, on every rank."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work() if self.is_rank_zero else None]
        except BarstoreError as error:
            outcome = [error]
        distributed.broadcast_object_list(outcome, 0, self.group)
        if isinstance(outcome[0], BarstoreError):
            raise outcome[0]
        return cast(T, outcome[0])


SINGLE_RANK = Ranks()


@contextmanager
def join_ranks(wanted: bool) -> Iterator[Ranks]:
    """Yield the ranks of this job, or a single rank if not `wanted` or not under torchrun.

    A process group that the caller has already started is used, and is left running.
    """
    if not wanted or not (distributed.is_initialized() or launched_rank()[1] > 1):
        yield SINGLE_RANK
        return
    if started_here := not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, timeout=_TIMEOUT)
    try:
        group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RemoteError("another rank has stopped; see its message") from None
    finally:
        if started_here:
            distributed.destroy_process_group()
