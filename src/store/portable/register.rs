//! Registering inboxes and outboxes, and the locks that their writers take.

use super::{
    changes::record_action,
    session::{Pool, Session},
    sql::{Dialect, sql},
};
use crate::{
    config::Inbox,
    error::{Error, Result},
    store::{
        Batching, InboxId, Register, Registration,
        connections::USUAL_LIMIT,
        records::Side,
        selectors::{self, Selectors},
    },
};

/// Batches take turns under the intake lock. On SQLite the application waits for each, too.
const BATCHING: Batching = Batching { messages: 1000, at_once: 1 };

/// An inbox's row of tallies, locked. Whoever adds to an inbox's lines of keys, or reorders them, has it.
pub struct IntakeLock {
    pub inbox: InboxId,
    pub look_first: i64,
    used: bool,
}

impl Session<'_> {
    /// By name, because after a restore an id may be another inbox's.
    pub async fn lock_intake(&mut self, name: &str) -> Result<Option<IntakeLock>> {
        match self.ids(sql!("select id from postbox_inboxes where name = ?", name)).await?.pop() {
            Some(id) => self.lock_intake_of(id as InboxId).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn lock_intake_of(&mut self, inbox: InboxId) -> Result<IntakeLock> {
        let row = sql!("select look_first, accepted from postbox_tallies where inbox_id = {inbox} [for update]");
        let row = self.row(row).await?;
        Ok(IntakeLock { inbox, look_first: row.int(0)?, used: row.flag(1)? })
    }

    /// For rare work that has no row of its own to lock.
    pub async fn lock_names(&mut self) -> Result<()> {
        self.row(sql!("select version from postbox_migrations where version = 1 [for update]")).await.map(drop)
    }

    /// An application's ANALYZE while these tables were nearly empty would make SQLite scan them from then on.
    async fn forget_statistics(&mut self) -> Result<()> {
        if self.dialect() == Dialect::Sqlite
            && !self.ids(sql!("select 1 from sqlite_schema where name = 'sqlite_stat1'")).await?.is_empty()
        {
            self.run(sql!("delete from sqlite_stat1 where tbl glob 'postbox_*'")).await?;
        }
        Ok(())
    }

    /// SQLite's RAISE takes only fixed text, so the trigger that lists the known names is written anew with each.
    async fn list_known(&mut self, side: Side) -> Result<()> {
        if self.dialect() != Dialect::Sqlite {
            return Ok(());
        }
        let event =
            if side == Side::Inbox { "instead of insert on postbox_next" } else { "before insert on postbox_outbox" };
        let side = side.name();
        let known = sql!(
            "select quote('no such {side}; known {side}es: ' || group_concat(name, ', ' order by name))
                          from postbox_{side}es"
        );
        let message = self.row(known).await?.text(0)?;
        self.script(format!(
            "drop trigger postbox_known_{side};
             create trigger postbox_known_{side} {event}
             when not exists (select 1 from postbox_{side}es where name = new.{side})
             begin select raise(abort, {message}); end"
        ))
        .await
    }
}

pub fn parse_selectors(stored: &[u8]) -> Result<Selectors> {
    serde_json::from_slice(stored).map_err(|error| Error::NeedsOperator(format!("the stored selectors: {error}")))
}

pub async fn inbox(pool: &Pool, inbox: &Inbox, what: Register<'_>) -> Result<Registration> {
    let (mut session, name) = (pool.write(USUAL_LIMIT).await?, inbox.name.as_str());
    let lock = match session.lock_intake(name).await? {
        Some(lock) => lock,
        None => add_inbox(&mut session, name).await?,
    };
    let id = lock.inbox;
    session.forget_statistics().await?;
    session.run(sql!("update postbox_tallies set writes = writes + 1 where inbox_id = {id}")).await?;
    let row = session.row(sql!("select selectors, selectors_version from postbox_inboxes where id = {id}")).await?;
    let (stored, version) = (parse_selectors(row.bytes(0)?)?, row.int(1)? as i32);
    let mut registration = Registration {
        id,
        selectors_version: version,
        max_event_bytes: session.room(),
        batching: BATCHING,
        refusal: None,
    };

    let confirmed_by = if let Register::Confirmed { actor } = what { Some(actor) } else { None };
    match selectors::renew(&stored, version, inbox, confirmed_by.is_some() || !lock.used) {
        Err(refusal) => registration.refusal = Some(refusal),
        Ok((selectors, version)) => {
            registration.selectors_version = version;
            if selectors != stored {
                let json = serde_json::json!(selectors).to_string();
                let update = sql!(
                    "update postbox_inboxes set selectors = ?, selectors_version = {version} where id = {id}",
                    &*json
                );
                session.run(update).await?;
                if let Some(actor) = confirmed_by {
                    record_action(&mut session, actor, "confirm", (Side::Inbox, name), sql!("null, null, null"))
                        .await?;
                }
            }
            if what == Register::Policy || stored.is_empty() {
                store_policy(&mut session, id, inbox).await?;
            }
        }
    }
    session.commit().await.map(|()| registration)
}

async fn add_inbox(session: &mut Session<'_>, name: &str) -> Result<IntakeLock> {
    session.lock_names().await?;
    if let Some(lock) = session.lock_intake(name).await? {
        return Ok(lock);
    }
    session.run(sql!("insert into postbox_inboxes (name, selectors) values (?, '{{}}')", name)).await?;
    let id = session.row(sql!("select id from postbox_inboxes where name = ?", name)).await?.int(0)?;
    session.run(sql!("insert into postbox_tallies (inbox_id) values ({id})")).await?;
    session.list_known(Side::Inbox).await?;
    session.lock_intake_of(id as InboxId).await
}

/// Writes only what has changed: under SERIALIZABLE a worker's report holds a lock on these rows.
async fn store_policy(session: &mut Session<'_>, id: InboxId, inbox: &Inbox) -> Result<()> {
    let policy = [
        ("max_attempts", inbox.retry.max_attempts.into()),
        ("dead_holds_key", inbox.dead_holds_key.into()),
        ("claim_timeout_ms", inbox.claim_timeout.as_millis()),
        ("keep_payloads_ms", inbox.keep_payloads.as_millis()),
        ("keep_ids_ms", inbox.keep_ids.as_millis()),
        ("max_pending", inbox.max_pending.into()),
    ];
    let policy = policy.map(|(column, value)| format!("{column} = {value}"));
    let (same, set) = (policy.join(" and "), policy.join(", "));
    if session.ids(sql!("select id from postbox_inboxes where id = {id} and {same}")).await?.is_empty() {
        session.run(sql!("update postbox_inboxes set {set} where id = {id}")).await?;
    }
    let waits: Vec<_> = inbox.retry.waits().map(|wait| wait.as_millis() as i64).collect();
    if waits != session.ids(sql!("select wait_ms from postbox_schedule where inbox_id = {id} order by attempt")).await?
    {
        session.run(sql!("delete from postbox_schedule where inbox_id = {id}")).await?;
        let rows = (1..).zip(waits).map(|(attempt, wait)| sql!("({id}, {attempt}, {wait})"));
        session.insert("postbox_schedule", rows.collect()).await?;
    }
    Ok(())
}

pub async fn outbox(pool: &Pool, name: &str) -> Result<()> {
    let mut session = pool.write(USUAL_LIMIT).await?;
    session.lock_names().await?;
    if session.ids(sql!("select 1 from postbox_outboxes where name = ?", name)).await?.is_empty() {
        session.run(sql!("insert into postbox_outboxes values (?)", name)).await?;
        session.run(sql!("insert into postbox_outbox_tallies (name) values (?)", name)).await?;
        session.list_known(Side::Outbox).await?;
    }
    session.commit().await
}
