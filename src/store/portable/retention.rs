//! Folding the log of outcomes into tallies and groups of finished messages, and pruning those.

use super::{
    session::Pool,
    sql::{Sql, list, sql},
};
use crate::{
    error::{Error, Result},
    store::{Folded, InboxId, connections::USUAL_LIMIT},
};
use std::time::{Duration, Instant};

const FOLD_AT_ONCE: usize = 5000;
const GROUP: usize = 500;
/// About this many messages are pruned in one call, a group to a transaction.
const PRUNE_AT_ONCE: usize = 2000;
/// Payloads may be large, and on SQLite the application waits.
const AT_A_TIME: usize = 50;
const LONGEST_TRANSACTION: Duration = Duration::from_millis(250);

pub fn unfolded(inboxes: &[InboxId]) -> Sql<'static> {
    let inboxes = list(inboxes.iter().map(|id| i64::from(*id)));
    sql!(
        "select i.id from postbox_inboxes i where i.id in {inboxes}
         and (select 1 from postbox_outcomes o [index postbox_outcomes_order] where o.inbox_id = i.id limit 1) = 1"
    )
}

/// Each message's id, and when it finished.
pub fn entries(stored: &[u8]) -> Result<Vec<(i64, i64)>> {
    serde_json::from_slice(stored).map_err(|error| Error::NeedsOperator(format!("postbox_finished: {error}")))
}

pub async fn fold(pool: &Pool, inbox: InboxId) -> Result<Folded> {
    let mut session = pool.write(USUAL_LIMIT).await?;
    session.lock_intake_of(inbox).await?;
    let log = session.rows(sql!(
        "select n, outcome, id, at from postbox_outcomes [index postbox_outcomes_order] where inbox_id = {inbox}
         order by n limit {FOLD_AT_ONCE}"
    ));
    let log = log.await?;
    let mut folded = Folded { inbox, done: 0, retried: 0, dead: 0, more: log.len() == FOLD_AT_ONCE };
    let (mut finished, mut read) = (Vec::new(), Vec::new());
    for row in log {
        read.push(row.int(0)?);
        match row.bytes(1)? {
            b"retried" => folded.retried += 1,
            b"dead" => folded.dead += 1,
            outcome => {
                folded.done += u64::from(outcome == b"done");
                finished.push((row.int(2)?, row.int(3)?));
            }
        }
    }
    let groups: Vec<_> = finished.chunks(GROUP).map(|group| serde_json::json!(group).to_string()).collect();
    let rows = groups.iter().map(|group| sql!("({inbox}, [now], ?)", &**group)).collect();
    session.insert("postbox_finished (inbox_id, since, entries)", rows).await?;
    let (read, done, discarded) = (list(read), folded.done, finished.len() as u64 - folded.done);
    session.run(sql!("[delete postbox_outcomes n {read}]")).await?;
    session
        .run(sql!(
            "update postbox_tallies set done = done + {done}, discarded = discarded + {discarded}
             where inbox_id = {inbox}"
        ))
        .await?;
    session.commit().await.map(|()| folded)
}

/// True: there is more.
pub async fn prune(pool: &Pool, inboxes: &[InboxId]) -> Result<bool> {
    let (inboxes, mut pruned) = (list(inboxes.iter().map(|id| i64::from(*id))), 0);
    let mut session = pool.read().await?;
    let oldest = |stripped, keep| {
        format!(
            "(select min(f.since) from postbox_finished f [index postbox_finished_order]
              where f.inbox_id = i.id and f.stripped = {stripped}) < [now] - i.{keep}"
        )
    };
    let (has_ids, has_payloads) = (oldest(1, "keep_ids_ms"), oldest(0, "keep_payloads_ms"));
    let expired = sql!(
        "select i.id, [now] - i.keep_ids_ms, [now] - i.keep_payloads_ms from postbox_inboxes i
         where i.id in {inboxes} and ({has_ids} or {has_payloads})"
    );
    let expired = session.rows(expired).await?;
    session.release();
    for row in expired {
        let (inbox, ids_before) = (row.int(0)?, row.int(1)?);
        for (stripped, before) in [(1, ids_before), (0, row.int(2)?)] {
            loop {
                match prune_some(pool, inbox, stripped, before, ids_before).await? {
                    0 => break,
                    count => pruned += count,
                }
                if pruned >= PRUNE_AT_ONCE {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

/// Takes the oldest groups, until they have a full group's worth of messages. Returns how many.
async fn prune_some(pool: &Pool, inbox: i64, stripped: u8, before: i64, ids_before: i64) -> Result<usize> {
    let mut session = pool.write(USUAL_LIMIT).await?;
    let groups = session.rows(sql!(
        "select n, since, entries from postbox_finished [index postbox_finished_order]
         where inbox_id = {inbox} and stripped = {stripped} and since < {before} order by since limit 20"
    ));
    let (groups, mut numbers, mut ids) = (groups.await?, Vec::new(), Vec::new());
    let forget = groups.first().map(|group| group.int(1)).transpose()?.is_some_and(|since| since < ids_before);
    for group in groups {
        if ids.len() < GROUP && (group.int(1)? < ids_before) == forget {
            numbers.push(group.int(0)?);
            ids.extend(entries(group.bytes(2)?)?.into_iter().map(|(id, _)| id));
        }
    }
    let (began, numbers) = (Instant::now(), list(numbers));
    for some in ids.chunks(AT_A_TIME).map(|some| list(some.iter().copied())) {
        let changed = session.run(match forget {
            true => sql!("[delete postbox_messages id {some}]"),
            false => sql!(
                "update [rows postbox_messages id {some}]
                 set payload = null, body = null, headers = null, properties = null, form = 0
                 where id in {some} and properties is not null"
            ),
        });
        // The groups stay as they are, and the next call passes quickly over what is done.
        if changed.await? > 0 && began.elapsed() > LONGEST_TRANSACTION {
            return session.commit().await.map(|()| PRUNE_AT_ONCE);
        }
    }
    if forget {
        let ids = list(ids.iter().copied());
        session.run(sql!("[delete postbox_attempts id {ids}]")).await?;
        session.run(sql!("[delete postbox_finished n {numbers}]")).await?;
    } else {
        session.run(sql!("update [rows postbox_finished n {numbers}] set stripped = 1 where n in {numbers}")).await?;
    }
    session.commit().await.map(|()| ids.len())
}
