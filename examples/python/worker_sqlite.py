"""The worker of worker.py, on SQLite. See docs/workers.md."""

import json
import logging
import os
import sqlite3
import time
import uuid
from contextlib import closing
from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

DATABASE_PATH = urlsplit(os.environ["DATABASE_URL"]).path  # sqlite:///data/app.db
SIDECAR_URL = os.environ.get("SIDECAR_URL", "http://127.0.0.1:9464")
POLL_SECONDS = min(int(os.environ.get("POLL_SECONDS", "5")), 300)  # the sidecar's longest wait


def reserve(db: sqlite3.Connection, message: sqlite3.Row) -> None:
    """Too little stock is a result like any other. Only what cannot be handled raises."""
    payload = json.loads(message["payload_json"])
    sku, units = payload["sku"], payload["units"]
    if type(sku) is not str or type(units) is not int:
        raise ValueError(f"not a SKU and a whole number: {sku}, {units}")
    taken = db.execute("update stock set units = units - ? where sku = ? and units >= ?", [units, sku, units])
    result = "reserved" if taken.rowcount else "refused"
    db.execute(
        "insert into reservations (message_id, sku, units, result) values (?, ?, ?, ?)",
        [message["message_id"], sku, units, result],
    )
    event = {"reservation": message["message_id"], "sku": sku, "units": units, "result": result}
    db.execute(
        "insert into postbox_send (outbox, payload, ordering_key) values ('stock-events', ?, ?)",
        [json.dumps(event), sku],
    )


def handle_next(db: sqlite3.Connection) -> bool:
    """Returns whether there was a message."""
    ticket = uuid.uuid4().hex
    db.execute("insert into postbox_next values ('reservations', 1, ?)", [ticket])  # commits the attempt
    db.execute("begin immediate")
    db.execute("insert into postbox_claim values (?)", [ticket])
    message = db.execute("select * from postbox_claimed").fetchone()
    if not message:
        db.rollback()
        return False
    try:
        reserve(db, message)
        db.execute("insert into postbox_complete values (?)", [message["id"]])
        db.commit()
    except Exception as error:
        logging.warning("%s failed: %s", message["message_id"], error)
        db.rollback()
        db.execute("insert into postbox_fail values (?, ?, ?)", [message["id"], message["attempt"], str(error)])
    return True


def wait() -> None:
    """Until there is work, or for POLL_SECONDS."""
    url = f"{SIDECAR_URL}/inboxes/reservations/wait?timeout={POLL_SECONDS}"
    try:
        build_opener(ProxyHandler({})).open(url, timeout=POLL_SECONDS + 5).close()
    except (OSError, HTTPException) as error:
        logging.warning("polling without the sidecar: %s", error)
        time.sleep(POLL_SECONDS)


def work() -> None:
    # With isolation_level=None, Python begins no transaction of its own. With mode=rw, a wrong path makes no file.
    with closing(sqlite3.connect(f"file:{DATABASE_PATH}?mode=rw", uri=True, isolation_level=None)) as db:
        db.row_factory = sqlite3.Row
        db.execute("pragma foreign_keys = on")  # postbox needs it, to refuse a commit without complete
        while True:
            if not handle_next(db):
                wait()


if __name__ == "__main__":
    while True:
        try:
            work()
        except sqlite3.Error as error:
            logging.warning("reconnecting: %s", error)
            time.sleep(1)
