//! MySQL, MariaDB and SQLite. The application's verbs are in `migrations/mysql` and `migrations/sqlite`. The sidecar's
//! side is here, once for all three, in plain SQL.

mod changes;
mod diagnose;
mod intake;
mod keys;
mod leases;
mod mysql;
mod quarantine;
mod records;
mod register;
mod relay;
mod retention;
pub mod schema;
mod search;
mod session;
mod sql;
mod sqlite;
mod story;
mod sweep;

pub use sql::Dialect;

use super::{
    Batch, Bookmark, Committed, Fetched, Folded, Grant, Grants, InboxId, Register, Registration, RelayStep, Store,
    Swept,
    connections::{LEASE_LIMIT, PRUNE_LIMIT, USUAL_LIMIT, limit_for},
    records::{Records, Side, Status},
};
use crate::{
    config::{Endpoint, Inbox},
    error::{Error, Result},
    message::examined::Examined,
};
use async_trait::async_trait;
use session::Pool;
use sql::{Row, Sql, names, sql};
use std::time::Duration;

pub struct Portable {
    pool: Pool,
    lease_pool: Pool,
}

/// `None` if the refusal is another database's.
pub fn classify(refusal: &dyn sqlx::error::DatabaseError) -> Option<Error> {
    refusal.try_downcast_ref().map(mysql::classify).or_else(|| refusal.try_downcast_ref().map(sqlite::classify))
}

impl Portable {
    pub fn new(dialect: Dialect, endpoint: Endpoint, connections: usize) -> Self {
        Self { pool: Pool::new(dialect, endpoint.clone(), connections), lease_pool: Pool::new(dialect, endpoint, 1) }
    }

    /// One statement that only reads.
    async fn read<T>(&self, sql: Sql<'_>, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        let rows = self.pool.timed(USUAL_LIMIT, async {
            let mut session = self.pool.read().await?;
            let rows = session.rows(sql).await?;
            session.release();
            Ok(rows)
        });
        rows.await?.iter().map(read).collect()
    }
}

#[async_trait]
impl Store for Portable {
    async fn prepare(&self, migrate: bool) -> Result<Vec<&'static str>> {
        schema::prepare(&self.pool, migrate).await
    }

    async fn grant(&self, role: &str, grant: Grant) -> Result<()> {
        self.pool.timed(USUAL_LIMIT, schema::grant(&self.pool, role, grant)).await
    }

    async fn register_inbox(&self, inbox: &Inbox, what: Register<'_>) -> Result<Registration> {
        self.pool.timed(USUAL_LIMIT, register::inbox(&self.pool, inbox, what)).await
    }

    async fn register_outbox(&self, name: &str) -> Result<()> {
        self.pool.timed(USUAL_LIMIT, register::outbox(&self.pool, name)).await
    }

    async fn keep_leases(&self, sidecar: &str, wanted: &[String], renew: Option<Duration>) -> Result<Grants> {
        self.pool.connections.close_unused(session::Connection::close);
        self.lease_pool.timed(LEASE_LIMIT, leases::keep(&self.lease_pool, sidecar, wanted, renew)).await
    }

    async fn accept(&self, batch: Batch<'_>) -> Result<Committed> {
        let limit = limit_for(batch.messages.iter().map(Examined::size).sum());
        self.pool.timed(limit, intake::accept(&self.pool, &batch, limit)).await
    }

    async fn pending(&self, inbox: InboxId, limit: u64) -> Result<u64> {
        let sql = sql!(
            "select b.unfinished - case when b.unfinished * 2 < {limit} then 0 else (
               select count(*) from postbox_unfinished [index postbox_due]
               where inbox_id = {inbox} and state = 'dead') end
             from postbox_backlogs b where b.inbox_id = {inbox}"
        );
        Ok(self.read(sql, |row| row.count(0)).await?.pop().unwrap_or(0))
    }

    async fn sweep(&self, inboxes: &[InboxId]) -> Result<Vec<Swept>> {
        let (mut swept, mut failure) = (Vec::new(), None);
        for need in self.read(sweep::needs(inboxes), sweep::Need::read).await? {
            match self.pool.timed(USUAL_LIMIT, need.meet(&self.pool)).await {
                Ok(one) => swept.extend(one),
                // One inbox's lasting trouble must not keep the others from their turn.
                Err(error @ Error::NeedsOperator(_)) => failure = Some(error),
                Err(error) => return Err(error),
            }
        }
        failure.map_or(Ok(swept), Err)
    }

    async fn fold(&self, inboxes: &[InboxId], _thorough: bool) -> Result<Vec<Folded>> {
        let mut folded = Vec::new();
        for inbox in self.read(retention::unfolded(inboxes), |row| row.int(0)).await? {
            folded.push(self.pool.timed(USUAL_LIMIT, retention::fold(&self.pool, inbox as InboxId)).await?);
        }
        Ok(folded)
    }

    async fn prune(&self, inboxes: &[InboxId]) -> Result<bool> {
        self.pool.timed(PRUNE_LIMIT, retention::prune(&self.pool, inboxes)).await
    }

    async fn claimable(&self, wanted: &[String]) -> Result<Vec<String>> {
        let sql = sql!(
            "select i.name from postbox_inboxes i where not i.paused and coalesce(
               (select u.id from postbox_unfinished u [index postbox_due]
                where u.inbox_id = i.id and u.state = 'ready' limit 1),
               (select u.id from postbox_unfinished u [index postbox_due]
                where u.inbox_id = i.id and u.state = 'waiting' and u.due_at <= [now] limit 1)) > 0 and i.name in "
        );
        self.read(sql.and(names(wanted.iter().map(String::as_str))), |row| row.text(0)).await
    }

    async fn outboxes_due(&self, outboxes: &[(String, Bookmark)]) -> Result<Vec<String>> {
        self.read(relay::due(outboxes.iter().map(|(name, _)| name.as_str())), |row| row.text(0)).await
    }

    async fn relay(&self, step: &RelayStep) -> Result<Fetched> {
        self.pool.timed(USUAL_LIMIT, relay::step(&self.pool, step)).await
    }

    async fn sample(&self, inboxes: &[String], outboxes: &[String], unserved: bool) -> Result<Vec<Status>> {
        let is_wanted = |status: &Status| match status.side {
            Side::Inbox => inboxes.contains(&status.name),
            _ => outboxes.contains(&status.name) || unserved && !status.served,
        };
        Ok(self.status().await?.into_iter().filter(is_wanted).collect())
    }
}
