//! Deliveries that must not reach the application. A payload that no statement has room for is kept in parts.

use super::{
    changes::record_action,
    register::IntakeLock,
    session::Session,
    sql::{Sql, list, sql},
};
use crate::{
    error::{Error, Result},
    message::{
        Incoming,
        examined::{Examined, Refusal},
    },
    store::{Batch, Origin, Outcome, records::Side},
};
use std::collections::HashMap;

const LABELS: [&str; 8] =
    ["reason", "detail", "message_id", "tenant", "source", "revision", "ordering_key", "message_type"];

fn labels<'a>(examined: &'a Examined, refusal: &'a Refusal) -> [Option<&'a str>; 8] {
    let labels = &examined.labels;
    let [a, b, c, d, e, f] = [
        &labels.message_id,
        &labels.tenant,
        &labels.source,
        &labels.revision,
        &labels.ordering_key,
        &labels.message_type,
    ]
    .map(Option::as_deref);
    [Some(refusal.reason.name()), Some(&refusal.detail), a, b, c, d, e, f]
}

fn refused<'a>(batch: &Batch<'a>, outcomes: &[Outcome]) -> Vec<(usize, &'a Examined)> {
    batch.messages.iter().enumerate().filter(|(index, _)| outcomes[*index] == Outcome::Quarantined).collect()
}

/// Ids follow the order of delivery, which a retry keeps. A copy of an entry only adds to its count.
pub async fn keep(session: &mut Session<'_>, lock: &IntakeLock, batch: &Batch<'_>, outcomes: &[Outcome]) -> Result<()> {
    let (mut entries, mut copies) = (Vec::new(), HashMap::<_, u64>::new());
    for (_, examined) in refused(batch, outcomes) {
        let digest = examined.quarantine_digest();
        if *copies.entry(digest).and_modify(|count| *count += 1).or_insert(1) == 1 {
            entries.push((digest, examined, examined.refusal()));
        }
    }
    if entries.is_empty() {
        return Ok(());
    }
    let inbox = lock.inbox;
    let find = |digests| {
        sql!(
            "select id, digest from postbox_quarantine [index postbox_quarantine_digest]
              where inbox_id = {inbox} and digest in ("
        )
        .and(Sql::joined(digests, ","))
        .and(sql!(")"))
    };
    let mut repeated = HashMap::<_, Vec<_>>::new();
    for row in session.rows(find(entries.iter().map(|(digest, ..)| sql!("?", &digest[..])).collect::<Vec<_>>())).await?
    {
        repeated.entry(copies.remove(row.bytes(1)?).unwrap_or(0)).or_default().push(row.int(0)?);
    }
    for (more, ids) in repeated.into_iter().map(|(more, ids)| (more, list(ids))) {
        session
            .run(sql!("update [rows postbox_quarantine id {ids}] set copies = copies + {more} where id in {ids}"))
            .await?;
    }

    let (part_bytes, new) = (session.room() / 2, entries.iter().filter(|(digest, ..)| copies.contains_key(digest)));
    let rows = new.clone().map(|(digest, examined, refusal)| {
        let Incoming { exchange, routing_key, properties, payload } = &examined.message;
        let (copies, bytes) = (copies[digest], payload.len());
        let mut row = sql!(
            "({inbox}, {copies}, {bytes}, [now], ?,?,?,?,?,?,?, ?,?,?,?,?,?,?,?)",
            &digest[..],
            &*examined.headers_json,
            &*examined.properties_json,
            &exchange[..],
            &routing_key[..],
            &properties[..],
            &payload[..bytes.min(part_bytes)],
        );
        row.arguments.extend(labels(examined, refusal).map(super::sql::Argument::from));
        row
    });
    let into = format!(
        "postbox_quarantine (inbox_id, copies, bytes, received_at, digest, headers, properties, exchange, routing_key,
                             raw_properties, payload, {})",
        LABELS.join(", ")
    );
    session.insert(&into, rows.collect()).await?;
    let large: Vec<_> = new.filter(|(_, examined, _)| examined.message.payload.len() > part_bytes).collect();
    for (digest, examined, _) in large {
        let id = session.row(find(vec![sql!("?", &digest[..])])).await?.int(0)?;
        let parts = examined.message.payload.chunks(part_bytes).enumerate().skip(1);
        session
            .insert("postbox_quarantine_parts", parts.map(|(n, part)| sql!("({id}, {n}, ?)", part)).collect())
            .await?;
    }
    Ok(())
}

/// Removes the entries that have now been stored. The others get today's reason and labels.
pub async fn release(
    session: &mut Session<'_>,
    batch: &Batch<'_>,
    ids: &[i64],
    actor: &str,
    outcomes: &[Outcome],
) -> Result<()> {
    let stored: Vec<_> = (0..ids.len()).filter(|index| outcomes[*index] != Outcome::Quarantined).collect();
    if remove(session, &list(stored.iter().map(|index| ids[*index]))).await? != stored.len() as u64 {
        return Err(Error::Superseded("someone else has changed these messages meanwhile: run it again".into()));
    }
    let as_new = matches!(batch.origin, Origin::Quarantine { conflicts_as_new: true, .. });
    let (action, place) = (if as_new { "retry as new" } else { "retry" }, (Side::Quarantine, &*batch.inbox.name));
    for some in stored.chunks(250) {
        let subjects = some.iter().map(|index| &batch.messages[*index].labels).map(|labels| {
            sql!("select ? as message_id, ? as tenant", labels.message_id.as_deref(), labels.tenant.as_deref())
        });
        let subjects =
            sql!("message_id, tenant, null from (").and(Sql::joined(subjects, " union all ")).and(sql!(") s"));
        record_action(session, actor, action, place, subjects).await?;
    }
    let set = LABELS.map(|label| format!("{label} = ?")).join(", ");
    for (index, examined) in refused(batch, outcomes) {
        let (id, refusal) = (ids[index], examined.refusal());
        let mut update = sql!("update postbox_quarantine set {set} where id = {id}");
        update.arguments.extend(labels(examined, &refusal).map(super::sql::Argument::from));
        session.run(update).await?;
    }
    Ok(())
}

/// Returns how many there were.
pub async fn remove(session: &mut Session<'_>, ids: &str) -> Result<u64> {
    session.run(sql!("[delete postbox_quarantine_parts id {ids}]")).await?;
    session.run(sql!("[delete postbox_quarantine id {ids}]")).await
}

/// In order, until they pass `max_bytes`.
pub async fn whole(session: &mut Session<'_>, ids: &[i64], max_bytes: usize) -> Result<Vec<(i64, Incoming)>> {
    let (ids, mut fitting, mut bytes) = (list(ids.iter().copied()), Vec::new(), 0);
    for row in session.rows(sql!("select id, bytes from postbox_quarantine where id in {ids} order by id")).await? {
        fitting.extend((bytes < max_bytes).then_some(row.int(0)?));
        bytes += row.count(1)? as usize;
    }
    let (ids, mut found) = (list(fitting), Vec::new());
    let entries = sql!(
        "select id, exchange, routing_key, raw_properties, payload, bytes from postbox_quarantine [index primary]
         where id in {ids} order by id"
    );
    for row in session.rows(entries).await? {
        let (id, mut payload, size) = (row.int(0)?, row.bytes(4)?.to_vec(), row.count(5)? as usize);
        if payload.len() < size {
            for part in
                session.rows(sql!("select part from postbox_quarantine_parts where id = {id} order by n")).await?
            {
                payload.extend(part.bytes(0)?);
            }
        }
        let part = |column| row.bytes(column).map(bytes::Bytes::copy_from_slice);
        // Otherwise it has just been removed.
        if payload.len() == size {
            let (exchange, routing_key, properties) = (part(1)?, part(2)?, part(3)?);
            found.push((id, Incoming { exchange, routing_key, properties, payload: payload.into() }));
        }
    }
    Ok(found)
}
