//! The lines of an inbox's keys. One rule moves them all: if the first row of a line is held, it becomes ready. That is
//! safe at any time, because a line's rows commit in order, under the intake lock.

use super::{
    register::IntakeLock,
    session::Session,
    sql::{list, sql},
};
use crate::error::Result;

/// A message's turn is its id times this, which leaves room for those that an operator puts back in line.
pub const TURNS_PER_ID: i64 = 1 << 20;
const RECHECK_AT_ONCE: usize = 5000;

/// Keys of different tenants are different keys. The length keeps ('ab', 'c') apart from ('a', 'bc').
pub fn lane(row: &str) -> String {
    let tenant = format!("coalesce({row}.tenant, '')");
    format!("[bytes length({tenant}) || ':' || {tenant} || nullif([bytes {row}.ordering_key], [bytes ''])]")
}

impl Session<'_> {
    /// `lanes` selects a column `lane`. Returns whether a message has become ready.
    pub async fn promote(&mut self, lock: &IntakeLock, lanes: &str) -> Result<bool> {
        let inbox = lock.inbox;
        // The search stays in the index, because InnoDB reads ahead and would fetch each of those rows. Without
        // `distinct`, it would be merged into the join, and run twice.
        let heads = self.ids(sql!(
            "select u.id from (
               select distinct (select h.id from postbox_unfinished h [index postbox_lanes]
                                where h.inbox_id = {inbox} and h.lane = l.lane
                                order by [constant h.lane] h.turn limit 1) as id
               from ({lanes}) l) f
             [then join] postbox_unfinished u [index primary] on u.id = f.id where u.state = 'held'"
        ));
        let heads = heads.await?;
        // One that is locked is being promoted by a worker, and may be claimed for long.
        let heads = self.lock_unfinished(heads, "state = 'held'").await?;
        let (any, heads) = (!heads.is_empty(), list(heads));
        if any {
            self.run(sql!(
                "update [rows postbox_unfinished id {heads}] set state = 'ready', due_at = [now] where id in {heads}"
            ))
            .await?;
        }
        Ok(any)
    }

    /// Those of the ids that meet the condition, and that no claim has locked.
    pub async fn lock_unfinished(&mut self, ids: Vec<i64>, condition: &str) -> Result<Vec<i64>> {
        if ids.is_empty() {
            return Ok(ids);
        }
        let ids = list(ids);
        self.ids(sql!(
            "select id from [rows postbox_unfinished id {ids}] where id in {ids}
             and {condition} [try postbox_unfinished]"
        ))
        .await
    }

    /// Call it before these rows leave their lines.
    pub async fn vacate(&mut self, ids: &str) -> Result<()> {
        let marks = sql!(
            "insert into postbox_vacated (inbox_id, lane) select distinct inbox_id, lane
             from postbox_unfinished [index primary] where id in {ids} and lane is not null"
        );
        self.run(marks).await.map(drop)
    }

    /// Passes on the keys whose first message has gone. Returns whether a message has become ready.
    pub async fn recheck_keys(&mut self, lock: &IntakeLock) -> Result<bool> {
        let inbox = lock.inbox;
        let marks = self.ids(sql!(
            "select n from postbox_vacated [index postbox_vacated_order] where inbox_id = {inbox}
             limit {RECHECK_AT_ONCE}"
        ));
        let marks = marks.await?;
        if marks.is_empty() {
            return Ok(false);
        }
        let marks = list(marks);
        let marks = list(
            self.ids(sql!("select n from [rows postbox_vacated n {marks}] where n in {marks} [try postbox_vacated]"))
                .await?,
        );
        let lanes = format!("select distinct lane from postbox_vacated [index primary] where n in {marks}");
        let promoted = self.promote(lock, &lanes).await?;
        self.run(sql!("[delete postbox_vacated n {marks}]")).await.map(|_| promoted)
    }
}
