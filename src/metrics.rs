//! Prometheus metrics. Every label's values come from the config, or from a fixed list.

use crate::{
    health::{Report, State},
    message::examined::Reason,
    store::records::{Side, Status},
};
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
    core::Collector,
};

const SECONDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
const MESSAGES: [f64; 7] = [1.0, 4.0, 16.0, 64.0, 256.0, 1000.0, 4000.0];

type Sampled = (&'static str, &'static str, fn(&Status) -> f64);

/// Read from the database by one replica for each name, so that a sum over replicas is right. Outboxes have four.
const BACKLOG: [Sampled; 6] = [
    ("pending_messages", "Messages that are neither finished nor dead.", |status| status.pending as f64),
    ("dead_messages", "Dead messages, which wait for an operator.", |status| status.dead as f64),
    ("held_keys", "Ordering keys held back by a waiting or dead message.", |status| status.held_keys as f64),
    ("oldest_due_age_seconds", "How long the oldest message that could be handled now has waited.", |status| {
        status.oldest_due_seconds.unwrap_or(0.0).max(0.0)
    }),
    ("quarantined_messages", "Messages in quarantine.", |status| status.quarantined as f64),
    ("full", "1 if max_pending is reached, so that the backlog stays in the broker.", |status| status.full.into()),
];

type Watched = (&'static str, &'static str, fn(&Report) -> bool);

const STATES: [Watched; 3] = [
    ("active", "1 if this replica is moving its messages.", |report| report.state == State::Active),
    ("healthy", "1 if it is active, on standby or paused in this replica.", |report| report.healthy),
    ("paused", "1 if an operator has paused it.", |report| report.state == State::Paused),
];

pub struct Metrics {
    registry: Registry,
    inbox: SideMetrics,
    outbox: SideMetrics,
    quarantined: IntCounterVec,
    connection_up: GaugeVec,
    unserved: GaugeVec,
}

struct SideMetrics {
    messages: IntCounterVec,
    batch: HistogramVec,
    latency: HistogramVec,
    backlog: Vec<GaugeVec>,
    states: Vec<GaugeVec>,
}

pub struct InboxMetrics {
    pub accepted: IntCounter,
    pub duplicate: IntCounter,
    pub done: IntCounter,
    pub retried: IntCounter,
    pub dead: IntCounter,
    /// In the order of [`Reason::ALL`].
    pub quarantined: [IntCounter; Reason::ALL.len()],
    pub batch: Histogram,
    pub commit: Histogram,
}

pub struct OutboxMetrics {
    pub published: IntCounter,
    pub returned: IntCounter,
    pub nacked: IntCounter,
    pub retried: IntCounter,
    pub dead: IntCounter,
    pub batch: Histogram,
    pub confirm: Histogram,
}

fn add<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let collector = made.expect("its name and labels are valid");
    registry.register(Box::new(collector.clone())).expect("its name is unique");
    collector
}

impl SideMetrics {
    fn new(registry: &Registry, side: &str, sampled: usize, latency: [&str; 2]) -> Self {
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("postbox").subsystem(side);
        let gauge = |name, help| add(registry, GaugeVec::new(opts(name, help), &[side]));
        let histogram = |name, help, buckets: &[f64]| {
            add(registry, HistogramVec::new(HistogramOpts::from(opts(name, help)).buckets(buckets.into()), &[side]))
        };
        Self {
            messages: add(
                registry,
                IntCounterVec::new(opts("messages_total", "Messages, by outcome."), &[side, "outcome"]),
            ),
            batch: histogram("batch_messages", "Messages in one database transaction.", &MESSAGES),
            latency: histogram(latency[0], latency[1], &SECONDS),
            backlog: BACKLOG[..sampled].iter().map(|(name, help, _)| gauge(name, help)).collect(),
            states: STATES.iter().map(|(name, help, _)| gauge(name, help)).collect(),
        }
    }
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))
            .expect("its names are unique");
        let gauge = |name, help, labels: &[&str]| add(&registry, GaugeVec::new(Opts::new(name, help), labels));
        gauge("postbox_build_info", "Always 1.", &["version"]).with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1.0);
        let quarantined = Opts::new("postbox_inbox_quarantined_total", "Deliveries put in quarantine, by reason.");
        Self {
            inbox: SideMetrics::new(
                &registry,
                "inbox",
                6,
                ["commit_duration_seconds", "Time to store and commit one batch."],
            ),
            outbox: SideMetrics::new(
                &registry,
                "outbox",
                4,
                ["confirm_duration_seconds", "Time from a publish to its confirm."],
            ),
            quarantined: add(&registry, IntCounterVec::new(quarantined, &["inbox", "reason"])),
            connection_up: gauge("postbox_connection_up", "1 if it is connected and usable.", &["connection"]),
            unserved: gauge(
                "postbox_unserved_messages",
                "Messages in outboxes that no running sidecar has in its config.",
                &[],
            ),
            registry,
        }
    }

    pub fn inbox(&self, name: &str) -> InboxMetrics {
        let outcome = |outcome| self.inbox.messages.with_label_values(&[name, outcome]);
        InboxMetrics {
            accepted: outcome("accepted"),
            duplicate: outcome("duplicate"),
            done: outcome("done"),
            retried: outcome("retried"),
            dead: outcome("dead"),
            quarantined: Reason::ALL.map(|reason| self.quarantined.with_label_values(&[name, reason.name()])),
            batch: self.inbox.batch.with_label_values(&[name]),
            commit: self.inbox.latency.with_label_values(&[name]),
        }
    }

    pub fn outbox(&self, name: &str) -> OutboxMetrics {
        let outcome = |outcome| self.outbox.messages.with_label_values(&[name, outcome]);
        OutboxMetrics {
            published: outcome("published"),
            returned: outcome("returned"),
            nacked: outcome("nacked"),
            retried: outcome("retried"),
            dead: outcome("dead"),
            batch: self.outbox.batch.with_label_values(&[name]),
            confirm: self.outbox.latency.with_label_values(&[name]),
        }
    }

    /// Replaces the last sample, so that a backlog which another replica now reports disappears from this one.
    pub fn set_backlogs(&self, sample: &[Status], unserved: Option<u64>) {
        self.inbox.backlog.iter().chain(&self.outbox.backlog).chain([&self.unserved]).for_each(GaugeVec::reset);
        for status in sample {
            let side = if status.side == Side::Inbox { &self.inbox } else { &self.outbox };
            for (gauge, (.., value)) in side.backlog.iter().zip(BACKLOG) {
                gauge.with_label_values(&[&status.name]).set(value(status));
            }
        }
        if let Some(count) = unserved {
            self.unserved.with_label_values::<&str>(&[]).set(count as f64);
        }
    }

    pub fn render(&self, reports: &[Report]) -> String {
        for report in reports {
            let gauges = match report.kind {
                "inbox" => &self.inbox.states[..],
                "outbox" => &self.outbox.states[..],
                "connection" => std::slice::from_ref(&self.connection_up),
                _ => continue,
            };
            for (gauge, (.., holds)) in gauges.iter().zip(STATES) {
                gauge.with_label_values(&[&report.name]).set(holds(report).into());
            }
        }
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("gathered metrics are valid")
    }
}
