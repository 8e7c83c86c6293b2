"""Sources, push and pull against moto's S3 server, on the loopback interface."""

import gzip
import json
import logging
import os
import random
import socket
import threading
from pathlib import Path

import boto3
import numpy as np
import pandas as pd
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server

import barstore
from barstore import BarstoreError
from barstore.store.base import flat_files, s3
from barstore.train.artifacts.saved_run import is_run_file
from markets import ROOT, contents, days, keyed, raw, run_barstore, trading
from sync_log import SyncLog

pytestmark = [
    pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning"),
    pytest.mark.xdist_group("objects"),
]
SECRET = "dummy-secret"


class Gate:
    """Stands before the server: counts the bytes sent, lists the PUTs, and can fail requests."""

    def __init__(self):
        self.app = create_backend_app("s3")
        self.reset()

    def reset(self):
        self.refuse, self.sent, self.puts = lambda request: None, 0, []

    def __call__(self, request, start):
        if refusal := self.refuse(request):
            if request.get("CONTENT_LENGTH"):
                request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
            body = f"<Error><Code>{refusal[1]}</Code></Error>".encode()
            start(f"{refusal[0]} No", [("Content-Length", str(len(body)))])
            return [body] * (request["REQUEST_METHOD"] != "HEAD")
        self.puts += [request["PATH_INFO"]] * (request["REQUEST_METHOD"] == "PUT")
        body = b"".join(self.app(request, start))
        self.sent += len(body)
        return [body]


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, gate := Gate(), threaded=True)
    threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [key for key in os.environ if key.startswith("AWS_") or "proxy" in key.lower()]:
            patch.delenv(name)
        for name, value in {
            "ENDPOINT_URL": f"http://127.0.0.1:{http.port}",
            "ACCESS_KEY_ID": "dummy-key",
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        gate.s3 = boto3.client("s3")
        gate.s3.create_bucket(Bucket="lab")
        yield gate
    http.shutdown()


@pytest.fixture
def gate(server):
    server.reset()
    return server


def upload(folder, prefix):
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    for path in filter(Path.is_file, folder.rglob("*")):
        backend.put_object("lab", f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    return f"s3://lab/{prefix}"


@pytest.mark.parametrize("count", [30, pytest.param(1_010, marks=pytest.mark.exhaustive)])
def test_many_objects_are_read_despite_503s(gate, build, tmp_path, count):
    (folder := tmp_path / "bars").mkdir()
    for number in range(count):
        days(A=[1, 2 + number, 3]).drop(columns="instrument").to_parquet(
            folder / f"S{number}.parquet"
        )
    url, rng, refused = upload(folder, "many"), random.Random(0), []
    gate.refuse = lambda _: rng.random() < 0.03 and (refused.append(1) or (503, "SlowDown"))
    store = build(url, as_is=True, lookback=2)
    assert contents(store) == contents(build(folder, lookback=2))
    assert len(refused) > count / 20
    manifest = (store.path / "manifest.json").read_text()
    assert not any(text in manifest for text in (SECRET, "dummy-key", "127.0.0.1"))


def test_a_listing_goes_on_past_its_first_thousand_objects(gate):
    for number in range(1_010):
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object("lab", f"listed/{number}.csv", b"")
    assert len(s3.list_matching("s3://lab/listed/*.csv")) == 1_010


def test_only_the_wanted_columns_days_and_instruments_are_fetched(gate, build, tmp_path):
    dates = [str(day.date()) for day in pd.bdate_range("2024-03-04", periods=8)]
    bars, rng = trading(dates, "09:31-15:00", names="ABCD"), np.random.default_rng(0)
    bars = bars.assign(**{f"f{n}": rng.normal(size=len(bars)) for n in range(11)})
    (folder := tmp_path / "bars").mkdir()
    bars.to_parquet(folder / "bars.parquet", row_group_size=660)
    url, size = upload(folder, "wide"), (folder / "bars.parquet").stat().st_size
    for settings in ({"features": "close,f7"}, {"end": dates[1]}, {"instruments": "B"}):
        gate.reset()
        assert contents(build(url, as_is=True, **settings)) == contents(build(folder, **settings))
        assert gate.sent < size / 2


def test_other_kinds_globs_appending_and_scoring(gate, build, train, tmp_path):
    (folder := tmp_path / "bars" / "2024").mkdir(parents=True)
    parts = [part.reset_index(drop=True) for _, part in keyed().groupby(keyed()["date"].dt.month)]
    parts[0].to_feather(folder / "a.feather")
    parts[1][:200].to_csv(folder / "b.csv", index=False)
    parts[1][200:].to_csv(folder / "c.csv.zip", index=False)
    (folder / "d.csv.gz").write_bytes(gzip.compress(parts[2].to_csv(index=False).encode()))
    (folder / "_SUCCESS").touch()
    url, local = upload(folder.parent, "kinds"), build(folder, lookback=3)
    assert contents(build(url + "/", as_is=True, lookback=3)) == contents(local)
    store = build(f"{url}/**/[abc].*", as_is=True, lookback=3, stats_from=local.path)
    assert raw(barstore.append(store, f"{url}/2024/d.csv.gz")) == raw(local)
    run = train(local, model="linear", epochs=1)
    pd.testing.assert_frame_equal(barstore.predict(run, url), barstore.predict(run, folder))


def test_push_and_pull_move_only_what_has_changed(gate, build, tmp_path, monkeypatch):
    monkeypatch.setattr(flat_files, "BLOCK_BYTES", 1_000)
    bars, url, copy = keyed(), "s3://lab/stores/a", tmp_path / "copy"
    store = build(bars[bars["date"] < "2024-05-23"], lookback=3)
    first = barstore.push(store, url)
    assert gate.puts[-1] == "/lab/stores/a/manifest.json"
    assert first["copied_bytes"] == barstore.pull(url, copy)["copied_bytes"] == first["bytes"]
    assert barstore.push(store, url)["copied_bytes"] == 0
    store = barstore.append(store, bars)
    gate.reset()
    sent = barstore.push(store, url)
    assert sum("windows.f32" in key for key in gate.puts) <= 2
    assert barstore.pull(url, copy)["copied_bytes"] == sent["copied_bytes"] < sent["bytes"]
    assert barstore.verify(copy)["fingerprint"] == store.fingerprint
    assert len(s3.list_folder(url)) == sent["blocks"] + 2
    other = build(bars, lookback=2)
    for copying in (lambda: barstore.push(other, url), lambda: barstore.pull(url, other.path)):
        with pytest.raises(BarstoreError, match="--overwrite"):
            copying()


def test_an_interrupted_copy_goes_on_and_damage_is_caught(gate, build, tmp_path, monkeypatch):
    monkeypatch.setattr(flat_files, "BLOCK_BYTES", 4_000)
    store, url = build(keyed(), lookback=3), "s3://lab/stores/b"
    for copying in (lambda: barstore.push(store, url), lambda: barstore.pull(url, tmp_path / "c")):
        gate.refuse = lambda request: "marks.days" in request["PATH_INFO"] and (403, "AccessDenied")
        with pytest.raises(BarstoreError, match="access is denied"):
            copying()
        with pytest.raises(BarstoreError, match=r"push has not finished|denied"):
            barstore.pull(url, tmp_path / "d")
        gate.reset()
        facts = copying()
        assert 0 < facts["copied_bytes"] < facts["bytes"] / 2
    block = next(obj for obj in s3.list_folder(url) if "windows" in obj.url)
    s3.write(block.url, bytes(block.size))
    with pytest.raises(BarstoreError, match="does not match its checksum"):
        barstore.pull(url, tmp_path / "e")
    assert not (tmp_path / "e").exists()
    barstore.push(store, url, overwrite=True)
    barstore.pull(url, tmp_path / "e")
    assert barstore.verify(tmp_path / "e")["ok"]


def test_a_pulled_store_is_synced_before_it_takes_its_name(gate, build, tmp_path, monkeypatch):
    barstore.push(build(days(A=[1, 2, 3]), lookback=2), url := "s3://lab/stores/synced")
    log = SyncLog(monkeypatch)
    barstore.pull(url, tmp_path / "copy")
    log.assert_published_safely(tmp_path / "copy")


@pytest.mark.parametrize(
    "listing",
    [
        {},
        {"../outside": {"bytes": 0, "block_bytes": 8, "xxh3_64": []}},
        {"windows.f32": {"bytes": 0, "block_bytes": 2**30, "xxh3_64": []}},
        {"windows.f32": {"bytes": "0"}},
    ],
)
def test_an_invalid_list_of_blocks_is_refused(gate, tmp_path, listing):
    url = "s3://lab/stores/invalid"
    barstore.push(ROOT / "tests/fixtures/store-1", url)
    [stored] = s3.list_folder(f"{url}/lists")
    s3.write(stored.url, json.dumps(listing).encode())
    with pytest.raises(BarstoreError, match="no list of blocks"):
        barstore.pull(url, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


def test_a_run_is_copied_by_the_commands(gate, train, keyed_store, tmp_path):
    run, url = train(model="linear", epochs=1), "s3://lab/runs/a"
    assert run_barstore("push", run["run"], url).returncode == 0
    assert "copied" in run_barstore("pull", url, tmp_path / "copy").stdout
    scores = [barstore.predict(path, keyed_store) for path in (run, tmp_path / "copy")]
    pd.testing.assert_frame_equal(*scores)


def test_each_failure_has_its_own_message(gate, build, keyed_store, tmp_path, monkeypatch):
    def refused(url, message):
        for attempt in (
            lambda: build(url, as_is=True),
            lambda: barstore.push(keyed_store, url),
            lambda: barstore.pull(url, tmp_path / "copy"),
        ):
            with pytest.raises(BarstoreError, match=message) as error:
                attempt()
            assert SECRET not in str(error.value)
            assert "127.0.0.1" not in str(error.value)

    refused("s3://absent/bars", "bucket does not exist")
    refused(f"s3://key:{SECRET}@lab/bars", "credentials go in")
    gate.refuse = lambda _: (403, "AccessDenied")
    refused("s3://lab/bars", "access is denied")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setattr(s3, "_RETRIES", 1)
        refused("s3://lab/bars", "does not answer")


def test_a_policy_that_is_limited_to_a_prefix_is_enough(gate, keyed_store, tmp_path):
    def outside_the_prefix(request):
        is_listing = "prefix=mine" in request["QUERY_STRING"]
        allowed = is_listing or request["PATH_INFO"].startswith("/lab/mine/")
        return None if allowed else (403, "AccessDenied")

    gate.refuse = outside_the_prefix
    assert barstore.push(keyed_store, "s3://lab/mine/store")["copied_blocks"]
    barstore.pull("s3://lab/mine/store", tmp_path / "copy")
    assert contents(barstore.open(tmp_path / "copy")) == contents(keyed_store)


def test_a_walk_forward_with_seeds_is_copied_and_replaced(gate, keyed_store, tmp_path):
    settings = {"first": "2024-04-22", "model": "ridge", "seeds": 2, "overwrite": True}
    runs, copy, url = tmp_path / "runs", tmp_path / "copy", "s3://lab/runs/walk"

    def files(folder):
        found = (each for each in folder.rglob("*") if each.is_file())
        return {each.relative_to(folder): each.read_bytes() for each in found}

    for retrain in ("month", "year"):
        barstore.train_walk_forward(keyed_store, runs, retrain=retrain, **settings)
        barstore.push(runs, url, overwrite=True)
        barstore.pull(url, copy, overwrite=True)
        assert files(copy) == files(runs)
    assert not any(map(is_run_file, ["../seed-0/model.txt", "/model.txt", "seed-0/../model.txt"]))
