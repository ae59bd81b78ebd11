"""Each worker under examples/, against the real sidecar."""

import sys

import pytest
from toolchains import java, node
from warehouse import Warehouse
from workers import MysqlWorker, PostgresWorker, SqliteWorker
from world import ROOT, until

PYTHON = ROOT / "examples/python"
WORKERS = {
    "python": ("postgres", PostgresWorker, lambda: [sys.executable, PYTHON / "worker.py"]),
    "node": ("postgres", PostgresWorker, lambda: node(ROOT / "examples/node/worker.js")),
    "java": ("postgres", PostgresWorker, lambda: java(ROOT / "examples/java/Worker.java")),
    "rust": ("postgres", PostgresWorker, lambda: [ROOT / "target/debug/examples/worker"]),
    "python-mysql": ("mysql", MysqlWorker, lambda: [sys.executable, PYTHON / "worker_mysql.py"]),
    "python-mariadb": ("mariadb", MysqlWorker, lambda: [sys.executable, PYTHON / "worker_mysql.py"]),
    "python-sqlite": ("sqlite", SqliteWorker, lambda: [sys.executable, PYTHON / "worker_sqlite.py"]),
}


@pytest.fixture(params=WORKERS)
def example(request):
    return WORKERS[request.param]


@pytest.fixture
def engine(example):
    return example[0]


@pytest.fixture
def warehouse(world):
    return Warehouse(world)


@pytest.fixture
def worker(example, warehouse):
    _, kind, command = example
    return kind(warehouse, command())


def test_worker(world, warehouse, worker):
    worker.start(poll_seconds=3600)  # so that only a notification, or the sidecar's answer, wakes it

    warehouse.order("EVT-47", "SKU-47", 7)
    warehouse.wait("EVT-47", "done")
    warehouse.order("EVT-47", "SKU-47", 7)
    warehouse.order("too-many", "SKU-47", 40)
    warehouse.wait("too-many", "done")
    assert warehouse.stock() == {"SKU-47": 12, "SKU-90": 5}

    # The database refuses the first after the stock has changed. The worker's own code refuses the second.
    warehouse.order("negative", "SKU-90", -3)
    warehouse.order("wordy", "SKU-91", "seven")
    for poison, error in [("negative", "units_are_positive"), ("wordy", "seven")]:
        warehouse.wait(poison, "dead")
        until("its error is kept", lambda poison=poison, error=error: error in warehouse.message(poison, "reason"))
        assert warehouse.message(poison, "attempts") == 3

    worker.cut_off_while_idle()
    worker.cut_off_halfway(lambda: warehouse.order("interrupted", "SKU-47", 2))
    warehouse.wait("interrupted", "done")
    assert warehouse.message("interrupted", "attempts") == 1

    results = [("EVT-47", 7, "reserved"), ("too-many", 40, "refused"), ("interrupted", 2, "reserved")]
    assert warehouse.stock() == {"SKU-47": 10, "SKU-90": 5}
    assert list(world.db.execute("select message_id, units, result from reservations order by id")) == results
    assert warehouse.published_json() == [
        {"reservation": name, "sku": "SKU-47", "units": units, "result": result} for name, units, result in results
    ]


def test_worker_finds_a_message_without_a_notification(world, warehouse, worker):
    warehouse.order("EVT-47", "SKU-47", 7)
    # Nothing notifies from here on: the sidecar is gone, and `postbox resume` is not what resumes the inbox.
    warehouse.sidecar.process.kill()
    world.db.execute("update postbox.inboxes set paused = true")
    worker.start(poll_seconds=1)
    assert warehouse.message("EVT-47", "state") == "ready"
    world.db.execute("update postbox.inboxes set paused = false")
    warehouse.wait("EVT-47", "done")


@pytest.mark.parametrize("example", [WORKERS["python-sqlite"]], ids=["python-sqlite"])
def test_worker_outlasts_a_locked_file(world, warehouse, worker):
    worker.start(poll_seconds=1)
    world.db.execute("begin immediate")
    until("the worker gives up on the lock", lambda: "reconnecting: database is locked" in worker.log.read_text())
    world.db.execute("rollback")
    warehouse.order("EVT-47", "SKU-47", 7)
    warehouse.wait("EVT-47", "done")
    assert warehouse.stock() == {"SKU-47": 12, "SKU-90": 5}
