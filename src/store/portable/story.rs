//! All that is stored about one message.

use super::{
    retention,
    search::shown_state,
    session::Session,
    sql::{Sql, sql, time},
};
use crate::{
    error::Result,
    store::records::{Attempt, Blocker, Entry, Record, Side},
    text,
};
use serde_json::value::RawValue;

pub async fn record(session: &mut Session<'_>, entry: &Entry, max_bytes: usize) -> Result<Option<Record>> {
    let (table, properties, payload, size, raw) = match entry.side {
        Side::Inbox => ("messages", "properties", "coalesce(body, payload)", "length(coalesce(body, payload))", "null"),
        Side::Quarantine => ("quarantine", "properties", "payload", "bytes", "raw_properties"),
        Side::Outbox => (
            "outbox_messages",
            "json_object('content_type', content_type, 'correlation_id', correlation_id)",
            "payload",
            "length(payload)",
            "null",
        ),
    };
    let id = entry.id;
    let stored = sql!(
        "select routing_key, headers, {properties}, {size}, substr({payload}, 1, {max_bytes}), {raw}
         from postbox_{table} where id = {id}"
    );
    let Some(row) = session.rows(stored).await?.pop() else { return Ok(None) };
    let json = |column| row.optional_text(column).map(|text| text.and_then(|text| RawValue::from_string(text).ok()));
    let mut record = Record {
        routing_key: row.optional_bytes(0)?.map(|key| text::escaped(key).into()),
        headers: json(1)?,
        properties: json(2)?,
        payload_bytes: row.optional_int(3)?.map(|size| size as u64),
        body: row.bytes(4)?.into(),
        raw_properties: row.optional_bytes(5)?.map(Vec::from),
        finished_at: None,
        behind: None,
        history: Vec::new(),
    };
    if entry.state == "held" {
        let blocker = session.rows(blocker(entry.side, id)).await?.pop();
        let read = |row: super::sql::Row| {
            Ok(Blocker { id: row.int(0)?, state: shown_state(row.text(1)?, false), message_id: row.text(2)? })
        };
        record.behind = blocker.map::<Result<_>, _>(read).transpose()?.filter(|blocker| blocker.state != "held");
    }
    if entry.side == Side::Inbox {
        let attempts =
            sql!("select attempt, at, outcome, error from postbox_attempts where id = {id} order by n desc limit 100");
        for row in session.rows(attempts).await? {
            let (attempt, at) = (row.count(0)? as u32, time(row.int(1)?));
            record.history.push(Attempt { attempt, at, outcome: row.text(2)?, error: row.optional_text(3)? });
        }
        if matches!(&*entry.state, "done" | "discarded") {
            record.finished_at = finished_at(session, id).await?.map(time);
        }
    }
    Ok(Some(record))
}

fn blocker(side: Side, id: i64) -> Sql<'static> {
    match side {
        Side::Outbox => sql!(
            "select h.id, h.state, h.message_id from postbox_outbox o
             [then join] postbox_outbox h [index postbox_outbox_lanes]
             on h.outbox = o.outbox and h.lane = o.lane and h.state in ('waiting', 'dead') where o.id = {id} limit 1"
        ),
        _ => sql!(
            "select h.id, h.state, m.message_id from postbox_unfinished h join postbox_messages m on m.id = h.id
             where h.id = (select (select f.id from postbox_unfinished f [index postbox_lanes]
                                   where f.inbox_id = u.inbox_id and f.lane = u.lane
                                   order by f.inbox_id, f.lane, f.turn limit 1)
                           from postbox_unfinished u where u.id = {id})"
        ),
    }
}

/// A message is finished soon after it arrives, as a rule, so the search starts there, and is bounded.
async fn finished_at(session: &mut Session<'_>, id: i64) -> Result<Option<i64>> {
    let message = sql!("select inbox_id, received_at, payload is null from postbox_messages where id = {id}");
    let Some(message) = session.rows(message).await?.pop() else { return Ok(None) };
    let (inbox, received_at, stripped, entry) = (message.int(0)?, message.int(1)?, message.int(2)?, format!("[{id},"));
    let logged = sql!(
        "select at from postbox_outcomes [index postbox_outcomes_order]
         where inbox_id = {inbox} and id = {id} and outcome in ('done', 'discarded')"
    );
    if let Some(at) = session.ids(logged).await?.pop() {
        return Ok(Some(at));
    }
    let group = sql!(
        "select entries from postbox_finished where n = (select n from (
           select n, instr(entries, ?) as place from postbox_finished [index postbox_finished_order]
           where inbox_id = {inbox} and stripped = {stripped} and since >= {received_at} order by since limit 2000) f
         where place > 0 limit 1)",
        &*entry
    );
    let Some(group) = session.rows(group).await?.pop() else { return Ok(None) };
    Ok(retention::entries(group.bytes(0)?)?.into_iter().find(|(finished, _)| *finished == id).map(|(_, at)| at))
}
