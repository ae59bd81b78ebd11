// Reserves stock for each message of the inbox `reservations`, and sends the result. See docs/workers.md.

import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";

const { DATABASE_URL, POLL_SECONDS = "5" } = process.env;
if (!DATABASE_URL) throw new Error("set DATABASE_URL");

/**
 * The columns of postbox.claim that this worker reads. pg returns a bigint as a string.
 * @typedef {{ id: string, attempt: number, message_id: string, payload_json: { sku: unknown, units: unknown } }} Message
 */

/**
 * Too little stock is a result like any other. Only what cannot be handled throws.
 * @param {pg.Client} db
 * @param {Message} message
 */
async function reserve(db, message) {
  const { sku, units } = message.payload_json;
  if (!Number.isInteger(units)) throw new Error(`units is not a whole number: ${units}`);
  const taken = await db.query("update stock set units = units - $1 where sku = $2 and units >= $1", [units, sku]);
  const result = taken.rowCount ? "reserved" : "refused";
  await db.query(
    "insert into reservations (message_id, sku, units, result) values ($1, $2, $3, $4)",
    [message.message_id, sku, units, result],
  );
  const event = { reservation: message.message_id, sku, units, result };
  await db.query("select postbox.send('stock-events', $1, ordering_key => $2)", [event, sku]);
}

/**
 * @param {pg.Client} db
 * @returns {Promise<boolean>} whether there was a message
 */
async function handleNext(db) {
  await db.query("begin");
  /** @type {Message | undefined} */
  const message = (await db.query("select * from postbox.claim('reservations')")).rows[0];
  if (!message) {
    await db.query("commit");
    return false;
  }
  try {
    await reserve(db, message);
    await db.query("select postbox.complete($1)", [message.id]);
    await db.query("commit");
  } catch (error) {
    console.warn(`${message.message_id} failed: ${error}`);
    await db.query("rollback");
    await db.query("select postbox.fail($1, $2, $3)", [message.id, message.attempt, String(error)]);
  }
  return true;
}

/** @param {pg.Client} db */
async function work(db) {
  let wake = new AbortController();
  db.on("notification", () => wake.abort());
  // Without this listener a lost connection ends the process. With it, the next query throws.
  db.on("error", () => wake.abort());
  await db.connect();
  await db.query("listen postbox");
  for (;;) {
    // Made before the claim, so that a notification that comes during it ends the wait at once.
    wake = new AbortController();
    if (!(await handleNext(db))) {
      await sleep(Number(POLL_SECONDS) * 1000, null, { signal: wake.signal }).catch(() => {});
    }
  }
}

for (;;) {
  const db = new pg.Client(DATABASE_URL);
  await work(db).catch((error) => console.warn(`reconnecting: ${error}`));
  await db.end();
  await sleep(1000);
}
