//! Light load: latency, takeover, and the cost of doing nothing.

use crate::{
    report::quantile,
    support::*,
    workload::{Load, discard},
};
use futures_util::StreamExt;
use rustix::process::Signal;
use std::time::{Duration, Instant};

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

/// The processor time that a process has used, over all its threads.
fn cpu_seconds(pid: impl std::fmt::Display) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let read = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    threads.filter_map(read).sum::<f64>() / 1e9
}

pub async fn idle() {
    const SECONDS: u64 = 15;
    println!("\nIdle");
    for (inboxes, outboxes, replicas) in [(10, 10, 1), (200, 0, 1), (10, 10, 20)] {
        let world = Load::USUAL.world().await;
        let queue = |n| {
            format!("[inbox.i{n}]\nqueue = '{{q}}.{n}'\ndeclare = {{ type = 'classic', arguments.x-expires = 5000 }}\n")
        };
        let sections: String =
            (0..inboxes).map(queue).chain((0..outboxes).map(|n| format!("[outbox.o{n}]\n"))).collect();
        let sidecar = world.start(&sections).await;
        let others = futures_util::future::join_all((1..replicas).map(|_| world.replica())).await;
        // Connections that only the start has needed are closed after 30 seconds.
        tokio::time::sleep(Duration::from_secs(35)).await;
        let sessions =
            "select pid from pg_stat_activity where application_name = 'postbox' and datname = current_database()";
        let sessions = world.db.column::<i32>(sessions).await;
        let used =
            || sessions.iter().map(|pid| *pid as u32).chain([sidecar.pid()]).map(cpu_seconds).collect::<Vec<_>>();
        let before = used();
        tokio::time::sleep(Duration::from_secs(SECONDS)).await;
        // A session that has ended meanwhile was unused.
        let share = |(after, before): (f64, f64)| (after - before).max(0.0) * 100.0 / SECONDS as f64;
        let mut shares: Vec<_> = used().into_iter().zip(before).map(share).collect();
        let (ours, databases) = (shares.pop().unwrap(), shares.iter().sum::<f64>());
        let (memory, sessions) = (sidecar.memory_mib("VmRSS"), sessions.len());
        println!(
            "  {replicas} with {inboxes} inboxes and {outboxes} outboxes: the first has {memory:.1} MiB and {ours:.2}% of a \
             core; all have {sessions} database sessions, which use {databases:.2}% of a core"
        );
        drop((sidecar, others));
        discard(world).await;
    }
}

/// From the signal until the standby has moved a message.
pub async fn takeover() {
    println!("\nTakeover, in seconds, the slowest of three");
    for (event, signal) in [("a clean stop", Signal::TERM), ("a kill", Signal::KILL), ("a freeze", Signal::STOP)] {
        let mut slowest = [0f64; 2];
        for _ in 0..3 {
            let world = World::new().await;
            let active =
                world.start(&(inbox("ordering_key = 'routing_key'") + &outbox("[shutdown]\ndrain = '0s'"))).await;
            let standby = world.replica().await;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..3000))).await;
            let began = Instant::now();
            active.signal(signal);
            let moved = async |counter| {
                until("the standby has taken over", async || {
                    world.db.run("select postbox.send('events', '{}')").await;
                    standby.metric(&[counter]).await > Some(0.0)
                })
                .await;
                began.elapsed().as_secs_f64()
            };
            let (relay, intake) = tokio::join!(moved("published"), moved("accepted"));
            slowest = [slowest[0].max(relay), slowest[1].max(intake)];
            drop((active, standby));
            discard(world).await;
        }
        println!("  after {event:38} an outbox {:4.1}, an ordered inbox {:4.1}", slowest[0], slowest[1]);
    }
}
