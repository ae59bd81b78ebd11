//! Money moves through two services while everything around them fails at random. docs/faults.md has the method.
//!
//! `scripts/test` makes a short run. `scripts/faults` and `scripts/soak` make long ones, through `POSTBOX_FAULTS`.

mod broker;
mod checker;
mod database;
mod injector;
mod processes;
mod producer;
mod service;
mod soak;
#[allow(dead_code, unused_imports, reason = "the suite uses the rest")]
#[path = "../suite/support/mod.rs"]
mod support;
mod transfer;
mod worker;

use broker::Broker;
use database::Database;
use injector::Injector;
use producer::Producer;
use service::Service;
use std::time::{Duration, Instant};

const REPLICAS: usize = 3;

#[derive(Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    /// The run goes on until it has had this many of each.
    pub messages: usize,
    pub faults: usize,
    /// Messages a second.
    pub rate: usize,
    /// With a cluster of brokers and, on PostgreSQL, a standby. It also holds recovery to its 30 seconds.
    pub long: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, rest @ ..] = &arguments[..]
        && role == "worker"
    {
        return worker::run(rest).await;
    }
    let setting = std::env::var("POSTBOX_FAULTS").unwrap_or_default();
    let numbers: Vec<usize> = setting.split(' ').filter_map(|word| word.parse().ok()).collect();
    match (setting.split(' ').next(), &numbers[..]) {
        (Some("soak"), &[minutes]) => soak::run(minutes).await,
        (Some("long"), &[messages, faults, seed]) => {
            run(Plan { seed: seed as u64, messages, faults, rate: (messages / faults / 5).max(50), long: true }).await
        }
        (Some(""), _) if is_chosen(&arguments) => {
            run(Plan { seed: 1, messages: 2000, faults: 8, rate: 150, long: false }).await
        }
        (Some(""), _) => {}
        _ => panic!("POSTBOX_FAULTS is `long MESSAGES FAULTS SEED` or `soak MINUTES`"),
    }
}

/// Follows the filters that cargo passes to every test program.
fn is_chosen(arguments: &[String]) -> bool {
    let (mut words, mut filters) = (arguments.iter(), Vec::new());
    while let Some(word) = words.next() {
        match word.as_str() {
            "--ignored" | "--list" => return false,
            "--skip" if words.next().is_some_and(|skipped| "faults".contains(skipped)) => return false,
            option if option.starts_with('-') => {}
            filter => filters.push(filter),
        }
    }
    filters.is_empty() || filters.iter().any(|filter| "faults".contains(filter))
}

async fn run(plan: Plan) {
    let (database, broker) = tokio::join!(Database::start(plan.long), Broker::start(plan.long));
    let services = Service::pair(REPLICAS, &database, &broker, plan.seed, "keep_payloads = '10s'").await;
    let (producer, began) = (Producer::new(&broker, &services[0].queue, plan), Instant::now());
    let injector = Injector::new(plan, &database, &broker, &services, &producer);
    let story = async {
        tokio::join!(producer.run(), async {
            injector.run().await;
            producer.finish();
        });
        let stopped = Instant::now();
        checker::until_drained(&database, &services, producer.confirmed(), Duration::from_secs(60)).await;
        stopped.elapsed()
    };
    let drained = tokio::select! {
        drained = story => drained,
        _ = services[0].processes.supervise() => unreachable!(),
        _ = services[1].processes.supervise() => unreachable!(),
    };
    checker::check(&database, &services, plan.seed, producer.confirmed()).await;
    println!(
        "faults on {}, seed {}: ok. {} transfers in {} s, drained {} s after the last",
        support::setting("POSTBOX_DATABASE"),
        plan.seed,
        producer.confirmed(),
        began.elapsed().as_secs(),
        drained.as_secs()
    );
    injector.report();
}
