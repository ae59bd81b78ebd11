//! Retry, discard and pause. Each skips a message that a worker has claimed, and is recorded.

use super::{
    keys::{TURNS_PER_ID, lane},
    quarantine,
    register::IntakeLock,
    session::{Pool, Session},
    sql::{Sql, list, sql},
};
use crate::{
    error::Result,
    store::{
        connections::USUAL_LIMIT,
        records::{Action, Side},
    },
};

/// `subjects` is the rest of a select: a message id, a tenant and a detail.
pub async fn record_action(
    session: &mut Session<'_>,
    actor: &str,
    action: &str,
    (side, name): (Side, &str),
    subjects: Sql<'_>,
) -> Result<()> {
    let side = side.name();
    let entry = sql!(
        "insert into postbox_audit (at, actor, role, action, side, name, message_id, tenant, detail)
         select [now], ?, [role], '{action}', '{side}', ?, ",
        actor,
        name
    );
    session.run(entry.and(subjects)).await.map(drop)
}

/// A message that is on a ticket counts as ready.
pub fn state_in(column: &str, states: &[&str]) -> String {
    let also = states.contains(&"ready").then_some(["taken", "claimed"]).into_iter().flatten();
    format!("{column} in ('{}')", states.iter().copied().chain(also).collect::<Vec<_>>().join("', '"))
}

pub async fn set_paused(pool: &Pool, place @ (side, name): (Side, &str), paused: bool, actor: &str) -> Result<()> {
    let mut session = pool.write(USUAL_LIMIT).await?;
    let table = if side == Side::Inbox { "postbox_inboxes" } else { "postbox_outbox_tallies" };
    if session.run(sql!("update {table} set paused = {paused} where name = ? and paused <> {paused}", name)).await? > 0
    {
        record_action(&mut session, actor, if paused { "pause" } else { "resume" }, place, sql!("null, null, null"))
            .await?;
    }
    session.commit().await
}

pub async fn apply(
    pool: &Pool,
    action: Action,
    place @ (side, name): (Side, &str),
    ids: &[i64],
    states: &[&str],
    actor: &str,
) -> Result<u64> {
    let mut session = pool.write(USUAL_LIMIT).await?;
    let (verb, states) = match action {
        Action::Retry => ("retry", "state in ('dead', 'waiting')".into()),
        Action::Discard => ("discard", state_in("state", states)),
    };
    let (given, lock) = (
        list(ids.iter().copied()),
        match side {
            Side::Outbox => session.lock_outbox(name).await.map(|_| None)?,
            _ => session.lock_intake(name).await?,
        },
    );
    let inbox = lock.as_ref().map_or(0, |lock| lock.inbox);
    let (table, changed) = match side {
        Side::Inbox => {
            ("messages", session.lock_unfinished(ids.into(), &format!("inbox_id = {inbox} and {states}")).await?)
        }
        Side::Outbox => {
            // A row that only waits for its deliver_at has not failed.
            let failed = if action == Action::Retry { "and attempts > 0" } else { "" };
            let found = sql!(
                "select id from postbox_outbox [index primary] where id in {given} and outbox = ?
                 and {states} {failed}",
                name
            );
            ("outbox", session.ids(found).await?)
        }
        Side::Quarantine if action == Action::Retry => ("quarantine", Vec::new()),
        Side::Quarantine => {
            ("quarantine", session.ids(sql!("select id from postbox_quarantine where id in {given}")).await?)
        }
    };
    let (count, ids) = (changed.len() as u64, list(changed));
    let detail =
        if side == Side::Quarantine { "'quarantine:' || id || ', ' || reason || ': ' || detail" } else { "null" };
    let subjects =
        sql!("message_id, nullif(tenant, ''), {detail} from postbox_{table} [index primary] where id in {ids}");
    record_action(&mut session, actor, verb, place, subjects).await?;
    match (side, action, &lock) {
        (Side::Inbox, Action::Retry, Some(lock)) => retry_incoming(&mut session, lock, &ids).await?,
        (Side::Inbox, Action::Discard, Some(lock)) => discard_incoming(&mut session, lock, &ids).await?,
        (Side::Outbox, Action::Retry, _) => {
            session.run(sql!("update [rows postbox_outbox id {ids}] {DUE_NOW} where id in {ids}")).await?;
        }
        (Side::Outbox, Action::Discard, _) => {
            let lanes = session.outbox_lanes(&ids).await?;
            session.run(sql!("[delete postbox_outbox id {ids}]")).await?;
            session.promote_outgoing(name, &lanes).await?;
        }
        (Side::Quarantine, ..) => quarantine::remove(&mut session, &ids).await.map(drop)?,
        (Side::Inbox, _, None) => {}
    }
    session.commit().await.map(|()| count)
}

/// MySQL assigns from left to right, so `state` comes after its use.
const DUE_NOW: &str =
    "set attempts = case when state = 'dead' then 0 else attempts end, state = 'waiting', due_at = [now]";

async fn retry_incoming(session: &mut Session<'_>, lock: &IntakeLock, ids: &str) -> Result<()> {
    session
        .run(sql!(
            "update [rows postbox_unfinished id {ids}] {DUE_NOW}, swept = 0, ticket = null, error = null
             where id in {ids}"
        ))
        .await?;
    // A dead message that has let go of its key joins the back of that key's line.
    let (inbox, lane) = (lock.inbox, lane("m"));
    let released = session.rows(sql!(
        "select u.id, {lane}, (select l.turn from postbox_unfinished l [index postbox_lanes]
                               where l.inbox_id = {inbox} and l.lane = {lane}
                               order by [constant l.lane desc] l.turn desc limit 1)
         from postbox_unfinished u [index primary] [then join] postbox_messages m on m.id = u.id
         where u.id in {ids} and u.lane is null and m.ordering_key is not null order by u.id"
    ));
    let released = released.await?;
    for (place, row) in (1..).zip(&released) {
        let id = row.int(0)?;
        let turn = row.optional_int(2)?.map_or(id * TURNS_PER_ID, |last| last + place);
        let update = sql!(
            "update postbox_unfinished set state = 'held', turn = {turn}, lane = ? where id = {id}",
            row.bytes(1)?
        );
        session.run(update).await?;
    }
    if !released.is_empty() {
        session
            .promote(lock, &format!("select distinct lane from postbox_unfinished [index primary] where id in {ids}"))
            .await?;
    }
    Ok(())
}

/// The message keeps its identity until keep_ids has passed, like one that is done.
async fn discard_incoming(session: &mut Session<'_>, lock: &IntakeLock, ids: &str) -> Result<()> {
    session.vacate(ids).await?;
    for step in [
        sql!(
            "insert into postbox_outcomes (inbox_id, at, outcome, id)
             select inbox_id, [now], 'discarded', id from postbox_unfinished [index primary] where id in {ids}"
        ),
        sql!("update [rows postbox_messages id {ids}] set discarded = 1 where id in {ids}"),
        sql!("[delete postbox_unfinished id {ids}]"),
    ] {
        session.run(step).await?;
    }
    session.recheck_keys(lock).await.map(drop)
}
