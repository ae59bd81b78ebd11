//! PostgreSQL. The work is done by the functions in `migrations/postgres`; this calls them.

mod diagnose;
mod intake;
mod pool;
mod records;
mod relay;
pub mod schema;

pub use pool::classify;

use super::{
    Batch, Bookmark, Committed, Fetched, Folded, Grant, Grants, InboxId, Register, Registration, RelayStep, Store,
    Swept,
    connections::{LEASE_LIMIT, PRUNE_LIMIT, USUAL_LIMIT},
    records::Status,
};
use crate::{
    config::{Endpoint, Inbox},
    error::Result,
};
use async_trait::async_trait;
use pool::{Pool, array, literal, only};
use sqlx::{Row, postgres::PgRow};
use std::time::Duration;

pub struct Postgres {
    pool: Pool,
    lease_pool: Pool,
    relays: relay::Relays,
}

impl Postgres {
    pub fn new(endpoint: Endpoint, connections: usize) -> Self {
        Self {
            pool: Pool::new(endpoint.clone(), connections),
            lease_pool: Pool::new(endpoint, 1),
            relays: Default::default(),
        }
    }

    async fn rows<T>(&self, sql: String, read: impl Fn(&PgRow) -> sqlx::Result<T>) -> Result<Vec<T>> {
        Ok(self.pool.script(USUAL_LIMIT, &sql).await?.iter().map(read).collect::<sqlx::Result<_>>()?)
    }
}

#[async_trait]
impl Store for Postgres {
    async fn prepare(&self, migrate: bool) -> Result<Vec<&'static str>> {
        schema::prepare(&self.pool, migrate).await
    }

    async fn grant(&self, role: &str, grant: Grant) -> Result<()> {
        schema::grant(&self.pool, role, grant).await
    }

    async fn register_inbox(&self, inbox: &Inbox, what: Register<'_>) -> Result<Registration> {
        intake::register(&self.pool, inbox, what).await
    }

    async fn register_outbox(&self, name: &str) -> Result<()> {
        let insert =
            |table| format!("insert into postbox.{table} (name) values ({}) on conflict do nothing", literal(name));
        self.pool.script(USUAL_LIMIT, &["outboxes", "outbox_tallies"].map(insert).join(";")).await.map(drop)
    }

    async fn keep_leases(&self, sidecar: &str, wanted: &[String], renew: Option<Duration>) -> Result<Grants> {
        self.pool.close_unused(sqlx::Connection::close);
        let (me, host, wanted) = (literal(sidecar), literal(crate::host_name()), array(wanted, "text"));
        let renew = renew.map_or_else(|| "null".into(), |term| term.as_secs_f64().to_string());
        let sql = format!("select * from postbox.keep_leases({me}, {host}, {wanted}, {renew})");
        let rows = self.lease_pool.script(LEASE_LIMIT, &sql).await?;
        let (held, paused): (Vec<String>, Vec<String>) = (only(&rows)?.try_get(0)?, only(&rows)?.try_get(1)?);
        Ok(Grants { held: held.into_iter().collect(), paused: paused.into_iter().collect() })
    }

    async fn accept(&self, batch: Batch<'_>) -> Result<Committed> {
        intake::accept(&self.pool, batch).await
    }

    async fn pending(&self, inbox: InboxId, limit: u64) -> Result<u64> {
        let sql = format!(
            "set local enable_seqscan = off;
             select greatest(0, b.unfinished - case when b.unfinished < {limit} / 2 then 0 else (
               select count(*) from postbox.unfinished u
               where u.inbox_id = b.inbox_id and u.state = 'dead') end)::bigint
             from postbox.backlogs b where b.inbox_id = {inbox}"
        );
        Ok(only(&self.pool.script(USUAL_LIMIT, &sql).await?)?.try_get::<i64, _>(0)? as u64)
    }

    async fn sweep(&self, inboxes: &[InboxId]) -> Result<Vec<Swept>> {
        let read = |row: &PgRow| Ok(Swept { inbox: row.try_get(0)?, changed: row.try_get(1)?, wake: row.try_get(2)? });
        self.rows(format!("select * from postbox.sweep({})", array(inboxes, "int")), read).await
    }

    async fn fold(&self, inboxes: &[InboxId], thorough: bool) -> Result<Vec<Folded>> {
        let read = |row: &PgRow| {
            let count = |column: usize| row.try_get::<i64, _>(column).map(|count| count as u64);
            Ok(Folded {
                inbox: row.try_get(0)?,
                done: count(1)?,
                retried: count(2)?,
                dead: count(3)?,
                more: row.try_get(4)?,
            })
        };
        self.rows(format!("select * from postbox.fold({}, {thorough})", array(inboxes, "int")), read).await
    }

    async fn prune(&self, inboxes: &[InboxId]) -> Result<bool> {
        let rows = self.pool.script(PRUNE_LIMIT, &format!("select postbox.prune({})", array(inboxes, "int"))).await?;
        Ok(only(&rows)?.try_get(0)?)
    }

    async fn claimable(&self, names: &[String]) -> Result<Vec<String>> {
        self.rows(format!("select postbox.claimable({})", array(names, "text")), |row| row.try_get(0)).await
    }

    async fn outboxes_due(&self, outboxes: &[(String, Bookmark)]) -> Result<Vec<String>> {
        self.relays.due(&self.pool, outboxes).await
    }

    async fn relay(&self, step: &RelayStep) -> Result<Fetched> {
        self.relays.step(&self.pool, step).await
    }

    async fn sample(&self, inboxes: &[String], outboxes: &[String], unserved: bool) -> Result<Vec<Status>> {
        let (inboxes, outboxes) = (array(inboxes, "text"), array(outboxes, "text"));
        self.status_where(&format!(
            "side = 'inbox' and name = any ({inboxes})
             or side = 'outbox' and (name = any ({outboxes}) or {unserved} and not served)"
        ))
        .await
    }
}
