//! Reading and settling an outbox. Ids do not commit in order, so rows are selected by state.

use super::{
    keys::lane,
    session::{Pool, Session},
    sql::{Row, Sql, list, names, sql},
};
use crate::{
    error::Result,
    failpoint,
    message::Outgoing,
    store::{Failure, Fetched, RelayStep, connections::USUAL_LIMIT},
};
use std::collections::HashSet;

/// How many rows share a statement that has a part for each.
const PARTS: usize = 200;
const DUE: &str =
    "from postbox_outbox [index postbox_outbox_due] where outbox = ? and state = 'waiting' and due_at <= [now]";

pub fn due<'a>(outboxes: impl Iterator<Item = &'a str>) -> Sql<'a> {
    let any = "select o.id from postbox_outbox o [index postbox_outbox_due] where o.outbox = b.name and o.state =";
    sql!(
        "select b.name from postbox_outboxes b
         where coalesce(({any} 'ready' limit 1), ({any} 'waiting' and o.due_at <= [now] limit 1)) is not null
           and b.name in "
    )
    .and(names(outboxes))
}

impl Session<'_> {
    /// Returns whether any key of the outbox has rows set aside.
    pub async fn lock_outbox(&mut self, name: &str) -> Result<bool> {
        self.row(sql!("select 1 from postbox_outbox_tallies where name = ? [for update]", name)).await?;
        let any = sql!(
            "select 1 from postbox_outbox [index postbox_outbox_lanes] where outbox = ? and lane is not null limit 1",
            name
        );
        Ok(!self.ids(any).await?.is_empty())
    }

    /// The keys of those of these rows that are set aside.
    pub async fn outbox_lanes(&mut self, ids: &str) -> Result<Vec<Vec<u8>>> {
        let lanes =
            sql!("select distinct lane from postbox_outbox [index primary] where id in {ids} and lane is not null");
        self.rows(lanes).await?.iter().map(|row| row.bytes(0).map(Vec::from)).collect()
    }

    /// Gives each of these keys a head, if all its rows are held.
    pub async fn promote_outgoing(&mut self, name: &str, lanes: &[Vec<u8>]) -> Result<()> {
        for lanes in lanes.chunks(PARTS) {
            let line =
                "from postbox_outbox o [index postbox_outbox_lanes] where o.outbox = ? and o.lane = l.lane and o.state";
            let first = sql!(
                "select case when coalesce((select o.id {line} = 'waiting' limit 1), (select o.id {line} = 'dead' limit 1))
                   is null then (select o.id {line} = 'held' order by [constant o.lane] o.id limit 1) end from (",
                name,
                name,
                name
            );
            let lanes = Sql::joined(lanes.iter().map(|lane| sql!("select ? as lane", &lane[..])), " union all ");
            let heads = self.ids(first.and(lanes).and(sql!(") l"))).await?;
            if !heads.is_empty() {
                let heads = list(heads);
                self.run(sql!(
                    "update [rows postbox_outbox id {heads}] set state = 'waiting', due_at = created_at
                     where id in {heads}"
                ))
                .await?;
            }
        }
        Ok(())
    }

    async fn hold(&mut self, ids: &str) -> Result<()> {
        let lane = lane("postbox_outbox");
        let hold = sql!(
            "update [rows postbox_outbox id {ids}] set state = 'held', lane = {lane} where id in {ids} and lane is null"
        );
        self.run(hold).await.map(drop)
    }
}

pub async fn step(pool: &Pool, step: &RelayStep) -> Result<Fetched> {
    let (mut session, settlement) = (pool.write(USUAL_LIMIT).await?, &step.settlement);
    let mut any_lane = session.lock_outbox(&step.outbox).await?;
    session.require_lease(&format!("relay {}", step.outbox), &step.sidecar).await?;
    any_lane |= !settlement.held.is_empty() || !settlement.failed.is_empty();
    settle(&mut session, step, any_lane).await?;
    let (rows, more) = match step.max_rows {
        0 => (Vec::new(), true),
        _ => fetch(&mut session, step, any_lane).await?,
    };
    // A row can be read before its commit is durable. This commit comes after it, and waits until both are.
    if let published = step.published
        && (published > 0 || !rows.is_empty())
    {
        let tally = sql!(
            "update postbox_outbox_tallies set writes = writes + 1, published = published + {published} where name = ?",
            &*step.outbox
        );
        session.run(tally).await?;
    }
    if !settlement.confirmed.is_empty() {
        failpoint::reach("before_delete").await;
    }
    session.commit().await.map(|()| Fetched { rows, more, bookmark: step.bookmark })
}

/// Repeating it changes nothing more.
async fn settle(session: &mut Session<'_>, step: &RelayStep, any_lane: bool) -> Result<()> {
    let (settlement, name) = (&step.settlement, step.outbox.as_str());
    let (confirmed, held) =
        (list(settlement.confirmed.iter().map(|(id, _)| *id)), list(settlement.held.iter().copied()));
    let mut lanes = if any_lane { session.outbox_lanes(&confirmed).await? } else { Vec::new() };
    for confirmed in settlement.confirmed.chunks(4000) {
        // After a failover or a restore, an id may belong to a new row.
        let (ids, message_ids) = (list(confirmed.iter().map(|(id, _)| *id)), confirmed.iter().map(|(_, id)| &**id));
        session
            .run(sql!("[delete postbox_outbox id {ids}] and [exact message_id] in ").and(names(message_ids)))
            .await?;
    }
    if !settlement.held.is_empty() {
        session.hold(&held).await?;
        lanes.extend(session.outbox_lanes(&held).await?);
    }
    for failures in settlement.failed.chunks(PARTS) {
        fail(session, name, failures).await?;
    }
    lanes.sort_unstable();
    lanes.dedup();
    session.promote_outgoing(name, &lanes).await
}

async fn fail(session: &mut Session<'_>, name: &str, failures: &[Failure]) -> Result<()> {
    let each = |value: fn(&Failure) -> Sql| {
        let whens = failures.iter().map(|failure @ Failure { id, .. }| sql!(" when {id} then ").and(value(failure)));
        sql!("case id").and(Sql::joined(whens, "")).and(sql!(" end"))
    };
    let (ids, lane) = (list(failures.iter().map(|failure| failure.id)), lane("postbox_outbox"));
    let update = sql!("update [rows postbox_outbox id {ids}] set lane = {lane}, state = ")
        .and(each(|failure| if failure.wait.is_some() { sql!("'waiting'") } else { sql!("'dead'") }))
        .and(sql!(", attempts = "))
        .and(each(|Failure { attempts, .. }| sql!("{attempts}")))
        .and(sql!(", due_at = [now] + "))
        .and(each(|failure| Sql { text: failure.wait.unwrap_or_default().as_millis().to_string(), ..Sql::default() }))
        .and(sql!(", error = "))
        .and(each(|failure| sql!("?", &*failure.error)));
    session.run(update.and(sql!(" where id in {ids}"))).await?;
    // A row that committed late may have become its key's head meanwhile.
    let others = session.ids(sql!(
        "select o.id from postbox_outbox f [index primary] [then join] postbox_outbox o [index postbox_outbox_lanes]
         on o.outbox = ? and o.lane = f.lane and o.state = 'waiting' where f.id in {ids} and o.id not in {ids}",
        name
    ));
    match &*others.await? {
        [] => Ok(()),
        others => {
            let others = list(others.iter().copied());
            session
                .run(sql!("update [rows postbox_outbox id {others}] set state = 'held' where id in {others}"))
                .await
                .map(drop)
        }
    }
}

/// Chooses rows until it has enough of them, or of their bytes. The first always fits.
struct Budget {
    ids: Vec<i64>,
    bytes: usize,
    max_rows: usize,
    max_bytes: usize,
}

impl Budget {
    fn is_spent(&self) -> bool {
        self.ids.len() >= self.max_rows || self.bytes >= self.max_bytes
    }

    /// The row begins with an id and a size.
    fn take(&mut self, row: &Row) -> Result<bool> {
        if self.is_spent() {
            return Ok(false);
        }
        self.ids.push(row.int(0)?);
        self.bytes += row.count(1)? as usize;
        Ok(true)
    }
}

/// Due rows with the start of their keys' lines, then ready ones. True: another call would find more.
async fn fetch(session: &mut Session<'_>, step: &RelayStep, any_lane: bool) -> Result<(Vec<Outgoing>, bool)> {
    let (name, known) = (step.outbox.as_str(), list(step.known.iter().copied()));
    let (max_rows, max_bytes) = (step.max_rows.div_ceil(2), step.max_bytes.div_ceil(2));
    let mut budget = Budget { ids: Vec::new(), bytes: 0, max_rows, max_bytes };
    // Most steps find none, and are spared the long list of known rows.
    if !session.ids(sql!("select id {DUE} limit 1", name)).await?.is_empty() {
        choose_due(session, step, &known, &mut budget).await?;
    }
    let (mut more, set_aside) = (budget.is_spent(), budget.ids.len());

    (budget.max_rows, budget.max_bytes) = (step.max_rows, step.max_bytes);
    let (limit, lane) = (step.max_rows - set_aside, lane("o"));
    let is_blocked = match any_lane {
        true => format!(
            "(select 1 from postbox_outbox a [index postbox_outbox_lanes]
              where a.outbox = o.outbox and a.lane = {lane} limit 1)"
        ),
        false => "0".into(),
    };
    let ready = session.rows(sql!(
        "select o.id, [outgoing bytes], {is_blocked} from postbox_outbox o [index postbox_outbox_due]
         where o.outbox = ? and o.state = 'ready' and o.id not in {known} order by o.due_at, o.id limit {limit}",
        name
    ));
    let (ready, mut blocked) = (ready.await?, Vec::new());
    more |= ready.len() == limit;
    for row in ready {
        if row.flag(2)? && !budget.is_spent() {
            blocked.push(row.int(0)?);
        } else if !budget.take(&row)? {
            more = true;
            break;
        }
    }
    if !blocked.is_empty() {
        session.hold(&list(blocked)).await?;
    }
    Ok((read(session, budget.ids).await?, more))
}

async fn choose_due(session: &mut Session<'_>, step: &RelayStep, known: &str, budget: &mut Budget) -> Result<()> {
    let (name, limit, in_hand) = (step.outbox.as_str(), budget.max_rows, HashSet::<_>::from_iter(&step.known));
    let heads = session.rows(sql!(
        "select id, [outgoing bytes], lane {DUE} and id not in {known} order by due_at, id limit {limit}",
        name
    ));
    for heads in heads.await?.chunks(PARTS / 4) {
        let (mut lines, followers) = (Vec::new(), step.max_per_key - 1);
        for (place, head) in heads.iter().enumerate() {
            if let Some(lane) = head.optional_bytes(2)? {
                lines.push(sql!(
                    "select * from (select id, [outgoing bytes], {place} as place
                     from postbox_outbox [index postbox_outbox_lanes] where outbox = ? and lane = ? and state = 'held'
                     order by id limit {followers}) f",
                    name,
                    lane
                ));
            }
        }
        let lines = match lines.is_empty() {
            true => Vec::new(),
            false => session.rows(Sql::joined(lines, " union all ").and(sql!(" order by place, id"))).await?,
        };
        let mut lines = lines.iter().peekable();
        for (place, head) in (0..).zip(heads) {
            budget.take(head)?;
            while let Some(follower) = lines.next_if(|row| row.int(2).is_ok_and(|of| of == place)) {
                if !in_hand.contains(&follower.int(0)?) {
                    budget.take(follower)?;
                }
            }
        }
        if budget.is_spent() {
            break;
        }
    }
    Ok(())
}

/// A key's head comes before its followers even if one of them, having committed late, has a lower id.
async fn read(session: &mut Session<'_>, ids: Vec<i64>) -> Result<Vec<Outgoing>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let ids = list(ids);
    let rows = session.rows(sql!(
        "select id, attempts, state = 'held', created_at, message_id, ordering_key, tenant, message_type, routing_key,
                correlation_id, headers, content_type, payload, payload_bytes
         from postbox_outbox [index primary] where id in {ids}"
    ));
    let mut messages = rows.await?.into_iter().map(|row| outgoing(&row)).collect::<Result<Vec<_>>>()?;
    messages.sort_by_key(|(follower, message)| (*follower, message.id));
    // An ORM may have written NULL or '' over the default, and SQLite takes bytes that are not text. The id that is
    // published is committed first.
    let is_unfit = |id: &str| id.is_empty() || id.contains(char::REPLACEMENT_CHARACTER);
    for (_, Outgoing { id, message_id, .. }) in messages.iter_mut().filter(|(_, row)| is_unfit(&row.message_id)) {
        if message_id.is_empty() {
            *message_id = uuid::Uuid::new_v4().to_string();
        }
        message_id.truncate(message_id.floor_char_boundary(255));
        session.run(sql!("update postbox_outbox set message_id = ? where id = {id}", &**message_id)).await?;
    }
    Ok(messages.into_iter().map(|(_, message)| message).collect())
}

fn outgoing(row: &Row) -> Result<(bool, Outgoing)> {
    let (payload, usual_type) = match row.optional_bytes(12)? {
        Some(text) => (text, "application/json"),
        None => (row.bytes(13)?, "application/octet-stream"),
    };
    let message = Outgoing {
        id: row.int(0)?,
        attempts: row.count(1)? as u32,
        payload: payload.into(),
        created_unix_seconds: row.count(3)? / 1000,
        message_id: row.text(4)?,
        ordering_key: row.given(5)?,
        tenant: row.given(6)?,
        message_type: row.given(7)?,
        routing_key: row.given(8)?,
        correlation_id: row.given(9)?,
        headers: row.given(10)?.filter(|headers| headers.trim() != "null"),
        content_type: row.given(11)?.unwrap_or_else(|| usual_type.into()),
    };
    Ok((row.flag(2)?, message))
}
