// The calls that the example worker does not make, in pg. test_driver_calls.py checks their effects.

import pg from "pg";

const SEND = `select postbox.send('stock-events', $1, message_id => $2, headers => $3, tenant => $4, message_type => $5,
                                  correlation_id => $6, ordering_key => $7, deliver_at => $8)`;

const db = new pg.Client(process.env.DATABASE_URL);
await db.connect();

const soon = new Date(Date.now() + 100);
for (const [name, wrap] of Object.entries({ string: JSON.stringify, object: (value) => value })) {
  await db.query(SEND, [wrap({ units: 7 }), name, wrap({ trace: "t-1" }), "acme", "changed", "c-1", null, soon]);
}
const bytes = Buffer.from([0, 255]);
await db.query("select postbox.send_bytes('stock-events', $1, message_id => 'bytes', headers => $2)", [bytes, null]);

for (const seconds of [3600, 3600.5]) {
  await db.query("begin");
  const [claimed] = (await db.query("select id, attempt from postbox.claim('reservations')")).rows;
  await db.query("rollback");
  await db.query("select postbox.defer($1, $2, $3)", [claimed.id, claimed.attempt, seconds]);
}

await db.query("begin");
const { rows } = await db.query("select id from postbox.claim($1, $2)", ["reservations", 10]);
await db.query("select postbox.complete_all($1)", [rows.map((row) => row.id)]);
await db.query("select postbox.complete_all($1)", [[]]);
await db.query(SEND, ["{}", "later", null, null, null, null, null, new Date("2100-01-01T00:00:00Z")]);
await db.query("commit");
await db.end();
