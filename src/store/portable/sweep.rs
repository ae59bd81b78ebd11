//! Counts abandoned attempts, and passes on keys. One read finds the inboxes that need either.

use super::{
    session::{Pool, Session},
    sql::{Row, Sql, list, sql},
};
use crate::{
    error::Result,
    store::{InboxId, Swept, connections::USUAL_LIMIT},
};

const AT_ONCE: usize = 2000;
const ABANDONED: &str = "rolled back without a call to fail";
const UNSETTLED: &str = "its claim was committed without postbox_complete, so its changes may have been committed too: \
                         look at them before a retry";

/// With on_dead = "continue". A worker gets a moment to defer a message that the sweep has just declared dead.
/// A dead row's time is negated when it lets go of its key, so that the index keeps it out of this search.
const HOLDS_KEY: &str =
    "u.state = 'dead' and u.lane is not null and (not u.swept or u.due_at < [now] - 1000) and u.due_at > 0";
const CLAIMED: &str = "u.state = 'claimed'";
const OVERDUE: &str = "u.state = 'taken' and u.due_at <= [now]";

pub struct Need {
    inbox: InboxId,
    overdue: bool,
    unsettled: bool,
    dead_keys: bool,
    vacated: bool,
    retry_due: bool,
}

pub fn needs(inboxes: &[InboxId]) -> Sql<'static> {
    let any = |condition: &str| {
        format!(
            "(select 1 from postbox_unfinished u [index postbox_due] where u.inbox_id = i.id and {condition} limit 1)"
        )
    };
    let [overdue, unsettled, dead_keys, retry_due] =
        [OVERDUE, CLAIMED, HOLDS_KEY, "u.state = 'waiting' and u.due_at <= [now]"].map(any);
    let inboxes = list(inboxes.iter().map(|id| i64::from(*id)));
    sql!(
        "select i.id, {overdue}, {unsettled},
                case when not i.dead_holds_key and instr(i.selectors, '\"ordering_key\":[]') = 0 then {dead_keys} end,
                (select 1 from postbox_vacated v [index postbox_vacated_order] where v.inbox_id = i.id limit 1),
                case when not i.paused then {retry_due} end
         from postbox_inboxes i where i.id in {inboxes}"
    )
}

impl Need {
    pub fn read(row: &Row) -> Result<Self> {
        let [overdue, unsettled, dead_keys, vacated, retry_due] = [1, 2, 3, 4, 5].map(|column| row.flag(column));
        let (overdue, unsettled, dead_keys, vacated) = (overdue?, unsettled?, dead_keys?, vacated?);
        Ok(Self { inbox: row.int(0)? as InboxId, overdue, unsettled, dead_keys, vacated, retry_due: retry_due? })
    }

    pub async fn meet(self, pool: &Pool) -> Result<Option<Swept>> {
        let mut swept = Swept { inbox: self.inbox, changed: self.dead_keys || self.vacated, wake: self.retry_due };
        if self.overdue || self.unsettled || swept.changed {
            let mut session = pool.write(USUAL_LIMIT).await?;
            let lock = if swept.changed { Some(session.lock_intake_of(self.inbox).await?) } else { None };
            if self.overdue {
                swept.changed |= self.count_attempts(&mut session, OVERDUE, None).await?;
            }
            if self.unsettled {
                swept.changed |= self.count_attempts(&mut session, CLAIMED, Some(UNSETTLED)).await?;
            }
            if self.dead_keys {
                let ids = list(self.lock(&mut session, HOLDS_KEY).await?);
                session.vacate(&ids).await?;
                session
                    .run(sql!(
                        "update [rows postbox_unfinished id {ids}]
                         set lane = null, swept = 0, ticket = null, due_at = -due_at where id in {ids}"
                    ))
                    .await?;
            }
            if let Some(lock) = lock {
                swept.wake |= session.recheck_keys(&lock).await?;
            }
            session.commit().await?;
        }
        Ok(Some(swept).filter(|swept| swept.changed || swept.wake))
    }

    /// The search takes no locks, so it never meets a claim's.
    async fn lock(&self, session: &mut Session<'_>, condition: &str) -> Result<Vec<i64>> {
        let inbox = self.inbox;
        let found = sql!(
            "select u.id from postbox_unfinished u [index postbox_due] where u.inbox_id = {inbox} and {condition}
             limit 100000"
        );
        let mut locked = Vec::new();
        for ids in session.ids(found).await?.chunks(AT_ONCE) {
            if locked.len() < AT_ONCE {
                locked.extend(session.lock_unfinished(ids.into(), &condition.replace("u.", "")).await?);
            }
        }
        Ok(locked)
    }

    /// With a `fatal` error the messages are dead at once. Returns whether there were any.
    async fn count_attempts(&self, session: &mut Session<'_>, condition: &str, fatal: Option<&str>) -> Result<bool> {
        let ids = self.lock(session, condition).await?;
        if ids.is_empty() {
            return Ok(false);
        }
        let (inbox, ids) = (self.inbox, list(ids));
        let these = format!("postbox_unfinished [index primary] where id in {ids}");
        let max_attempts = match fatal {
            Some(_) => 0,
            None => session.row(sql!("select max_attempts from postbox_inboxes where id = {inbox}")).await?.int(0)?,
        };
        let (outcome, is_fatal) = (if fatal.is_some() { "rejected" } else { "abandoned" }, u8::from(fatal.is_some()));
        // MySQL assigns from left to right, so `attempts` and `swept` come last.
        let tried = "attempts + 1 - swept";
        let is_dead = format!("{tried} >= {max_attempts}");
        for step in [
            sql!("replace into postbox_attempts select id, takes, [now], {tried}, '{outcome}', ? from {these}", fatal),
            sql!(
                "insert into postbox_outcomes (inbox_id, at, outcome, id)
                 select inbox_id, [now], case when {is_dead} then 'dead' else 'retried' end, id from {these}"
            ),
            sql!(
                "update [rows postbox_unfinished id {ids}]
                 set state = case when {is_dead} then 'dead' else 'waiting' end,
                     error = case when {is_dead} then ? end,
                     due_at = [now] + case when {is_dead} then 0 else (
                       select s.wait_ms from postbox_schedule s where s.inbox_id = {inbox} and s.attempt <= {tried}
                       order by s.attempt desc limit 1) end,
                     ticket = case when {is_fatal} = 0 then ticket end, attempts = {tried}, swept = 1 - {is_fatal}
                 where id in {ids}",
                fatal.unwrap_or(ABANDONED)
            ),
        ] {
            session.run(step).await?;
        }
        Ok(true)
    }
}
