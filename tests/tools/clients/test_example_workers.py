"""Each worker under examples/, against the real sidecar."""

import os
import sys

import psycopg
import pytest
from toolchains import environment, java, node
from warehouse import Warehouse
from world import ROOT, until

WORKERS = {
    "python": lambda: [sys.executable, ROOT / "examples/python/worker.py"],
    "node": lambda: node(ROOT / "examples/node/worker.js"),
    "java": lambda: java(ROOT / "examples/java/Worker.java"),
    "rust": lambda: [ROOT / "target/debug/examples/worker"],
}
SESSIONS = "from pg_stat_activity where datname = current_database() and application_name = 'worker'"


@pytest.fixture(params=WORKERS)
def start_worker(request, world):
    def start(poll_seconds):
        urls = environment(world)
        urls["DATABASE_URL"] += "?application_name=worker"
        urls["JDBC_URL"] += "&ApplicationName=worker"
        variables = {**urls, "PATH": os.environ["PATH"], "POLL_SECONDS": str(poll_seconds)}
        world.spawn(WORKERS[request.param](), env=variables)
        idle_session(world)

    return start


def idle_session(world, other_than=0):
    """The worker's session, once it has found the inbox empty."""
    sql = f"select pid {SESSIONS} and state = 'idle' and query ilike 'commit' and pid <> %s"
    return until("the worker waits", lambda: world.value(sql, other_than), seconds=30)


def test_worker(world, start_worker):
    warehouse = Warehouse(world)
    start_worker(poll_seconds=3600)  # so that only a notification wakes it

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
        assert error in warehouse.message(poison, "reason")
        assert warehouse.message(poison, "attempts") == 3

    waiting = idle_session(world)
    world.value("select pg_terminate_backend(%s)", waiting)
    idle_session(world, other_than=waiting)

    with psycopg.connect(world.database_url) as blocker:
        blocker.execute("lock table reservations")
        warehouse.order("interrupted", "SKU-47", 2)
        terminate = f"select pg_terminate_backend(pid, 10000) {SESSIONS} and wait_event_type = 'Lock'"
        until("the worker is ended halfway through a message", lambda: world.value(terminate))
    warehouse.wait("interrupted", "done")
    assert warehouse.message("interrupted", "attempts") == 1

    results = [("EVT-47", 7, "reserved"), ("too-many", 40, "refused"), ("interrupted", 2, "reserved")]
    assert warehouse.stock() == {"SKU-47": 10, "SKU-90": 5}
    assert world.db.execute("select message_id, units, result from reservations order by id").fetchall() == results
    assert warehouse.published_json() == [
        {"reservation": name, "sku": "SKU-47", "units": units, "result": result} for name, units, result in results
    ]


def test_worker_finds_a_message_without_a_notification(world, start_worker):
    warehouse = Warehouse(world)
    warehouse.order("EVT-47", "SKU-47", 7)
    # Nothing notifies from here on: the sidecar is gone, and `postbox resume` is not what resumes the inbox.
    warehouse.sidecar.process.kill()
    world.db.execute("update postbox.inboxes set paused = true")
    start_worker(poll_seconds=1)
    assert warehouse.message("EVT-47", "state") == "ready"
    world.db.execute("update postbox.inboxes set paused = false")
    warehouse.wait("EVT-47", "done")
