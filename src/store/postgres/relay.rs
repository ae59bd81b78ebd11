//! Reading and settling an outbox.
//!
//! Ids do not commit in order, so rows are selected by state. A bookmark only skips ids and due times at which no row
//! can appear any more, which keeps a read cheap when the front of an index is millions of deleted rows.

use super::pool::{Pool, Transaction, array, literal, only, query};
use crate::{
    error::Result,
    failpoint,
    message::Outgoing,
    store::{Bookmark, Fetched, RelayStep, connections::USUAL_LIMIT},
};
use futures_util::TryStreamExt;
use sqlx::{Row, postgres::PgRow};
use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

const LOOK_AT_WRITERS_EVERY: Duration = Duration::from_millis(100);
/// In case someone has changed rows by hand.
const START_OVER_EVERY: Duration = Duration::from_secs(60);
/// A float does not hold a time exactly.
const ROUNDING_SECONDS: f64 = 0.001;

/// An id, and a time in Unix seconds.
#[derive(Default, Clone, Copy)]
struct Point {
    id: i64,
    at: f64,
}

/// The point up to which all rows have committed or never will. Outboxes share it, as they share their table.
#[derive(Default)]
pub struct Horizon {
    connections_made: u64,
    /// Changes whenever earlier bookmarks stop being valid.
    epoch: u64,
    safe: Point,
    /// Safe once these transactions have ended.
    candidate: Option<(Point, Vec<String>)>,
    looked: Option<Instant>,
}

impl Horizon {
    fn start_over(&mut self, connections_made: u64) {
        *self = Self { connections_made, epoch: self.epoch + 1, ..Self::default() };
    }

    /// Observations do not overlap, or an older one could seem to show that a newer one's writers have ended.
    fn observe(&mut self, last: Point, writers: Option<Vec<String>>) {
        // After a restore, or when the clock has been set back.
        if last.id < self.safe.id || last.at < self.safe.at {
            self.start_over(self.connections_made);
        }
        let Some(writers) = writers else { return };
        if let Some((old, _)) = self.candidate.take_if(|(_, awaited)| !awaited.iter().any(|one| writers.contains(one)))
        {
            self.safe = Point { id: old.id.min(last.id), at: old.at.min(last.at) };
        }
        if writers.is_empty() {
            self.safe = last;
        } else {
            self.candidate.get_or_insert((last, writers));
        }
    }
}

#[derive(Default)]
pub struct Relays {
    horizon: Mutex<Horizon>,
    observer: tokio::sync::Mutex<()>,
}

impl Relays {
    pub async fn due(&self, pool: &Pool, outboxes: &[(String, Bookmark)]) -> Result<Vec<String>> {
        let epoch = self.horizon(pool).epoch;
        let names = array(outboxes.iter().map(|(name, _)| name), "text");
        let marks = outboxes.iter().map(|(_, mark)| if mark.epoch == epoch { *mark } else { Bookmark::default() });
        let after = array(marks.clone().map(|mark| mark.after_id), "bigint");
        let due_from = array(marks.map(|mark| mark.due_from), "float8");
        let rows =
            pool.script(USUAL_LIMIT, &format!("select postbox.outboxes_due({names}, {after}, {due_from})")).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    fn horizon(&self, pool: &Pool) -> std::sync::MutexGuard<'_, Horizon> {
        let mut horizon = self.horizon.lock().unwrap();
        if horizon.connections_made != pool.epoch() {
            horizon.start_over(pool.epoch());
        }
        horizon
    }

    pub async fn step(&self, pool: &Pool, step: &RelayStep) -> Result<Fetched> {
        let (name, lease, sidecar) =
            (literal(&step.outbox), literal(format!("relay {}", step.outbox)), literal(&step.sidecar));
        let mut first = format!("select postbox.lock_outbox({name}); select postbox.require_lease({lease}, {sidecar})");
        let is_due = self.horizon(pool).looked.is_none_or(|at| at.elapsed() > LOOK_AT_WRITERS_EVERY);
        let observer = self.observer.try_lock().ok().filter(|_| is_due);
        if observer.is_some() {
            first += "; select * from postbox.outbox_horizon()";
        }
        pool.timed(USUAL_LIMIT, async {
            let before = pool.epoch();
            let (mut transaction, rows) = pool.begin(USUAL_LIMIT, &first).await?;
            // Taken before the read: the rows that it vouches for are then visible to it.
            let (epoch, safe) = {
                let mut horizon = self.horizon(pool);
                if observer.is_some() && before == pool.epoch() {
                    let row = only(&rows)?;
                    horizon.observe(Point { id: row.try_get(0)?, at: row.try_get(1)? }, row.try_get(2)?);
                    horizon.looked = Some(Instant::now());
                }
                (horizon.epoch, horizon.safe)
            };
            drop(observer);
            let mut bookmark = step.bookmark;
            if bookmark.epoch != epoch || bookmark.since.is_none_or(|since| since.elapsed() > START_OVER_EVERY) {
                bookmark = Bookmark { epoch, since: Some(Instant::now()), ..Bookmark::default() };
            }
            settle(&mut transaction, step).await?;
            let fetched = match step.max_rows {
                0 => Fetched { rows: Vec::new(), more: true, bookmark },
                _ => fetch(&mut transaction, step, bookmark, safe).await?,
            };
            if !step.settlement.confirmed.is_empty() {
                failpoint::reach("before_delete").await;
            }
            transaction.commit().await?;
            Ok(fetched)
        })
        .await
    }
}

async fn settle(transaction: &mut Transaction<'_>, step: &RelayStep) -> Result<()> {
    let settlement = &step.settlement;
    if settlement.is_empty() && step.published == 0 {
        return Ok(());
    }
    (query("select postbox.settle_outgoing($1, $2, $3, $4, $5, $6, $7, $8, $9)").bind(&step.outbox))
        .bind(settlement.confirmed.iter().map(|(id, _)| *id).collect::<Vec<_>>())
        .bind(settlement.confirmed.iter().map(|(_, message_id)| message_id.as_str()).collect::<Vec<_>>())
        .bind(settlement.failed.iter().map(|failure| failure.id).collect::<Vec<_>>())
        .bind(settlement.failed.iter().map(|failure| failure.attempts as i32).collect::<Vec<_>>())
        .bind(settlement.failed.iter().map(|failure| failure.wait.map(|wait| wait.as_secs_f64())).collect::<Vec<_>>())
        .bind(settlement.failed.iter().map(|failure| failure.error.as_str()).collect::<Vec<_>>())
        .bind(&settlement.held)
        .bind(step.published as i64)
        .execute(&mut transaction.db)
        .await?;
    Ok(())
}

async fn fetch(
    transaction: &mut Transaction<'_>,
    step: &RelayStep,
    mut bookmark: Bookmark,
    safe: Point,
) -> Result<Fetched> {
    let mut found = (query("select * from postbox.fetch_outgoing($1, $2, $3, $4, $5, $6, $7)").bind(&step.outbox))
        .bind(bookmark.after_id)
        .bind(bookmark.due_from)
        .bind(&step.known)
        .bind(step.max_rows as i32)
        .bind(step.max_bytes as i64)
        .bind(step.max_per_key as i32)
        .fetch(&mut transaction.db);
    // One by one, so that a large body is not held twice.
    let (mut rows, mut summary) = (Vec::new(), Vec::new());
    while let Some(row) = found.try_next().await? {
        match row.try_get::<Option<i64>, _>(0)? {
            Some(_) => rows.push(outgoing(&row)?),
            None => summary.push(row),
        }
    }
    let summary = only(&summary)?;
    let (scanned_to, more) = (summary.try_get::<Option<i64>, _>(1)?, summary.try_get::<i32, _>(2)? == 1);
    bookmark.after_id = bookmark.after_id.max(scanned_to.map_or(safe.id, |id| id.min(safe.id)));
    bookmark.due_from =
        summary.try_get::<Option<f64>, _>(14)?.map_or(safe.at, |first| first.min(safe.at)) - ROUNDING_SECONDS;
    // A key's head goes before its followers even if one of them, having committed late, has a lower id.
    rows.sort_by_key(|(follower, _)| *follower);
    Ok(Fetched { rows: rows.into_iter().map(|(_, row)| row).collect(), more, bookmark })
}

fn outgoing(row: &PgRow) -> Result<(bool, Outgoing)> {
    let payload = match row.try_get::<Option<String>, _>(4)? {
        Some(text) => text.into_bytes(),
        None => row.try_get::<Option<_>, _>(5)?.unwrap_or_default(),
    };
    let message = Outgoing {
        id: row.try_get(0)?,
        attempts: row.try_get::<i32, _>(2)? as u32,
        payload,
        message_id: row.try_get(6)?,
        ordering_key: row.try_get(7)?,
        tenant: row.try_get(8)?,
        message_type: row.try_get(9)?,
        routing_key: row.try_get(10)?,
        headers: row.try_get(11)?,
        content_type: row.try_get(12)?,
        correlation_id: row.try_get(13)?,
        created_unix_seconds: row.try_get::<f64, _>(14)? as u64,
    };
    Ok((row.try_get(3)?, message))
}
