"""The processes that torchrun has started for one job. Without it there is one, and no traffic."""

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

_PATIENCE = dt.timedelta(days=1)  # the others wait while rank 0 reads bars


@dataclass(frozen=True)
class Ranks:
    """All must make the same calls in the same order. They talk over gloo, so no GPU stalls."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def device(self, name: str) -> torch.device:
        if self.size == 1 or name == "cpu" or not (name != "auto" or torch.cuda.is_available()):
            return choose_device(name)
        if name not in ("auto", "cuda"):
            raise SettingsError(f"each rank takes its own GPU, not {name}; use --device cuda")
        torch.cuda.set_device(device := choose_device(int(os.environ.get("LOCAL_RANK", 0))))
        return device

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        distributed.all_reduce(total := torch.tensor(values, dtype=torch.float64), group=self.group)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def scatter(self, values: list[T] | None) -> T:
        """The leader's list has one for each rank."""
        distributed.scatter_object_list(own := [None], values, 0, self.group)
        return cast(T, own[0])

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Its result, or its error, on every rank."""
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


ALONE = Ranks()


@contextmanager
def joined(wanted: bool) -> Iterator[Ranks]:
    if not wanted or not (distributed.is_initialized() or launched_rank()[1] > 1):
        yield ALONE
        return
    if is_ours := not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, timeout=_PATIENCE)
    try:
        group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RemoteError("another rank has stopped; see its message") from None
    finally:
        if is_ours:
            distributed.destroy_process_group()
