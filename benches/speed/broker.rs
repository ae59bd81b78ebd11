//! Throughput between the broker and the database.

use crate::{
    baselines, peers,
    report::compare,
    support::*,
    workload::{Load, discard},
};
use std::time::{Duration, Instant};

pub const KEYED: &str = "message_id = 'json:/id'\nordering_key = 'json:/sku'";

/// Starts a sidecar, and times it from then until the counter has reached the load's count.
pub async fn rate_of(world: &World, counter: &str, load: Load) -> (f64, Sidecar) {
    let began = Instant::now();
    let sidecar = world.launch(&[]).await;
    until_counted(&sidecar, counter, load.count as f64).await;
    (load.count as f64 / began.elapsed().as_secs_f64(), sidecar)
}

/// Returns the seconds that it has waited.
pub async fn until_counted(sidecar: &Sidecar, counter: &str, count: f64) -> f64 {
    let began = Instant::now();
    while sidecar.metric(&[counter]).await.unwrap_or(0.0) < count {
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    began.elapsed().as_secs_f64()
}

pub fn install(world: &World, sections: &str) {
    world.configure(sections);
    world.cli(&["migrate"]).expect(0, &[]);
}

async fn ingest_by(contender: &str, load: Load, peak_mib: &mut f64) -> f64 {
    let load = if ["hand-written", peers::OUTBOX].contains(&contender) {
        Load { count: load.count / 5, ..load }
    } else {
        load
    };
    let world = load.world().await;
    baselines::publish_only(&world, load).await;
    let rate = match contender {
        "hand-written" => baselines::hand_written(&world, load).await,
        peers::OUTBOX => peers::outbox(&world, "ingest", load).await,
        "bare batched insert" => baselines::batched(&world, load, true).await,
        "consume only" => baselines::batched(&world, load, false).await,
        _ => {
            install(&world, &inbox(if contender.contains("keys") { KEYED } else { "" }));
            let (mut rate, mut sidecar) = rate_of(&world, "accepted", load).await;
            if contender.contains("duplicates") {
                sidecar.stop().await;
                baselines::publish_only(&world, load).await;
                (rate, sidecar) = rate_of(&world, "duplicate", load).await;
            }
            *peak_mib = peak_mib.max(sidecar.memory_mib("VmHWM"));
            rate
        }
    };
    discard(world).await;
    rate
}

async fn relay_by(contender: &str, load: Load, peak_mib: &mut f64) -> f64 {
    let load =
        if contender.contains("one key") || contender == peers::OUTBOX { Load { count: 3000, ..load } } else { load };
    let world = load.world().await;
    let rate = if contender == "publish only" {
        baselines::publish_only(&world, load).await
    } else if contender == peers::OUTBOX {
        peers::outbox(&world, "relay", load).await
    } else {
        install(&world, &outbox(""));
        let key =
            [("1,000 keys", "n % 1000"), ("one key", "'hot'")].into_iter().find(|(name, _)| contender.contains(name));
        load.fill_outbox(&world.db, key.map_or("null", |(_, key)| key), "null").await;
        let (rate, sidecar) = rate_of(&world, "published", load).await;
        *peak_mib = peak_mib.max(sidecar.memory_mib("VmHWM"));
        rate
    };
    discard(world).await;
    rate
}

pub async fn ingest(load: Load) {
    let others = ["consume only", "bare batched insert", "hand-written", peers::OUTBOX];
    let ours = ["postbox", "postbox, 1,000 keys and JSON selectors", "postbox, all duplicates"];
    let (names, mut peak) = (peers::among(&[&others[..], &ours].concat(), load), 0.0);
    compare("Broker to inbox, messages", &names, async |name| ingest_by(name, load, &mut peak).await).await;
    println!("  peak memory {peak:.0} MiB");
}

pub async fn relay(load: Load) {
    let names = ["publish only", peers::OUTBOX, "postbox", "postbox, 1,000 keys", "postbox, one key"];
    let (names, mut peak) = (peers::among(&names, load), 0.0);
    compare("Outbox to broker, messages", &names, async |name| relay_by(name, load, &mut peak).await).await;
    println!("  peak memory {peak:.0} MiB");
}

pub async fn sizes() {
    for (count, bytes, queue_type) in
        [(100_000, 100, "classic"), (20_000, 16 << 10, "quorum"), (400, 1 << 20, "quorum")]
    {
        let (load, mut peak) = (Load { count, bytes, queue_type, ..Load::USUAL }, 0.0);
        let title = |way| format!("{way}, {bytes} bytes, {queue_type} queue, messages");
        compare(&title("Broker to inbox"), &["bare batched insert", "postbox"], async |name| {
            ingest_by(name, load, &mut peak).await
        })
        .await;
        compare(&title("Outbox to broker"), &["publish only", "postbox"], async |name| {
            relay_by(name, load, &mut peak).await
        })
        .await;
        println!("  peak memory {peak:.0} MiB");
    }
}
