"""Reserves stock for each message of the inbox `reservations`, and sends the result. See docs/workers.md."""

import logging
import os
import time

import psycopg
from psycopg.rows import DictRow, dict_row
from psycopg.types.json import Jsonb

DATABASE_URL = os.environ["DATABASE_URL"]
POLL_SECONDS = int(os.environ.get("POLL_SECONDS", "5"))


def reserve(db: psycopg.Connection[DictRow], message: DictRow) -> None:
    """Too little stock is a result like any other. Only what cannot be handled raises."""
    sku, units = message["payload_json"]["sku"], message["payload_json"]["units"]
    if type(units) is not int:
        raise ValueError(f"units is not a whole number: {units}")
    taken = db.execute("update stock set units = units - %s where sku = %s and units >= %s", [units, sku, units])
    result = "reserved" if taken.rowcount else "refused"
    db.execute(
        "insert into reservations (message_id, sku, units, result) values (%s, %s, %s, %s)",
        [message["message_id"], sku, units, result],
    )
    event = {"reservation": message["message_id"], "sku": sku, "units": units, "result": result}
    db.execute("select postbox.send('stock-events', %s, ordering_key => %s)", [Jsonb(event), sku])


def handle_next(db: psycopg.Connection[DictRow]) -> bool:
    """Returns whether there was a message."""
    message = None
    try:
        with db.transaction():
            message = db.execute("select * from postbox.claim('reservations')").fetchone()
            if message:
                reserve(db, message)
                db.execute("select postbox.complete(%s)", [message["id"]])
    except Exception as error:
        if not message:
            raise
        # Leaving the `with` block has rolled back.
        logging.warning("%s failed: %s", message["message_id"], error)
        db.execute("select postbox.fail(%s, %s, %s)", [message["id"], message["attempt"], str(error)])
    return message is not None


def work() -> None:
    with psycopg.connect(DATABASE_URL, autocommit=True, row_factory=dict_row) as db:
        db.execute("listen postbox")
        while True:
            if not handle_next(db):
                # A notification that came during the claim is kept, and ends this wait at once.
                list(db.notifies(timeout=POLL_SECONDS, stop_after=1))


if __name__ == "__main__":
    while True:
        try:
            work()
        except psycopg.Error as error:
            logging.warning("reconnecting: %s", error)
            time.sleep(1)
