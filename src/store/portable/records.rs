//! Finding messages for an operator.

use super::{
    Portable, changes, diagnose, quarantine, register, search,
    sql::{Row, sql},
    story,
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

pub fn side(row: &Row, column: usize) -> Result<Side> {
    Ok(match row.bytes(column)? {
        b"inbox" => Side::Inbox,
        b"outbox" => Side::Outbox,
        _ => Side::Quarantine,
    })
}

#[async_trait]
impl Records for Portable {
    async fn status(&self) -> Result<Vec<Status>> {
        let sql = sql!(
            "select side, name, pending, waiting, dead, quarantined, held_keys, oldest_due_seconds, handled, paused,
                    `full`, served, active from postbox_status order by side, name"
        );
        let status = |row: &Row| {
            Ok(Status {
                side: side(row, 0)?,
                name: row.text(1)?,
                pending: row.count(2)?,
                waiting: row.count(3)?,
                dead: row.count(4)?,
                quarantined: row.count(5)?,
                held_keys: row.count(6)?,
                oldest_due_seconds: row.optional_real(7)?,
                handled: row.count(8)?,
                paused: row.flag(9)?,
                full: row.flag(10)?,
                served: row.flag(11)?,
                active: row.optional_text(12)?,
            })
        };
        self.read(sql, status).await
    }

    async fn names(&self) -> Result<Vec<(Side, String)>> {
        let sql =
            sql!("select 'inbox', name from postbox_inboxes union all select 'outbox', name from postbox_outboxes");
        self.read(sql, |row| Ok((side(row, 0)?, row.text(1)?))).await
    }

    async fn find(&self, side: Side, filter: &Filter, after: i64, limit: usize) -> Result<Vec<Entry>> {
        self.read(search::page(side, filter, after, limit), |row| search::entry(side, row)).await
    }

    async fn count(&self, side: Side, filter: &Filter) -> Result<(u64, i64)> {
        Ok(self
            .read(search::count(side, filter), |row| Ok((row.count(0)?, row.int(1)?)))
            .await?
            .pop()
            .unwrap_or_default())
    }

    async fn groups(&self) -> Result<Vec<Group>> {
        let group = |row: &Row| {
            let (name, reason, count) = (row.text(1)?, row.text(2)?, row.count(3)?);
            Ok(Group { side: side(row, 0)?, name, reason, count, last_at: row.optional_time(4)?.unwrap_or_default() })
        };
        self.read(search::groups(), group).await
    }

    async fn record(&self, entry: &Entry, max_payload_bytes: usize) -> Result<Option<Record>> {
        let record = async {
            let mut session = self.pool.read().await?;
            story::record(&mut session, entry, max_payload_bytes).await.inspect(|_| session.release())
        };
        self.pool.timed(USUAL_LIMIT, record).await
    }

    async fn audit(&self, message_id: Option<&str>, limit: usize) -> Result<Vec<Audit>> {
        let sql = sql!("select at, actor, role, action, side, name, message_id, tenant from postbox_audit")
            .and(
                message_id
                    .map(|id| sql!(" [index postbox_audit_message_id] where message_id = ?", id))
                    .unwrap_or_default(),
            )
            .and(sql!(" order by n desc limit {limit}"));
        let audit = |row: &Row| {
            Ok(Audit {
                at: row.optional_time(0)?.unwrap_or_default(),
                actor: row.text(1)?,
                role: row.text(2)?,
                action: row.text(3)?,
                side: side(row, 4)?,
                name: row.text(5)?,
                message_id: row.optional_text(6)?,
                tenant: row.optional_text(7)?,
            })
        };
        self.read(sql, audit).await
    }

    async fn apply(
        &self,
        action: Action,
        place: (Side, &str),
        ids: &[i64],
        states: &[&str],
        actor: &str,
    ) -> Result<u64> {
        self.pool.timed(USUAL_LIMIT, changes::apply(&self.pool, action, place, ids, states, actor)).await
    }

    async fn quarantined(&self, ids: &[i64], max_bytes: usize) -> Result<Vec<(i64, Incoming)>> {
        let whole = async {
            let mut session = self.pool.read().await?;
            quarantine::whole(&mut session, ids, max_bytes).await.inspect(|_| session.release())
        };
        self.pool.timed(USUAL_LIMIT, whole).await
    }

    async fn set_paused(&self, place: (Side, &str), paused: bool, actor: &str) -> Result<()> {
        self.pool.timed(USUAL_LIMIT, changes::set_paused(&self.pool, place, paused, actor)).await
    }

    async fn selectors_in_use(&self, inbox: &str) -> Result<Option<Selectors>> {
        let sql = sql!(
            "select i.selectors from postbox_inboxes i join postbox_tallies t on t.inbox_id = i.id
             where i.name = ? and t.accepted > 0",
            inbox
        );
        Ok(self.read(sql, |row| register::parse_selectors(row.bytes(0)?)).await?.pop())
    }

    async fn diagnose(&self, may_migrate: bool) -> Result<Vec<Finding>> {
        self.pool.timed(USUAL_LIMIT, diagnose::findings(&self.pool, may_migrate)).await
    }
}
