//! Storing deliveries.
//!
//! An inbox's batches take turns under its intake lock. A batch is inserted as if all of it were new, and the identity
//! index refuses it if that is wrong. It is then stored again, after a look at what the inbox has.

use super::{
    keys::{TURNS_PER_ID, lane},
    quarantine,
    register::IntakeLock,
    session::{Pool, Session},
    sql::{Sql, sql},
};
use crate::{
    error::{Error, Result},
    failpoint,
    message::examined::{Event, Examined},
    store::{Batch, Committed, Origin, Outcome, selectors},
    text,
};
use std::{collections::HashMap, time::Duration};

/// The values of `look_first`. Once an identity has had a second edition, its first may be pruned before it, and the
/// index would then let a copy of the second in.
const AFTER_REPEATS: i64 = 1;
const FOR_EVER: i64 = 2;

/// One stored event of an identity.
struct Edition {
    number: i64,
    rule: i32,
    fingerprint: Vec<u8>,
}

type Known<'a> = HashMap<[&'a str; 4], Vec<Edition>>;

pub async fn accept(pool: &Pool, batch: &Batch<'_>, limit: Duration) -> Result<Committed> {
    let as_new = matches!(batch.origin, Origin::Quarantine { conflicts_as_new: true, .. });
    let mut look = as_new;
    loop {
        let mut session = pool.write(limit).await?;
        let lock = check_rules(&mut session, batch).await?;
        look |= lock.look_first > 0;
        let known = if look { known(&mut session, &lock, batch).await? } else { Known::new() };
        let look_first = match (as_new, lock.look_first) {
            (true, _) | (_, FOR_EVER) => FOR_EVER,
            _ => AFTER_REPEATS * i64::from(!known.is_empty()),
        };
        let (outcomes, new) = sort_out(batch, known, as_new);
        let row = session.row(sql!("select coalesce(max(id), 0), [now] from postbox_messages")).await?;
        let (last_id, now) = (row.int(0)?, row.int(1)?);
        match insert(&mut session, &lock, batch, &new, now).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() && !look => {
                look = true;
                session.roll_back().await?;
                continue;
            }
            inserted => inserted?,
        }
        if !new.is_empty() {
            line_up(&mut session, &lock, batch, last_id).await?;
        }
        // Written for a batch of duplicates too: its commit then waits until their originals are durable.
        let (inbox, count) = (lock.inbox, new.len());
        session
            .run(sql!(
                "update postbox_tallies set writes = writes + 1, accepted = accepted + {count},
                   look_first = {look_first} where inbox_id = {inbox}"
            ))
            .await?;
        match batch.origin {
            Origin::Quarantine { ids, actor, .. } => {
                quarantine::release(&mut session, batch, ids, actor, &outcomes).await?
            }
            Origin::Broker { .. } => quarantine::keep(&mut session, &lock, batch, &outcomes).await?,
        }
        failpoint::reach("before_commit").await;
        return session.commit().await.map(|()| Committed(outcomes));
    }
}

async fn check_rules(session: &mut Session<'_>, batch: &Batch<'_>) -> Result<IntakeLock> {
    let changed = || Error::Superseded("the inbox's selectors have changed".into());
    let lock = session.lock_intake(&batch.inbox.name).await?.ok_or_else(changed)?;
    let inbox = lock.inbox;
    let version = session.row(sql!("select selectors_version from postbox_inboxes where id = {inbox}")).await?;
    if version.int(0)? != i64::from(batch.registration.selectors_version) {
        return Err(changed());
    } else if session.room() < batch.registration.max_event_bytes {
        return Err(Error::Superseded("max_allowed_packet has been lowered".into()));
    } else if let (Origin::Broker { sidecar }, true) = (batch.origin, batch.inbox.is_ordered()) {
        session.require_lease(&format!("consume {}", batch.inbox.name), sidecar).await?;
    }
    Ok(lock)
}

async fn known<'a>(session: &mut Session<'_>, lock: &IntakeLock, batch: &Batch<'a>) -> Result<Known<'a>> {
    // By tenant, source and revision, so that each part of the statement is a plain lookup in the index.
    let mut scopes = HashMap::<_, Vec<_>>::new();
    for examined in batch.messages.iter().filter(|examined| examined.verdict.is_ok()) {
        let [message_id, scope @ ..] = examined.labels.identity();
        scopes.entry(scope).or_default().push(message_id);
    }
    let (inbox, mut known, scopes) = (lock.inbox, Known::new(), Vec::from_iter(scopes));
    // SQLite joins at most 500 selects.
    for scopes in scopes.chunks(250) {
        let lookups = scopes.iter().enumerate().map(|(place, ([tenant, source, revision], ids))| {
            let select = sql!(
                "select {place}, message_id, edition, fingerprint_rule, fingerprint
                 from postbox_messages [index postbox_identity]
                 where inbox_id = {inbox} and tenant = ? and source = ? and revision = ? and message_id in ",
                *tenant,
                *source,
                *revision
            );
            select.and(super::sql::names(ids.iter().copied()))
        });
        let asked: HashMap<_, _> = (scopes.iter().enumerate())
            .flat_map(|(place, ([a, b, c], ids))| ids.iter().map(move |id| ((place, id.as_bytes()), [*id, *a, *b, *c])))
            .collect();
        for row in session.rows(Sql::joined(lookups, " union all ")).await? {
            let edition = Edition { number: row.int(2)?, rule: row.int(3)? as i32, fingerprint: row.bytes(4)?.into() };
            if let Some(identity) = asked.get(&(row.int(0)? as usize, row.bytes(1)?)) {
                known.entry(*identity).or_default().push(edition);
            }
        }
    }
    Ok(known)
}

/// Each message's outcome, and the new events with their editions.
fn sort_out<'a>(
    batch: &Batch<'a>,
    mut known: Known<'a>,
    as_new: bool,
) -> (Vec<Outcome>, Vec<(&'a Examined, &'a Event, i64)>) {
    let (rule, mut new) = (selectors::fingerprint_rule(batch.inbox), Vec::new());
    let outcomes = batch.messages.iter().map(|examined| {
        let Ok(event) = &examined.verdict else { return Outcome::Quarantined };
        let editions = known.entry(examined.labels.identity()).or_default();
        if editions.iter().any(|old| old.fingerprint == event.fingerprint || old.rule != rule && !as_new) {
            return Outcome::Duplicate;
        } else if !editions.is_empty() && !as_new {
            return Outcome::Quarantined;
        }
        let number = editions.iter().map(|old| old.number + 1).max().unwrap_or(0);
        editions.push(Edition { number, rule, fingerprint: event.fingerprint.into() });
        new.push((examined, event, number));
        Outcome::Accepted
    });
    (outcomes.collect(), new)
}

async fn insert(
    session: &mut Session<'_>,
    lock: &IntakeLock,
    batch: &Batch<'_>,
    new: &[(&Examined, &Event, i64)],
    now: i64,
) -> sqlx::Result<()> {
    let (inbox, rule) = (lock.inbox, selectors::fingerprint_rule(batch.inbox));
    let routing_keys: Vec<_> = new.iter().map(|(examined, ..)| text::escaped(&examined.message.routing_key)).collect();
    let rows = new.iter().zip(&routing_keys).map(|((examined, event, edition), routing_key)| {
        let ([message_id, tenant, source, revision], form) = (examined.labels.identity(), event.form as u8);
        sql!(
            "({now},{inbox},{edition},{rule},{form},?,?,?,?,?,?,?,?,?,?,?,?,?)",
            message_id,
            tenant,
            source,
            revision,
            &event.fingerprint[..],
            examined.labels.ordering_key.as_deref(),
            examined.labels.message_type.as_deref(),
            event.content_type.as_deref(),
            &**routing_key,
            &*examined.headers_json,
            &*examined.properties_json,
            event.body.as_deref(),
            &examined.message.payload[..],
        )
    });
    let into = "postbox_messages (received_at, inbox_id, edition, fingerprint_rule, form, message_id, tenant, source,
        revision, fingerprint, ordering_key, message_type, content_type, routing_key, headers, properties,
        body, payload)";
    session.insert(into, rows.collect()).await
}

/// Under the lock, this inbox's messages above `last_id` are this batch's.
async fn line_up(session: &mut Session<'_>, lock: &IntakeLock, batch: &Batch<'_>, last_id: i64) -> Result<()> {
    let (inbox, ordered) = (lock.inbox, batch.inbox.is_ordered());
    let (state, lane) = if ordered { ("held", lane("m")) } else { ("ready", "null".into()) };
    let stored = format!("from postbox_messages m [index primary] where m.id > {last_id} and m.inbox_id = {inbox}");
    session
        .run(sql!(
            "insert into postbox_unfinished (id, inbox_id, state, due_at, turn, lane)
             select m.id, {inbox}, '{state}', m.received_at, m.id * {TURNS_PER_ID}, {lane} {stored}"
        ))
        .await?;
    if ordered {
        session.promote(lock, &format!("select distinct {lane} as lane {stored}")).await?;
    }
    Ok(())
}
