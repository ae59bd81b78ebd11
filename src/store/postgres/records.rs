//! Finding and changing messages for an operator. Rows travel as JSON, straight into the seam's types.

use super::{
    Postgres, diagnose,
    pool::{literal, only, query},
};
use crate::{
    error::Result,
    message::Incoming,
    store::{
        connections::USUAL_LIMIT,
        records::{Action, Audit, Entry, Filter, Finding, Group, Record, Records, Side, Status},
        selectors::Selectors,
    },
};
use async_trait::async_trait;
use serde::de::DeserializeOwned;
use sqlx::{AssertSqlSafe, Row, postgres::PgRow, types::Json};

/// Statistics on these tables are usually stale, so plans are kept to the indexes.
const BY_INDEX: &str =
    "set local enable_seqscan = off; set local enable_hashjoin = off; set local enable_mergejoin = off";

/// Errors that differ only in their numbers, or after their first line, form one group.
fn group_of(error: &str) -> String {
    format!("translate(left(split_part({error}, E'\\n', 1), 160), '0123456789', '##########')")
}

/// The entries of one side, with the columns of [`Entry`].
fn source(side: Side, filter: &Filter) -> String {
    let shared = "id, message_id, tenant, ordering_key, message_type, reason";
    let view = if filter.states.is_empty() { "inbox_messages" } else { "unfinished_messages" };
    match side {
        Side::Inbox => format!(
            "select {shared}, inbox as name, state, source, revision, attempts, due_at, received_at as created_at
             from postbox.{view}"
        ),
        Side::Outbox => {
            format!(
                "select {shared}, outbox as name, state, attempts, created_at,
                            case when state = 'waiting' then due_at end as due_at
                     from (select *, error as reason from postbox.outbox) o"
            )
        }
        Side::Quarantine => format!(
            "select {shared}, inbox as name, 'quarantined' as state, source, revision, detail, copies,
                    null::timestamptz as due_at, received_at as created_at from postbox.quarantined_messages"
        ),
    }
}

/// Parameters that are null fold away, because an unnamed statement is planned with its values.
fn matching(side: Side, filter: &Filter) -> String {
    let (group, words) = match side {
        Side::Quarantine => ("reason".into(), "reason || ' ' || detail"),
        _ => (group_of("reason"), "reason"),
    };
    format!(
        "from ({}) e
         where (cardinality($1) = 0 or state = any ($1)) and ($2 is null or id = $2) and ($3 is null or name = $3)
           and ($4 is null or message_id = $4) and ($5 is null or tenant = $5) and ($6 is null or ordering_key = $6)
           and ($7 is null or strpos(lower({words}), lower($7)) > 0) and ($8 is null or {group} = $8)
           and ($9 is null or created_at < now() - make_interval(secs => $9))
           and ($10 is null or created_at > now() - make_interval(secs => $10))",
        source(side, filter)
    )
}

fn decode<T: DeserializeOwned>(rows: &[PgRow]) -> Result<Vec<T>> {
    rows.iter().map(|row| Ok(row.try_get::<Json<T>, _>(0)?.0)).collect()
}

impl Postgres {
    pub(super) async fn status_where(&self, condition: &str) -> Result<Vec<Status>> {
        let sql = format!("{BY_INDEX}; select to_json(s) from postbox.status s where {condition} order by side, name");
        decode(&self.pool.script(USUAL_LIMIT, &sql).await?)
    }

    async fn filtered(&self, settings: &str, sql: String, filter: &Filter) -> Result<Vec<PgRow>> {
        let call = (sqlx::query(AssertSqlSafe(sql)).bind(filter.states).bind(filter.id).bind(&filter.name))
            .bind(&filter.message_id)
            .bind(&filter.tenant)
            .bind(&filter.key)
            .bind(&filter.reason)
            .bind(&filter.group)
            .bind(filter.older_than_seconds)
            .bind(filter.newer_than_seconds);
        self.pool.fetch(settings, call).await
    }
}

#[async_trait]
impl Records for Postgres {
    async fn status(&self) -> Result<Vec<Status>> {
        self.status_where("true").await
    }

    async fn names(&self) -> Result<Vec<(Side, String)>> {
        let sql = "select json_build_array('inbox', name) from postbox.inboxes
                   union all select json_build_array('outbox', name) from postbox.outboxes";
        decode(&self.pool.script(USUAL_LIMIT, sql).await?)
    }

    async fn find(&self, side: Side, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>> {
        // A walk in order of id reads each row once over all pages. A search by id must not be planned as one.
        let (settings, fence) = match filter.message_id.is_some() || filter.id.is_some() {
            true if side == Side::Outbox => (String::new(), "offset 0"),
            true => (BY_INDEX.into(), "offset 0"),
            false => (format!("{BY_INDEX}; set local enable_sort = off"), ""),
        };
        let sql = format!(
            "select to_jsonb(p) || case when due_at <= now() then '{{\"state\": \"ready\"}}' else '{{}}' end::jsonb
             from (
               select '{}' as side, *, date_part('epoch', now() - created_at) as age_seconds
               from (select * {} {fence}) m where id > {after} order by id limit {limit}) p",
            side.name(),
            matching(side, filter)
        );
        decode(&self.filtered(&settings, sql, filter).await?)
    }

    async fn count(&self, side: Side, filter: &Filter) -> Result<(u64, i64)> {
        let sql = format!("select count(*), coalesce(max(id), 0) {}", matching(side, filter));
        let rows = self.filtered(BY_INDEX, sql, filter).await?;
        Ok((only(&rows)?.try_get::<i64, _>(0)? as u64, only(&rows)?.try_get(1)?))
    }

    async fn groups(&self) -> Result<Vec<Group>> {
        let group = group_of("error");
        let sql = format!(
            "set local enable_seqscan = off; set local work_mem = '64MB';
             select to_json(g) from (
               select 'inbox' as side, (select i.name from postbox.inboxes i where i.id = inbox_id), {group} as reason,
                      sum(count) as count, max(last_at) as last_at
               from (select inbox_id, error, count(*), max(due_at) as last_at from postbox.unfinished
                     where state = 'dead' group by 1, 2) d group by inbox_id, 3
               union all
               select 'outbox', outbox, {group}, sum(count), max(last_at)
               from (select outbox, error, count(*), max(due_at) as last_at from postbox.outbox
                     where state = 'dead' group by 1, 2) d group by 2, 3
               union all
               select 'quarantine', (select i.name from postbox.inboxes i where i.id = inbox_id), reason, count(*),
                      max(received_at)
               from postbox.quarantine group by inbox_id, reason
               order by count desc, name, reason limit 200) g"
        );
        decode(&self.pool.script(USUAL_LIMIT, &sql).await?)
    }

    async fn record(&self, entry: &Entry, max_payload_bytes: usize) -> Result<Option<Record>> {
        let call = query(match entry.side {
            Side::Inbox => include_str!("record_inbox.sql"),
            Side::Outbox => include_str!("record_outbox.sql"),
            Side::Quarantine => include_str!("record_quarantine.sql"),
        });
        let settings = format!("{BY_INDEX}; set local enable_sort = off");
        let rows = self.pool.fetch(&settings, call.bind(entry.id).bind(max_payload_bytes as i32)).await?;
        let Some((row, record)) = rows.first().zip(decode::<Record>(&rows)?.pop()) else { return Ok(None) };
        Ok(Some(Record {
            body: row.try_get::<Option<_>, _>(1)?.unwrap_or_default(),
            raw_properties: row.try_get(2)?,
            ..record
        }))
    }

    async fn audit(&self, message_id: Option<&str>, limit: usize) -> Result<Vec<Audit>> {
        let call = query(
            "select to_json(a) from postbox.audit a where $1 is null or message_id = $1 order by n desc limit $2",
        );
        decode(&self.pool.fetch("set local enable_seqscan = off", call.bind(message_id).bind(limit as i64)).await?)
    }

    async fn apply(
        &self,
        action: Action,
        place: (Side, &str),
        ids: &[i64],
        states: &[&str],
        actor: &str,
    ) -> Result<u64> {
        let call = query(match (action, place.0) {
            (Action::Retry, Side::Inbox) => {
                "select postbox.retry_incoming(id, $2, $4) from postbox.inboxes where name = $1"
            }
            (Action::Discard, Side::Inbox) => {
                "select postbox.discard_incoming(id, $2, $3, $4) from postbox.inboxes where name = $1"
            }
            (Action::Retry, Side::Outbox) => "select postbox.retry_outgoing($1, $2, $4)",
            (Action::Discard, Side::Outbox) => "select postbox.discard_outgoing($1, $2, $3, $4)",
            (Action::Retry, Side::Quarantine) => return Ok(0),
            (Action::Discard, Side::Quarantine) => {
                "with gone as (delete from postbox.quarantine where id = any ($2)
                               returning message_id, tenant, format('quarantine:%s, %s: %s', id, reason, detail)),
                 recorded as (insert into postbox.audit (actor, action, side, name, message_id, tenant, detail)
                              select $4, 'discard', 'quarantine', $1, * from gone)
                 select count(*)::int from gone"
            }
        });
        let rows = self.pool.fetch("", call.bind(place.1).bind(ids).bind(states).bind(actor)).await?;
        Ok(only(&rows)?.try_get::<i32, _>(0)? as u64)
    }

    async fn quarantined(&self, ids: &[i64], max_bytes: usize) -> Result<Vec<(i64, Incoming)>> {
        let call = query(
            "select id, exchange, routing_key, raw_properties, payload from (
               select *, sum(octet_length(payload)) over (order by id) - octet_length(payload) as before
               from postbox.quarantine where id = any ($1)) q
             where before < $2 order by id",
        );
        let read = |row: &PgRow| {
            let part = |column: usize| row.try_get::<Vec<u8>, _>(column).map(Into::into);
            Ok((
                row.try_get(0)?,
                Incoming { exchange: part(1)?, routing_key: part(2)?, properties: part(3)?, payload: part(4)? },
            ))
        };
        self.pool.fetch(BY_INDEX, call.bind(ids).bind(max_bytes as i64)).await?.iter().map(read).collect()
    }

    async fn set_paused(&self, (side, name): (Side, &str), paused: bool, actor: &str) -> Result<()> {
        let (side, action) = (side.name(), if paused { "pause" } else { "resume" });
        let sql = format!(
            "with changed as (update postbox.{side}es set paused = $2 where name = $1 and paused <> $2 returning name),
             recorded as (insert into postbox.audit (actor, action, side, name)
                          select $3, '{action}', '{side}', name from changed)
             select pg_notify('postbox', name) from changed where not $2 and '{side}' = 'inbox'"
        );
        self.pool.fetch("", sqlx::query(AssertSqlSafe(sql)).bind(name).bind(paused).bind(actor)).await.map(drop)
    }

    async fn selectors_in_use(&self, inbox: &str) -> Result<Option<Selectors>> {
        let sql = format!(
            "select i.selectors from postbox.inboxes i join postbox.backlogs b on b.inbox_id = i.id
             where i.name = {} and b.accepted > 0",
            literal(inbox)
        );
        Ok(decode(&self.pool.script(USUAL_LIMIT, &sql).await?)?.pop())
    }

    async fn diagnose(&self, may_migrate: bool) -> Result<Vec<Finding>> {
        self.pool.timed(USUAL_LIMIT, diagnose::findings(&self.pool, may_migrate)).await
    }
}
