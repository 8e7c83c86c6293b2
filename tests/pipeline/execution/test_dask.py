"""A real Dask scheduler with worker processes."""

import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import barstore
from barstore import BarstoreError
from barstore.pipeline.execution import dask_client, dask_worker, memory_budget
from barstore.pipeline.windows import find_windows
from barstore.synthetic import write_market
from markets import contents, days, run_barstore, trading

pytestmark = [
    pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning"),
    pytest.mark.xdist_group("cluster"),
]
SETTINGS = {"lookback": 30, "every": 7, "valid_from": "2024-01-22", "normalise": "close=robust"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        suppress(KeyError),  # Dask's own, now and then, on closing a cluster with killed workers
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
            silence_logs=logging.CRITICAL,
        ) as own,
        Client(own, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    folder = tmp_path_factory.mktemp("market")
    write_market(folder / "bars", instruments=150, days=40, seed=0)
    return folder / "bars", barstore.build(folder / "bars", folder / "store", **SETTINGS)


@pytest.fixture
def many_tasks(shrink, monkeypatch):
    monkeypatch.setattr(
        find_windows, "STAT_BARS", memory_budget.STAT_BARS
    )  # as the workers have it
    monkeypatch.setattr("barstore.pipeline.bars.market_data._PIECE_ROWS", 20_000)
    shrink(chunk_rows=16_384)


def scale(client, count):
    """`wait_for_workers` alone returns while those that are too many are still leaving."""
    client.cluster.scale(count)
    client.wait_for_workers(count)
    deadline = time.monotonic() + 60
    while len(client.nthreads()) != count:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_number_of_workers_builds_the_same_store(client, market, build, workers, many_tasks):
    scale(client, workers)
    assert contents(build(market[0], client=client, **SETTINGS)) == contents(market[1])


def test_the_client_reads_no_file_and_each_is_scanned_once(client, market, build, monkeypatch):
    from barstore.pipeline.sources.scan.scanner import Scanner

    monkeypatch.setattr(Scanner, "batches", None)
    store = build(market[0], client=client, **SETTINGS)
    assert store.manifest.report == market[1].manifest.report


@pytest.mark.parametrize("after", [2, 15, 40])
def test_a_killed_workers_tasks_are_redone(client, market, build, monkeypatch, many_tasks, after):
    scale(client, 2)
    victim, waits, wait = min(client.run(os.getpid).values()), [], dask_client.Cluster._wait

    def wait_and_kill(self, future):
        waits.append(future.key)
        if len(waits) == after:
            os.kill(victim, signal.SIGKILL)
        return wait(self, future)

    monkeypatch.setattr(dask_client.Cluster, "_wait", wait_and_kill)
    assert contents(build(market[0], client=client, **SETTINGS)) == contents(market[1])
    assert len(waits) > after


def test_a_worker_that_leaves_during_the_checks_is_passed_over(client, build, monkeypatch):
    run, leaving = client.run, {"a leaving worker": ConnectionResetError()}
    monkeypatch.setattr(client, "run", lambda *own, **options: run(*own, **options) | leaving)
    assert len(build(days(A=[1, 2]), lookback=1, client=client)) == 2


def test_duplicates_of_tasks_do_no_harm_however_late(
    client, market, build, monkeypatch, many_tasks
):
    orders, submit = [], client.submit

    def twice(function, *order, **options):
        orders.append(order)
        submit(function, *order, **options).result()
        submit(function, *orders[len(orders) // 2], **options).result()
        return submit(function, *order, **options)

    monkeypatch.setattr(client, "submit", twice)
    store = build(market[0], client=client, **SETTINGS)
    assert all(isinstance(o.result, OSError) for own in orders for o in dask_worker.perform(*own))
    assert contents(store) == contents(market[1])


def test_no_two_tasks_write_to_one_page(client, market, build, monkeypatch, many_tasks):
    seams, write_pieces = [], dask_worker.write_pieces
    monkeypatch.setattr(
        dask_worker, "write_pieces", lambda own: (seams.append(own), write_pieces(own))
    )
    build(market[0], client=client, **SETTINGS)
    pairs = [own for own in seams if own]
    assert len(pairs) > 10
    for (_, first, head), (_, stop, tail) in pairs:
        assert (first + len(head)) % 4096 == stop % 4096 == 0
        assert max(len(head), len(tail)) < 65_536


@pytest.mark.parametrize("kind", ["csv", "zip", "frame", "sql"])
def test_other_sources_and_market_time(client, build, tmp_path, kind):
    bars = trading(
        ["2024-03-07", "2024-03-08", "2024-03-11"], "09:01-10:00", "21:01-22:00", names="AB"
    )
    settings = {"lookback": 4, "day_start": "21:00", "resample": "5m", "as_is": True}
    bars.to_csv(path := tmp_path / ("bars.csv.zip" if kind == "zip" else "bars.csv"), index=False)
    settings["sql"] = "FROM bars" if kind == "sql" else None
    source = bars if kind == "frame" else path
    assert contents(build(source, client=client, **settings)) == contents(build(source, **settings))
    assert build(source, client=client, dry_run=True, **settings)["windows"] == 8


def test_predict_gives_the_same_scores(client, market, train):
    run = train(market[1], model="linear", epochs=1, batch_size=4096)
    scores = barstore.predict(run, market[0], client=client)
    pd.testing.assert_frame_equal(scores, barstore.predict(run, market[0]), check_exact=True)


def test_a_workers_refusal_reaches_the_user(client, build):
    with pytest.raises(BarstoreError, match=r"conflicting duplicates.*part-0.*part-1"):
        build([days(A=[1, 2]), days(A=[1, 3])], lookback=1, client=client)


def test_the_command_starts_its_own_workers(market, tmp_path):
    flags = [f"--{name.replace('_', '-')}={own}" for name, own in SETTINGS.items()]
    done = run_barstore(
        "build", market[0], "--out", tmp_path / "s", "--scheduler=local:2", "--json", *flags
    )
    assert (done.stderr, json.loads(done.stdout)["fingerprint"]) == ("", market[1].fingerprint)


def test_what_cannot_work_is_said_before_the_work(client, build, monkeypatch, tmp_path):
    def refusal(**settings):
        with pytest.raises(BarstoreError) as error:
            build(days(A=[1, 2]), lookback=1, **settings)
        return str(error.value)

    with monkeypatch.context() as patch:
        patch.setattr(dask_client, "__version__", "9.9")
        assert f"has barstore {barstore.__version__}, and this is 9.9" in refusal(client=client)
    with monkeypatch.context() as patch, socket.socket() as unused:
        patch.setattr(dask_client, "CONNECT_SECONDS", 1)
        unused.bind(("127.0.0.1", 0))
        assert "no Dask scheduler" in refusal(scheduler=f"127.0.0.1:{unused.getsockname()[1]}")
    with monkeypatch.context() as patch:
        run = client.run  # as if the workers had another disk under that path
        patch.setattr(
            client,
            "run",
            lambda f, *own, **k: run(f, *(own and (tmp_path / "absent", *own[1:])), **k),
        )
        assert "filesystem that all share" in refusal(client=client)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "barstore[dask]" in refusal(scheduler="local:2")
