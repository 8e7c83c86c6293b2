"""Dask as the executor, seen from the client. `worker` is the other side."""

import logging
import mmap
import pickle
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from barstore import __version__
from barstore.atomic_write import sync
from barstore.errors import RemoteError, SettingsError
from barstore.formatting import first_line
from barstore.machine import cores
from barstore.pipeline.execution import dask_worker
from barstore.pipeline.execution.task_batches import TaskBatcher, TaskOutcome
from barstore.pipeline.execution.workspace import Result, Start, Task, Workspace

CONNECT_SECONDS = 5
WORKERLESS_SECONDS = 120
"""How long a job that has lost all its workers waits for new ones."""


@contextmanager
def connected(scheduler: Any) -> Iterator["Cluster"]:
    """`scheduler` is an address, local:N, or a client, which stays open."""
    try:
        import distributed
    except ImportError:
        raise SettingsError("--scheduler needs Dask; install barstore[dask]") from None
    dask: Any = distributed
    with ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            if scheduler.startswith("local:"):
                client = stack.enter_context(_processes(dask, int(scheduler.partition(":")[2])))
            try:
                client = dask.Client(client, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise RemoteError(
                    f"no Dask scheduler answers at {scheduler} ({first_line(error)}); check the "
                    "address, or start one with `dask scheduler`"
                ) from None
            stack.enter_context(client)
        yield Cluster(client)


@contextmanager
def _processes(dask: Any, count: int) -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        dask.LocalCluster(
            n_workers=count,
            threads_per_worker=max(cores() // count, 1),
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,  # --memory holds; Dask would count mapped files against its own
            local_directory=folder,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


class Cluster:
    """An executor: each stage's function goes to the workers once, as a file."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._wait_for_a_worker(2 * CONNECT_SECONDS)

        def probe() -> tuple[str | None, str, int]:  # local, so that it travels whole
            try:
                from barstore import __version__ as version
            except ImportError:
                return None, "", 0
            return version, socket.gethostname(), mmap.PAGESIZE

        with _reaching():
            found, threads = self._ask_all(probe), client.nthreads()
        for address, (version, _, _) in found.items():
            dask_worker.check_version(address, version, __version__)
        self.threads: int = max(threads.values())
        self._bundles: int = 4 * sum(threads.values())  # to keep under way
        self._one_host = all(host == socket.gethostname() for _, host, _ in found.values())
        self._page = max([mmap.PAGESIZE, *(page for _, _, page in found.values())])

    @property
    def depth(self) -> int:
        """In the stage that is running."""
        return self._bundles * self._bundler.size

    @contextmanager
    def serving(self, space: Workspace, shared: Sequence[Any]) -> Iterator[None]:
        self._pickler = space.use_named_scratch(shared)
        tables = [getattr(own, "table", own) for own in shared]
        theirs = [
            None if table.in_memory else own for own, table in zip(shared, tables, strict=True)
        ]
        files = [own.file.path for own in tables if own.file and not own.file.url]
        job = pickle.dumps(dask_worker.WorkerContext(space.budget, theirs, self._page))
        with self._posted(job) as self._job:
            with _reaching():
                lacking = self._ask_all(
                    dask_worker.unreachable, self._job, [*files[:1], *files[-1:]]
                )
            for address, path in lacking.items():
                if path:
                    raise RemoteError(
                        f"the worker {address} cannot use {path}; the sources and the folder of "
                        "--out must be on a filesystem that all share, under the same path and user"
                    )
            space.executor = self
            try:
                yield
            finally:
                with suppress(Exception):
                    self._client.run(dask_worker.forget, self._job)

    @contextmanager
    def stage(self, work: Callable[[Task], Result]) -> Iterator[Start[Task, Result]]:
        from cloudpickle import Pickler

        data, paths = self._pickler.dumps(work, Pickler)
        for path in () if self._one_host else paths:
            sync(path)
        under_way: set[Any] = set()

        def send(tasks: list[bytes]) -> Callable[[], list[TaskOutcome]]:
            order = (__version__, self._job, stage, tuple(tasks))
            with _reaching():
                under_way.add(
                    future := self._client.submit(dask_worker.perform, *order, pure=False)
                )
            return partial(receive, future)

        def receive(future: Any) -> list[TaskOutcome]:
            outcomes: list[TaskOutcome] = self._wait(future)
            under_way.discard(future)
            return outcomes

        def start(task: Task) -> Callable[[], Result]:
            return partial(finish, bundler.start(self._pickler.dumps(task)[0]))

        def finish(wait: Callable[[], TaskOutcome]) -> Any:
            outcome = wait()
            if isinstance(outcome.result, Exception):
                raise outcome.result
            dask_worker.write_pieces(outcome.seams)
            return self._pickler.loads(outcome.result)

        self._bundler = bundler = TaskBatcher(send, trials=self._bundles // 2)
        with self._posted(data) as stage:
            try:
                yield start
            finally:
                with suppress(Exception):
                    self._client.cancel(list(under_way))

    @contextmanager
    def _posted(self, data: bytes) -> Iterator[Path]:
        """A task does nothing once its file is gone."""
        (path := self._pickler.folder / f"{secrets.token_hex(8)}.orders").write_bytes(data)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _ask_all(self, question: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """By address. A worker that is just leaving is no reason to stop."""
        answers = self._client.run(question, *arguments, on_error="return")
        for own in answers.values():
            if isinstance(own, Exception) and not isinstance(own, OSError):
                raise own
        return {address: own for address, own in answers.items() if not isinstance(own, OSError)}

    def _wait(self, future: Any) -> Any:
        while True:
            with _reaching(), suppress(TimeoutError):
                return future.result(timeout=CONNECT_SECONDS)
            self._wait_for_a_worker(WORKERLESS_SECONDS)

    def _wait_for_a_worker(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with _reaching():
            while not self._client.nthreads():
                if time.monotonic() > deadline:
                    raise RemoteError(
                        "the Dask cluster has no workers; start some with `dask worker`, and run "
                        "this again"
                    )
                time.sleep(0.1)


@contextmanager
def _reaching() -> Iterator[None]:
    import distributed

    dask: Any = distributed
    try:
        yield
    except dask.KilledWorker:
        raise RemoteError(
            "several workers have died on one task; give them more memory, or lower --memory"
        ) from None
    except (OSError, CancelledError, dask.client.ClosedClientError) as error:
        raise RemoteError(
            f"the Dask cluster is lost ({first_line(error)}); run this again once it is back"
        ) from None
