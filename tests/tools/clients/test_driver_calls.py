"""Named arguments, headers, deliver_at, send_bytes, defer and complete_all need no casts in any driver."""

import json
import sys
from datetime import UTC, datetime

import pytest
from toolchains import HERE, java, node, run
from warehouse import Warehouse

# Each driver's program, and the forms in which it passes JSON.
DRIVERS = {
    "psycopg": (lambda: [sys.executable, HERE / "python/calls.py"], {"string", "json", "jsonb"}),
    "pg": (lambda: node(HERE / "node/calls.js"), {"string", "object"}),
    "jdbc": (lambda: java(HERE / "java/Calls.java"), {"string", "json", "jsonb"}),
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_calls_need_no_casts(world, driver):
    command, forms = DRIVERS[driver]
    warehouse = Warehouse(world)
    for number in range(4):
        warehouse.order(f"EVT-{number}", f"SKU-{number}", 1)
    run(world, command())

    sql = """select state, attempts, due_at > now() + interval '50 minutes'
             from postbox.inbox_messages order by message_id"""
    assert world.db.execute(sql).fetchall() == 2 * [("waiting", 0, True)] + 2 * [("done", 0, None)]

    due_at = world.value("select due_at from postbox.outbox_messages where message_id = 'later'")
    assert due_at == datetime(2100, 1, 1, tzinfo=UTC)
    assert world.cli("discard", "later", "--state", "pending").returncode == 0

    published = {properties.message_id: (properties, body) for properties, body in warehouse.published()}
    assert published.pop("bytes")[1] == b"\0\xff"
    assert set(published) == forms
    for properties, body in published.values():
        assert json.loads(body) == {"units": 7}
        assert (properties.type, properties.correlation_id, properties.headers["trace"]) == ("changed", "c-1", "t-1")
        assert "acme" in properties.headers.values()
