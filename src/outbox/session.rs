//! One lease's relaying. Publishing, confirms and the database's next step all overlap.

use super::{
    Next, Relay,
    watcher::{self, poll_interval},
    window::{MAX_PER_KEY, Window},
};
use crate::{
    backoff::Backoff,
    broker::{self, Answer, Connection, Flight, Publisher},
    error::{Error, Result},
    failpoint,
    health::State,
    leases::Lease,
    message::Outgoing,
    store::{Bookmark, Fetched, RelayStep},
    text,
};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use std::{sync::Arc, time::Duration};
use tokio::{sync::oneshot, time::Instant};

const MAX_ROWS: usize = 4000;
/// Shared among a sidecar's outboxes, each of which gets from 1 to 12 MiB.
const ALL_WINDOWS_BYTES: usize = 48 << 20;
const CONFIRM_LIMIT: Duration = Duration::from_secs(30);
const LAST_CONFIRMS_LIMIT: Duration = Duration::from_secs(1);
/// Under a backlog a step waits for room, so that it is a large one, but no longer than this.
const SETTLE_WITHIN: Duration = Duration::from_millis(100);
const TALLY_EVERY: Duration = Duration::from_secs(1);
/// An idle relay still takes a step this often, in case its bookmark has missed something.
const IDLE_STEP_EVERY: Duration = Duration::from_secs(30);
const LOG_FAILURE_EVERY: Duration = Duration::from_secs(10);

pub struct Session<'a> {
    relay: &'a Relay,
    connection: Arc<Connection>,
    lease: Lease,
    publisher: Arc<Publisher>,
    window: Window,
    max_bytes: usize,
    flights: FuturesUnordered<BoxFuture<'static, Flight>>,
    /// Those that a closed channel has left without an answer.
    unanswered: Vec<(Outgoing, Answer)>,
    /// The step under way. It is repeated until it works.
    step: Option<(Arc<RelayStep>, BoxFuture<'a, Result<Fetched>>)>,
    watch: Option<oneshot::Receiver<()>>,
    /// Confirmed rows that no session has deleted yet.
    undeleted: &'a mut Vec<(i64, String)>,
    bookmark: Bookmark,
    /// The database is known, or likely, to have rows for us.
    more: bool,
    untallied: u64,
    times: Times,
}

struct Times {
    stepped: Instant,
    tallied: Instant,
    /// The last answer, or new row.
    progressed: Instant,
    logged: Option<Instant>,
}

impl<'a> Session<'a> {
    pub async fn open(
        relay: &'a Relay,
        connection: Arc<Connection>,
        lease: Lease,
        undeleted: &'a mut Vec<(i64, String)>,
    ) -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            publisher: Arc::new(Publisher::open(connection.clone(), relay.outbox.clone()).await?),
            max_bytes: (ALL_WINDOWS_BYTES / relay.context.config.outboxes.len()).clamp(1 << 20, 12 << 20),
            relay,
            connection,
            lease,
            window: Window::default(),
            flights: FuturesUnordered::new(),
            unanswered: Vec::new(),
            step: None,
            watch: None,
            undeleted,
            bookmark: Bookmark::default(),
            more: true,
            untallied: 0,
            times: Times { stepped: now, tallied: now, progressed: now, logged: None },
        })
    }

    pub async fn run(mut self) -> Result<Next> {
        let result = self.publish_all().await;
        self.finish().await;
        result
    }

    async fn publish_all(&mut self) -> Result<Next> {
        let Relay { context, shutdown, .. } = self.relay;
        let mut draining = false;
        loop {
            self.check()?;
            if shutdown.halt.is_cancelled() || self.relay.is_paused() {
                return Ok(Next::Again);
            }
            // A drain ends with a read that began after it, and found nothing.
            if self.step.is_none() && shutdown.drain.is_cancelled() && !draining {
                (draining, self.more) = (true, true);
            } else if draining && self.is_idle() {
                return Ok(Next::Stop);
            }
            if !self.unanswered.is_empty() && self.flights.is_empty() {
                self.reopen().await?;
            }
            self.publish_sendable();
            let wake_at = self.plan_step();
            tokio::select! {
                biased;
                Some(fetched) = OptionFuture::from(self.step.as_mut().map(|(_, step)| step)) => self.end_step(fetched)?,
                Some(flight) = self.flights.next() => self.land_all(flight).await,
                () = self.publisher.room(), if !self.publisher.has_room() => {}
                Some(_) = OptionFuture::from(self.watch.as_mut()) => (self.watch, self.more) = (None, true),
                Some(()) = OptionFuture::from(wake_at.map(tokio::time::sleep_until)) => {}
                () = context.leases.next_poll() => {}
                () = shutdown.drain.cancelled(), if !shutdown.drain.is_cancelled() => {}
                () = shutdown.halt.cancelled() => {}
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        self.relay.health.turn();
        if !self.lease.is_held() {
            return Err(Error::Superseded("the lease on this outbox has ended".into()));
        } else if !self.connection.is_open() {
            return Err(self.connection.lost());
        } else if self.connection.is_blocked() {
            self.relay.health.wait_for(&format!("an alarm to clear: {}", broker::blocked()));
            self.times.progressed = Instant::now();
        } else if !self.flights.is_empty() && self.times.progressed.elapsed() > CONFIRM_LIMIT {
            return Err(Error::Unavailable("the broker has confirmed nothing for 30 seconds".into()));
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.step.is_none() && !self.more && self.window.len() == 0 && !self.window.has_news()
    }

    fn publish_sendable(&mut self) {
        while self.unanswered.is_empty()
            && self.publisher.has_room()
            && let Some(row) = self.window.next()
        {
            self.flights.push(self.publisher.publish(row).boxed());
        }
    }

    /// Starts a step if one is due, and otherwise says when the next one is.
    fn plan_step(&mut self) -> Option<Instant> {
        if self.step.is_some() {
            return None;
        }
        let (rows, bytes) = (MAX_ROWS - self.window.len(), self.max_bytes.saturating_sub(self.window.bytes()));
        let wait = if self.is_idle() {
            let Relay { watcher, outbox, .. } = self.relay;
            self.watch.get_or_insert_with(|| watcher.watch(&outbox.name, self.bookmark, self.times.progressed));
            if self.untallied > 0 { TALLY_EVERY } else { IDLE_STEP_EVERY }
        } else if !self.more {
            if self.window.has_news() { watcher::FASTEST } else { poll_interval(self.times.progressed) }
        } else if rows >= MAX_ROWS / 3 && bytes >= self.max_bytes / 3 {
            Duration::ZERO
        } else {
            SETTLE_WITHIN
        };
        let due = self.times.stepped + wait;
        if Instant::now() < due {
            return Some(due);
        }
        self.start_step(if rows > 1 && bytes > 0 { rows } else { 0 }, bytes);
        None
    }

    fn start_step(&mut self, max_rows: usize, max_bytes: usize) {
        let Relay { context, outbox, health, .. } = self.relay;
        let (mut settlement, known) = self.window.take_news();
        settlement.confirmed.append(self.undeleted);
        // The total is one row, so it is written less often than a busy relay steps.
        let mut published = 0;
        if max_bytes == 0 || self.times.tallied.elapsed() >= TALLY_EVERY {
            (published, self.times.tallied) = (std::mem::take(&mut self.untallied), Instant::now());
        }
        let step = Arc::new(RelayStep {
            outbox: outbox.name.clone(),
            sidecar: context.leases.sidecar.clone(),
            bookmark: self.bookmark,
            settlement,
            published,
            known,
            max_rows,
            max_bytes,
            max_per_key: MAX_PER_KEY,
        });
        let request = step.clone();
        let repeated = async move {
            let mut backoff = Backoff::default();
            loop {
                match context.store.relay(&request).await {
                    result @ (Ok(_) | Err(Error::Superseded(_))) => return result,
                    Err(error) => health.fail(&error.context("cannot read the outbox")),
                }
                tokio::time::sleep(backoff.next()).await;
            }
        };
        (self.step, self.watch) = (Some((step, repeated.boxed())), None);
    }

    fn end_step(&mut self, result: Result<Fetched>) -> Result<()> {
        let confirmed = self.step.take().into_iter().flat_map(|(step, _)| step.settlement.confirmed.clone());
        let fetched = result.inspect_err(|_| self.undeleted.extend(confirmed))?;
        (self.bookmark, self.more, self.times.stepped) = (fetched.bookmark, fetched.more, Instant::now());
        if !fetched.rows.is_empty() {
            self.relay.metrics.batch.observe(fetched.rows.len() as f64);
            if self.flights.is_empty() {
                self.times.progressed = Instant::now();
            }
        } else if self.window.len() == 0 && !self.connection.is_blocked() {
            self.relay.health.set(State::Active);
        }
        fetched.rows.into_iter().for_each(|row| self.window.admit(row));
        Ok(())
    }

    async fn land_all(&mut self, first: Flight) {
        failpoint::reach("after_publish").await;
        self.times.progressed = Instant::now();
        let mut next = Some(first);
        while let Some(flight) = next {
            self.land(flight);
            next = self.flights.next().now_or_never().flatten();
        }
        if self.unanswered.is_empty() {
            self.relay.health.set(State::Active);
        }
    }

    fn land(&mut self, (row, answer, sent): Flight) {
        let metrics = &self.relay.metrics;
        match answer {
            Answer::Confirmed => {
                metrics.confirm.observe(sent.elapsed().as_secs_f64());
                metrics.published.inc();
                self.untallied += 1;
                self.window.confirm(row);
            }
            Answer::Returned(reason) => {
                metrics.returned.inc();
                self.fail(&row, reason, false);
            }
            Answer::Nacked => {
                metrics.nacked.inc();
                self.fail(&row, "the broker refused it with a nack: a queue is full, or unavailable".into(), false);
            }
            Answer::Invalid(reason) => self.fail(&row, reason, true),
            Answer::Objected { .. } | Answer::Unknown(_) => self.unanswered.push((row, answer)),
        }
    }

    fn fail(&mut self, row: &Outgoing, reason: String, lasting: bool) {
        let Relay { outbox, metrics, .. } = self.relay;
        let wait = outbox.retry.wait_after(row.attempts + 1).filter(|_| !lasting);
        if wait.is_some() {
            metrics.retried.inc()
        } else {
            metrics.dead.inc()
        }
        if self.times.logged.is_none_or(|at| at.elapsed() > LOG_FAILURE_EVERY) {
            self.times.logged = Some(Instant::now());
            let (name, message_id, reason) = (&outbox.name, &*text::inert(&row.message_id), &*text::inert(&reason));
            tracing::warn!(kind = "outbox", name, message_id, reason, dead = wait.is_none(), "not published");
        }
        self.window.fail(row, wait, reason);
    }

    /// After the channel has closed. If one message caused that, the search for it charges nobody else.
    async fn reopen(&mut self) -> Result<()> {
        let mut unanswered = std::mem::take(&mut self.unanswered);
        let objection = unanswered.iter().find_map(|(_, answer)| match answer {
            Answer::Objected { reason, lasting } => Some((reason.clone(), *lasting)),
            _ => None,
        });
        match (objection, &unanswered[..]) {
            (Some((reason, lasting)), [(row, _)]) => self.fail(row, reason, lasting),
            (Some(_), _) => {
                unanswered.sort_by_key(|(row, _)| std::cmp::Reverse(row.id));
                unanswered.into_iter().for_each(|(row, _)| self.window.suspect(row));
            }
            // The broker's own words say more than "the channel is closed".
            (None, _) => {
                let errors = unanswered.into_iter().filter_map(|(_, answer)| match answer {
                    Answer::Unknown(error) => Some(error),
                    _ => None,
                });
                let error = errors.max_by_key(|error| matches!(error, Error::NeedsOperator(_)));
                return Err(error.unwrap_or_else(|| self.connection.lost()).context("cannot publish"));
            }
        }
        self.publisher.close().await;
        self.publisher = Arc::new(Publisher::open(self.connection.clone(), self.relay.outbox.clone()).await?);
        Ok(())
    }

    /// Records the answers that have come, or come soon, so that a clean stop repeats nothing.
    async fn finish(&mut self) {
        let last_confirms = Instant::now() + LAST_CONFIRMS_LIMIT;
        while let Ok(Some(flight)) = tokio::time::timeout_at(last_confirms, self.flights.next()).await {
            self.land(flight);
        }
        let last_steps = Instant::now() + Duration::from_secs(2);
        loop {
            if self.step.is_none() && (self.window.has_news() || self.untallied > 0) {
                self.start_step(0, 0);
            }
            let Some((step, under_way)) = self.step.take() else { break };
            let Ok(Ok(fetched)) = tokio::time::timeout_at(last_steps, under_way).await else {
                self.undeleted
                    .extend(step.settlement.confirmed.iter().cloned().chain(self.window.take_news().0.confirmed));
                break;
            };
            // Some of these may belong behind a row that has failed meanwhile.
            fetched.rows.into_iter().for_each(|row| self.window.admit(row));
        }
        self.publisher.close().await;
    }
}
