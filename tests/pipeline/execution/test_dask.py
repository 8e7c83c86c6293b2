"""Builds on a real Dask scheduler, with worker processes on this host."""

import json
import logging
import os
import pickle
import signal
import socket
import sys
import time
import weakref
from contextlib import ExitStack, suppress

import dask
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import barstore
from barstore import BarstoreError
from barstore.pipeline.execution import dask_client, dask_worker, memory_budget
from barstore.pipeline.execution.scratch_pickle import ScratchPickler
from barstore.pipeline.settings.build_options import Resources
from barstore.pipeline.sources.scan.scanner import Scanner
from barstore.pipeline.windows import find_windows
from barstore.synthetic import write_market
from grids import exhaustive
from markets import contents, days, run_barstore, trading

pytestmark = [
    pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning"),
    pytest.mark.xdist_group("cluster"),
]
SETTINGS = {"lookback": 30, "every": 7, "valid_from": "2024-01-22", "normalise": "close=robust"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Two workers. By default Dask would take up to ten minutes to replace one that hangs."""
    with (
        dask.config.set(dask_client.NO_PROFILER | {"distributed.scheduler.worker-ttl": "30s"}),
        suppress(KeyError),  # Dask sometimes raises it on closing a cluster with killed workers
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_market(
        folder := tmp_path_factory.mktemp("market") / "bars", instruments=80, days=40, seed=0
    )
    return folder


@pytest.fixture(scope="module")
def expected(source):
    """The store that one process builds."""
    return barstore.build(source, source.with_name("store"), **SETTINGS)


@pytest.fixture
def many_tasks(expected, shrink, monkeypatch):
    """Make tasks small. STAT_BARS keeps its real value, which is what the workers have."""
    monkeypatch.setattr(find_windows, "STAT_BARS", memory_budget.STAT_BARS)
    monkeypatch.setattr("barstore.pipeline.bars.market_data._MAX_TASK_ROWS", 20_000)
    shrink(chunk_rows=16_384)


def scale(client, count):
    """Wait for exactly `count` workers. `wait_for_workers` does not wait for others to leave."""
    client.cluster.scale(count)
    client.wait_for_workers(count, timeout=60)
    deadline = time.monotonic() + 60
    while len(client.nthreads()) != count:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("workers", [exhaustive(1), exhaustive(3), 2])
@pytest.mark.usefixtures("many_tasks")
def test_any_number_of_workers_builds_the_same_store(
    client, source, expected, build, monkeypatch, workers
):
    scale(client, workers)
    monkeypatch.setattr(Scanner, "batches", None)  # so the client cannot read any bar itself
    store = build(source, client=client, **SETTINGS)
    assert contents(store) == contents(expected)
    assert store.manifest.report == expected.manifest.report


@pytest.mark.parametrize("more", [{}, exhaustive({"resample": "1d"})], ids=str)
@pytest.mark.usefixtures("many_tasks")
def test_derived_features_are_the_same_on_dask(client, source, build, more):
    settings = {"derive": "calm = cs_rank(std(close, 5))", "lookback": 9, **more}
    assert contents(build(source, client=client, **settings)) == contents(build(source, **settings))


def test_a_worker_that_leaves_during_the_checks_is_ignored(client, build, monkeypatch):
    run, leaving = client.run, {"a leaving worker": ConnectionResetError()}
    monkeypatch.setattr(client, "run", lambda *args, **options: run(*args, **options) | leaving)
    assert len(build(days(A=[1, 2]), lookback=1, client=client)) == 2


@pytest.mark.usefixtures("many_tasks")
def test_repeated_tasks_do_no_harm_however_late(client, source, expected, build, monkeypatch):
    submitted, submit = [], client.submit

    def submit_with_repeats(function, *arguments, **options):
        submitted.append(arguments)
        for repeated in (arguments, submitted[len(submitted) // 2]):
            submit(function, *repeated, **options).result()
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", submit_with_repeats)
    store = build(source, client=client, **SETTINGS)
    too_late = [outcome for batch in submitted for outcome in dask_worker.run_batch(*batch)]
    assert all(isinstance(outcome.result, OSError) for outcome in too_late)
    assert contents(store) == contents(expected)


@pytest.mark.usefixtures("many_tasks")
def test_no_two_tasks_write_to_one_page(client, source, build, monkeypatch):
    writes, finish = [], dask_client.DaskExecutor._finish

    def record_and_finish(self, wait):
        writes.extend((outcome := wait()).deferred_writes)
        return finish(self, lambda: outcome)

    monkeypatch.setattr(dask_client.DaskExecutor, "_finish", record_and_finish)
    build(source, client=client, **SETTINGS | {"normalise": None})
    assert len(writes) > 6
    for (_, first, head), (_, stop, tail) in zip(writes[::2], writes[1::2], strict=True):
        assert (first + len(head)) % 4096 == stop % 4096 == 0
        assert max(len(head), len(tail)) < 65_536


@pytest.mark.parametrize("kind", [exhaustive("csv"), "zip", "frame", "sql"])
def test_other_sources_and_market_time(client, build, tmp_path, kind):
    dates = ["2024-03-07", "2024-03-08", "2024-03-11"]
    bars = trading(dates, "09:01-10:00", "21:01-22:00", names="AB")
    settings = {"lookback": 4, "day_start": "21:00", "resample": "5m", "as_is": True}
    bars.to_csv(path := tmp_path / ("bars.csv.zip" if kind == "zip" else "bars.csv"), index=False)
    settings["sql"] = "FROM bars" if kind == "sql" else None
    source = bars if kind == "frame" else path
    assert contents(build(source, client=client, **settings)) == contents(build(source, **settings))
    assert build(source, client=client, dry_run=True, **settings)["windows"] == 8


def test_predict_gives_the_same_scores(client, source, expected, train):
    run = train(expected, model="linear", epochs=1, batch_size=4096)
    scores = barstore.predict(run, source, client=client)
    pd.testing.assert_frame_equal(scores, barstore.predict(run, source), check_exact=True)


def test_an_error_on_a_worker_reaches_the_user(client, build):
    with pytest.raises(BarstoreError, match=r"conflicting duplicates.*part-0.*part-1"):
        build([days(A=[1, 2]), days(A=[1, 3])], lookback=1, client=client)


def test_an_unusable_cluster_is_reported_before_the_work(client, build, monkeypatch, tmp_path):
    def error_of(**settings):
        with pytest.raises(BarstoreError) as error:
            build(days(A=[1, 2]), lookback=1, **settings)
        return str(error.value)

    def run_on_another_disk(function, *arguments, run=client.run, **options):
        return run(function, *(arguments and (tmp_path / "absent", *arguments[1:])), **options)

    with monkeypatch.context() as patch:
        patch.setattr(dask_client, "__version__", "9.9")
        assert f"has barstore {barstore.__version__}, and this is 9.9" in error_of(client=client)
    with monkeypatch.context() as patch, socket.socket() as unused:
        patch.setattr(dask_client, "CONNECT_SECONDS", 0.2)
        unused.bind(("127.0.0.1", 0))
        assert "no Dask scheduler" in error_of(scheduler=f"127.0.0.1:{unused.getsockname()[1]}")
    with monkeypatch.context() as patch:
        patch.setattr(client, "run", run_on_another_disk)
        assert "filesystem that all share" in error_of(client=client)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "barstore[dask]" in error_of(scheduler="local:2")


@pytest.mark.parametrize("batches", [exhaustive(2), 15, exhaustive(30)])
@pytest.mark.usefixtures("many_tasks")
def test_a_killed_workers_tasks_are_redone(client, source, expected, build, monkeypatch, batches):
    """This is the last test on the shared cluster, so that none waits for the replacement."""
    scale(client, 2)
    victim, waits, wait = min(client.run(os.getpid).values()), [], dask_client.DaskExecutor._wait

    def kill_and_wait(self, future, in_flight):
        waits.append(future.key)
        if len(waits) == batches:
            os.kill(victim, signal.SIGKILL)
        return wait(self, future, in_flight)

    monkeypatch.setattr(dask_client.DaskExecutor, "_wait", kill_and_wait)
    assert contents(build(source, client=client, **SETTINGS)) == contents(expected)
    assert len(waits) > batches


def test_the_command_starts_its_own_workers(source, expected, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    done = run_barstore(
        "build", source, "--out", tmp_path / "store", "--scheduler=local:1", "--json", *flags
    )
    assert (done.stderr, json.loads(done.stdout)["fingerprint"]) == ("", expected.fingerprint)


@pytest.fixture
def run_here(tmp_path):
    """A function that runs `abs(-3)` as a task in this process, as a worker would."""
    sizes = {"files": 1, "total_rows": 1, "columns": 1, "lookback": 1, "with_pandas": False}
    budget = memory_budget.plan_budget(Resources.pick({}), **sizes)
    context, stage = tmp_path / "context", tmp_path / "stage"
    context.write_bytes(pickle.dumps(dask_worker.WorkerContext(budget, [], 4096)))
    stage.write_bytes(ScratchPickler(tmp_path, [], ExitStack()).dumps(abs)[0])
    yield lambda version: dask_worker.run_batch(version, context, stage, [pickle.dumps(-3)])[0]
    dask_worker.forget(context)


def test_a_worker_that_joins_later_checks_the_version_itself(run_here):
    assert "and this is 9.9" in str(run_here("9.9").result)


def test_a_finished_stage_is_freed_without_the_garbage_collector(run_here, tmp_path):
    """Closing its files during a collection can deadlock with Dask's profiler on Python 3.11."""
    assert pickle.loads(run_here(barstore.__version__).result) == 3
    stage = weakref.ref(dask_worker._stages[tmp_path / "context"])
    dask_worker.forget(tmp_path / "context")
    assert stage() is None
