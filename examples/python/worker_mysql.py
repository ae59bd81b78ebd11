"""The worker of worker.py, on MySQL or MariaDB. See docs/workers.md."""

import json
import logging
import os
import time
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import ProxyHandler, build_opener

import pymysql
from pymysql.cursors import DictCursor

DATABASE_URL = urlsplit(os.environ["DATABASE_URL"])
SIDECAR_URL = os.environ.get("SIDECAR_URL", "http://127.0.0.1:9464")
POLL_SECONDS = min(int(os.environ.get("POLL_SECONDS", "5")), 300)  # the sidecar's longest wait


def reserve(db: DictCursor, message: dict[str, Any]) -> None:
    """Too little stock is a result like any other. Only what cannot be handled raises."""
    payload = json.loads(message["payload_json"])
    sku, units = payload["sku"], payload["units"]
    if type(sku) is not str or type(units) is not int:
        raise ValueError(f"not a SKU and a whole number: {sku}, {units}")
    taken = db.execute("update stock set units = units - %s where sku = %s and units >= %s", [units, sku, units])
    result = "reserved" if taken else "refused"
    db.execute(
        "insert into reservations (message_id, sku, units, result) values (%s, %s, %s, %s)",
        [message["message_id"], sku, units, result],
    )
    event = {"reservation": message["message_id"], "sku": sku, "units": units, "result": result}
    db.execute("call postbox_send('stock-events', %s, %s)", [json.dumps(event), json.dumps({"ordering_key": sku})])


def handle_next(db: DictCursor) -> bool:
    """Returns whether there was a message."""
    db.execute("call postbox_next('reservations', 1)")  # commits the attempt, so it comes before the transaction
    ticket = db.fetchall()[0]["ticket"]
    if ticket is None:
        return False
    db.execute("begin")
    db.execute("call postbox_claim(%s)", [ticket])
    message = db.fetchone()
    if not message:  # this worker was so slow that another has taken it
        db.execute("rollback")
        return False
    try:
        reserve(db, message)
        db.execute("call postbox_complete(%s)", [message["id"]])
        db.execute("commit")
    except Exception as error:
        logging.warning("%s failed: %s", message["message_id"], error)
        db.execute("rollback")
        db.execute("call postbox_fail(%s, %s, %s)", [message["id"], message["attempt"], str(error)])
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
    connection = pymysql.connect(
        host=DATABASE_URL.hostname,
        port=DATABASE_URL.port or 3306,
        user=unquote(DATABASE_URL.username or ""),
        password=unquote(DATABASE_URL.password or ""),
        database=unquote(DATABASE_URL.path[1:]),
        autocommit=True,
    )
    with connection, connection.cursor(DictCursor) as db:
        while True:
            if not handle_next(db):
                wait()


if __name__ == "__main__":
    while True:
        try:
            work()
        except pymysql.Error as error:
            logging.warning("reconnecting: %s", error)
            time.sleep(1)
