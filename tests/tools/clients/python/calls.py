"""The calls that the example worker does not make, in psycopg. test_driver_calls.py checks their effects."""

import json
import os
from datetime import UTC, datetime, timedelta

import psycopg
from psycopg.types.json import Json, Jsonb

SEND = """select postbox.send('stock-events', %s, message_id => %s, headers => %s, tenant => %s, message_type => %s,
                              correlation_id => %s, ordering_key => %s, deliver_at => %s)"""

with psycopg.connect(os.environ["DATABASE_URL"]) as db:
    soon = datetime.now(UTC) + timedelta(milliseconds=100)
    for name, wrap in [("string", json.dumps), ("json", Json), ("jsonb", Jsonb)]:
        db.execute(SEND, [wrap({"units": 7}), name, wrap({"trace": "t-1"}), "acme", "changed", "c-1", None, soon])
    db.execute("select postbox.send_bytes('stock-events', %s, message_id => 'bytes', headers => %s)", [b"\0\xff", None])
    db.commit()

    for seconds in [3600, 3600.5]:
        claimed = db.execute("select id, attempt from postbox.claim('reservations')").fetchone()
        db.rollback()
        db.execute("select postbox.defer(%s, %s, %s)", [*claimed, seconds])
        db.commit()

    ids = [row[0] for row in db.execute("select id from postbox.claim(%s, %s)", ["reservations", 10])]
    db.execute("select postbox.complete_all(%s)", [ids])
    db.execute("select postbox.complete_all(%s)", [[]])
    db.execute(SEND, ["{}", "later", None, None, None, None, None, datetime(2100, 1, 1, tzinfo=UTC)])
    db.commit()
