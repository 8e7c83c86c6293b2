"""Send a build's tasks to a Dask cluster, and collect their results. `dask_worker` runs them."""

import logging
import mmap
import os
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
from barstore.pipeline.execution.task_batches import TaskBatcher, TaskOutcome, WaitForBatch
from barstore.pipeline.execution.workspace import Result, Start, Task, Workspace

CONNECT_SECONDS = 5
WORKERLESS_SECONDS = 120
"""How long a command that has lost all its workers waits for new ones."""
NO_PROFILER = {"distributed.worker.profile.enabled": False}
"""Dask's sampling profiler can deadlock a process on Python 3.11 (CPython bug 106883)."""


@contextmanager
def connect_to_dask(scheduler: Any) -> Iterator["DaskExecutor"]:
    """Connect to Dask for the duration of the block, and yield an executor that uses it.

    `scheduler` is an address, "local:N" to start N worker processes, or a Dask client. A client
    that is passed in is left open.
    """
    try:
        import dask
        import distributed
    except ImportError:
        raise SettingsError("--scheduler needs Dask; install barstore[dask]") from None
    if not isinstance(target := scheduler, str):
        yield DaskExecutor(scheduler)
        return
    with ExitStack() as stack:
        if scheduler.startswith("local:"):
            count = int(scheduler.removeprefix("local:"))
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            with dask.config.set(NO_PROFILER):
                local_cluster = distributed.LocalCluster(
                    n_workers=count,
                    threads_per_worker=max(cores() // count, 1),
                    host="127.0.0.1",
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    memory_limit=0,  # --memory is the limit; Dask's would count mapped files too
                    local_directory=folder,
                    silence_logs=logging.CRITICAL,
                )
            target = stack.enter_context(local_cluster)
        try:
            client = distributed.Client(target, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise RemoteError(
                f"no Dask scheduler answers at {scheduler} ({first_line(error)}); check the "
                "address, or start one with `dask scheduler`"
            ) from None
        yield DaskExecutor(stack.enter_context(client))


class DaskExecutor:
    """An executor that runs tasks on Dask workers, which must have this version of barstore.

    Each stage's function reaches the workers once, as a file on the shared filesystem. `threads`
    is the number of threads of the largest worker.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._wait_for_a_worker(2 * CONNECT_SECONDS)

        def probe() -> tuple[str | None, str, int]:
            """Describe a worker. A local function is pickled by value, so it needs no barstore."""
            try:
                from barstore import __version__ as version
            except ImportError:
                return None, "", 0
            return version, socket.gethostname(), mmap.PAGESIZE

        with _as_remote_error():
            workers, threads = self._run_on_workers(probe), client.nthreads()
        for address, (version, _, _) in workers.items():
            dask_worker.check_version(address, version, __version__)
        self.threads: int = max(threads.values())
        self._batches_in_flight: int = 4 * sum(threads.values())
        self._on_one_host = all(host == socket.gethostname() for _, host, _ in workers.values())
        self._page_bytes = max([mmap.PAGESIZE, *(size for _, _, size in workers.values())])

    @property
    def depth(self) -> int:
        """The number of tasks to keep in flight, which grows with the current batch size."""
        return self._batches_in_flight * self._batcher.size

    @contextmanager
    def serving(self, workspace: Workspace, shared: Sequence[Any]) -> Iterator[None]:
        """Make the workspace run its tasks on this cluster.

        `shared` holds the source tables; those in memory stay on the client. Raise RemoteError if
        a worker cannot use the scratch folder, or the first or last source file.
        """
        self._pickler = workspace.use_named_scratch(shared)
        tables = [getattr(item, "table", item) for item in shared]
        sent = [None if tables[at].in_memory else item for at, item in enumerate(shared)]
        files = [table.file.path for table in tables if table.file and not table.file.url]
        context = dask_worker.WorkerContext(workspace.budget, sent, self._page_bytes)
        with self._file_for_workers(pickle.dumps(context)) as self._context_path:
            check = dask_worker.first_unusable_path
            with _as_remote_error():
                unusable = self._run_on_workers(check, self._context_path, files[:1] + files[-1:])
            for address, path in unusable.items():
                if path:
                    raise RemoteError(
                        f"the worker {address} cannot use {path}; the sources and the folder of "
                        "--out must be on a filesystem that all share, under the same path and user"
                    )
            workspace.executor = self
            try:
                yield
            finally:
                with suppress(Exception):
                    self._client.run(dask_worker.forget, self._context_path)

    @contextmanager
    def stage(self, work: Callable[[Task], Result]) -> Iterator[Start[Task, Result]]:
        """Yield a function that starts `work` on a task. Unfinished tasks are cancelled on exit."""
        from cloudpickle import Pickler

        data, paths = self._pickler.dumps(work, Pickler)
        for path in () if self._on_one_host else paths:
            sync(path)
        in_flight: set[Any] = set()

        def send(tasks: list[bytes]) -> WaitForBatch:
            arguments = (__version__, self._context_path, stage_path, tuple(tasks))
            with _as_remote_error():
                future = self._client.submit(dask_worker.run_batch, *arguments, pure=False)
            in_flight.add(future)
            return partial(self._wait, future, in_flight)

        self._batcher = batcher = TaskBatcher(send, trials=self._batches_in_flight // 2)
        with self._file_for_workers(data) as stage_path:
            try:
                yield lambda task: partial(
                    self._finish, batcher.start(self._pickler.dumps(task)[0])
                )
            finally:
                with suppress(Exception):
                    self._client.cancel(list(in_flight))

    @contextmanager
    def long_tasks(self, shared: Sequence[Path]) -> Iterator[Callable[..., Callable[[], Any]]]:
        """Yield a function that starts `call(*arguments)`, and returns one that waits for it.

        Raise RemoteError if a worker cannot read one of the `shared` files. Tasks that have not
        begun are cancelled on exit.
        """
        for path in shared:
            with _as_remote_error():
                can_read = self._run_on_workers(os.access, path, os.R_OK)
            for address in (address for address in can_read if not can_read[address]):
                raise RemoteError(
                    f"the worker {address} cannot read {path}; the store and the folder of --out "
                    "must be on a filesystem that all share, under the same path and user"
                )
        in_flight: set[Any] = set()

        def start(call: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
            with _as_remote_error():  # `partial` keeps Dask from looking into the arguments
                future = self._client.submit(partial(call, *arguments), pure=False)
            in_flight.add(future)
            return partial(self._wait, future, in_flight)

        try:
            yield start
        finally:
            with suppress(Exception):
                self._client.cancel(list(in_flight))

    def _finish(self, wait: Callable[[], TaskOutcome]) -> Any:
        """Wait for a task, write the partial pages that it left, and return its result."""
        outcome = wait()
        if isinstance(outcome.result, Exception):
            raise outcome.result
        for name, offset, data in outcome.deferred_writes:
            with Path(name).open("r+b") as file:
                file.seek(offset)
                file.write(data)
        return self._pickler.loads(outcome.result)

    @contextmanager
    def _file_for_workers(self, data: bytes) -> Iterator[Path]:
        """Keep `data` in a scratch file during the block. Deleting it stops any late tasks."""
        (path := self._pickler.folder / f"{secrets.token_hex(8)}.orders").write_bytes(data)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _run_on_workers(self, call: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """Return each worker's result by its address, skipping workers that are leaving."""
        results = self._client.run(call, *arguments, on_error="return")
        results = {at: result for at, result in results.items() if not isinstance(result, OSError)}
        for result in results.values():
            if isinstance(result, Exception):
                raise result
        return dict(results)

    def _wait(self, future: Any, in_flight: set[Any]) -> Any:
        """Return a future's result, and remove the future from `in_flight`."""
        while True:
            with _as_remote_error(), suppress(TimeoutError):
                outcomes = future.result(timeout=CONNECT_SECONDS)
                in_flight.discard(future)
                return outcomes
            self._wait_for_a_worker(WORKERLESS_SECONDS)

    def _wait_for_a_worker(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with _as_remote_error():
            while not self._client.nthreads():
                if time.monotonic() > deadline:
                    raise RemoteError(
                        "the Dask cluster has no workers; start some with `dask worker`, and run "
                        "this again"
                    )
                time.sleep(0.1)


@contextmanager
def _as_remote_error() -> Iterator[None]:
    """Turn Dask's errors for dead workers and lost connections into RemoteError."""
    import distributed

    try:
        yield
    except distributed.KilledWorker:
        raise RemoteError(
            "several workers have died on one task; give them more memory, or lower --memory"
        ) from None
    except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
        raise RemoteError(
            f"the Dask cluster is lost ({first_line(error)}); run this again once it is back"
        ) from None
