//! Between the broker and the database.

use crate::{
    baselines,
    report::{compare, quantile},
    support::*,
    workload::{Load, discard},
};
use futures_util::StreamExt;
use std::time::{Duration, Instant};

const KEYED: &str = "message_id = 'json:/id'\nordering_key = 'json:/sku'";

/// Starts a sidecar, and times it from then until the counter has reached the load's count.
pub async fn rate_of(world: &World, counter: &str, load: Load) -> (f64, Sidecar) {
    let began = Instant::now();
    let sidecar = world.launch(&[]).await;
    while sidecar.metric(&[counter]).await.unwrap_or(0.0) < load.count as f64 {
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    (load.count as f64 / began.elapsed().as_secs_f64(), sidecar)
}

pub fn install(world: &World, sections: &str) {
    world.configure(sections);
    world.cli(&["migrate"]).expect(0, &[]);
}

async fn ingest_by(contender: &str, load: Load, peak_mib: &mut f64) -> f64 {
    let load = if contender == "hand-written" { Load { count: load.count / 5, ..load } } else { load };
    let world = load.world().await;
    baselines::publish_only(&world, load).await;
    let rate = match contender {
        "hand-written" => baselines::hand_written(&world, load).await,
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
    let load = if contender.contains("one key") { Load { count: 3000, ..load } } else { load };
    let world = load.world().await;
    let rate = if contender == "publish only" {
        baselines::publish_only(&world, load).await
    } else {
        install(&world, &outbox(""));
        let key =
            [("1,000 keys", "n % 1000"), ("one key", "'hot'")].into_iter().find(|(name, _)| contender.contains(name));
        load.fill_outbox(&world.db, key.map_or("null", |(_, key)| key)).await;
        let (rate, sidecar) = rate_of(&world, "published", load).await;
        *peak_mib = peak_mib.max(sidecar.memory_mib("VmHWM"));
        rate
    };
    discard(world).await;
    rate
}

pub async fn ingest() {
    let ours = ["postbox", "postbox, 1,000 keys and JSON selectors", "postbox, all duplicates"];
    let (names, mut peak) = ([&["hand-written", "bare batched insert", "consume only"][..], &ours].concat(), 0.0);
    compare("Broker to inbox, messages a second", &names, 2, async |name| {
        ingest_by(name, Load::USUAL, &mut peak).await
    })
    .await;
    println!("  peak memory {peak:.0} MiB");
}

pub async fn relay() {
    let (names, mut peak) = (["publish only", "postbox", "postbox, 1,000 keys", "postbox, one key"], 0.0);
    compare("Outbox to broker, messages a second", &names, 1, async |name| {
        relay_by(name, Load::USUAL, &mut peak).await
    })
    .await;
    println!("  peak memory {peak:.0} MiB");
}

pub async fn sizes() {
    for (count, bytes, queue_type) in
        [(100_000, 100, "classic"), (20_000, 16 << 10, "quorum"), (400, 1 << 20, "quorum")]
    {
        let (load, mut peak) = (Load { count, bytes, queue_type }, 0.0);
        let title = |way| format!("{way}, {bytes} bytes, {queue_type} queue, messages a second");
        compare(&title("Broker to inbox"), &["bare batched insert", "postbox"], 1, async |name| {
            ingest_by(name, load, &mut peak).await
        })
        .await;
        compare(&title("Outbox to broker"), &["publish only", "postbox"], 1, async |name| {
            relay_by(name, load, &mut peak).await
        })
        .await;
        println!("  peak memory {peak:.0} MiB");
    }
}

/// 500 messages a second, each with the time at which it was sent as its id.
pub async fn latency() {
    const COUNT: usize = 5000;
    let (world, clock) = (Load::USUAL.world().await, Instant::now());
    let waited_ms = |id: &str| (clock.elapsed().as_micros() - id.parse::<u128>().unwrap()) as f64 / 1000.0;
    let print = |what: &str, mut waits: Vec<f64>| {
        println!("  {what:44} median {:5.1}, p99 {:5.1}", quantile(&mut waits, 0.5), quantile(&mut waits, 0.99));
    };
    println!("\nLatency at 500 messages a second, in milliseconds");

    let sidecar = world.start_inbox("").await;
    let mut listener = sqlx::postgres::PgListener::connect(&world.database_url).await.unwrap();
    listener.listen("postbox").await.unwrap();
    let publish = paced(COUNT, async || {
        let Message { properties, body } = message(clock.elapsed().as_micros(), "{}");
        let queue = world.queue.as_str().into();
        world.amqp.channel.basic_publish("".into(), queue, Default::default(), &body, properties).await.unwrap();
    });
    let claim = async {
        let mut waits = Vec::new();
        while waits.len() < COUNT {
            listener.recv().await.unwrap();
            while listener.next_buffered().is_some() {}
            let claimed =
                world.db.column::<String>("select message_id, postbox.complete(id) from postbox.claim('orders', 1000)");
            waits.extend(claimed.await.iter().map(|id| waited_ms(id)));
        }
        waits
    };
    print("publish to a claim's commit", tokio::join!(publish, claim).1);
    sidecar.stop().await;

    let sidecar = world.start(&outbox("")).await;
    let no_ack = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let deliveries =
        world.amqp.channel.basic_consume(world.queue.as_str().into(), "".into(), no_ack, Default::default());
    let mut waits = deliveries
        .await
        .unwrap()
        .map(|next| waited_ms(next.unwrap().properties.message_id().as_ref().unwrap().as_str()));
    let send = async || {
        world
            .db
            .run(&format!("select postbox.send('events', '{{}}', message_id => '{}')", clock.elapsed().as_micros()))
            .await;
    };
    print("send to a consumer", tokio::join!(paced(COUNT, send), waits.by_ref().take(COUNT).collect()).1);
    let mut after_idle = Vec::new();
    for _ in 0..10 {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(2000..2200))).await;
        send().await;
        after_idle.extend(waits.next().await);
    }
    print("the same after two idle seconds (10 tries)", after_idle);
    drop(sidecar);
    discard(world).await;
}

async fn paced(count: usize, send: impl AsyncFn()) {
    let mut ticks = tokio::time::interval(Duration::from_millis(2));
    for _ in 0..count {
        ticks.tick().await;
        send().await;
    }
}

/// The share of a core that a process has used, in seconds, over all its threads.
fn cpu_seconds(pid: impl std::fmt::Display) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let read = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    threads.filter_map(read).sum::<f64>() / 1e9
}

pub async fn idle() {
    const SECONDS: u64 = 20;
    println!("\nIdle");
    for (inboxes, outboxes) in [(10, 10), (200, 0)] {
        let world = Load::USUAL.world().await;
        let queue = |n| {
            format!("[inbox.i{n}]\nqueue = '{{q}}.{n}'\ndeclare = {{ type = 'classic', arguments.x-expires = 5000 }}\n")
        };
        let sections: String =
            (0..inboxes).map(queue).chain((0..outboxes).map(|n| format!("[outbox.o{n}]\n"))).collect();
        let sidecar = world.start(&sections).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        let sessions =
            "select pid from pg_stat_activity where application_name = 'postbox' and datname = current_database()";
        let sessions = world.db.column::<i32>(sessions).await;
        let used = || [cpu_seconds(sidecar.pid()), sessions.iter().map(cpu_seconds).sum()];
        let before = used();
        tokio::time::sleep(Duration::from_secs(SECONDS)).await;
        let [ours, databases] = [0, 1].map(|n| (used()[n] - before[n]) * 100.0 / SECONDS as f64);
        let (memory, sessions) = (sidecar.memory_mib("VmRSS"), sessions.len());
        println!(
            "  {inboxes} inboxes and {outboxes} outboxes: {memory:.1} MiB, {ours:.2}% of a core; \
             {sessions} database sessions, {databases:.2}% of a core"
        );
        drop(sidecar);
        discard(world).await;
    }
}
