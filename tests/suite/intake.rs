//! From the queue into the database: crashes, replicas, limits and shutdown.

use crate::support::*;
use futures_util::future::join_all;
use rustix::process::Signal;

pub fn numbered(range: impl Iterator<Item = usize>) -> impl Iterator<Item = Message> {
    range.map(|n| message(n, "{}"))
}

#[tokio::test]
async fn a_kill_in_any_window_loses_nothing_and_doubles_nothing() {
    for (window, committed) in [("after_receive", false), ("before_commit", false), ("before_ack", true)] {
        let world = World::new().await;
        world.start_inbox("").await.stop().await;
        world.publish(numbered(0..100)).await;
        world.launch(&[("POSTBOX_FAILPOINT", &format!("{window}=kill"))]).await.exited().await;
        let stored = world.db.count("postbox.inbox_messages").await as usize;
        assert_eq!(stored > 0, committed, "{window}");
        assert_eq!(world.amqp.left_in(&world.queue).await, 100, "{window}");

        let sidecar = world.replica().await;
        sidecar.until_metric(&["accepted"], 100 - stored).await;
        sidecar.until_metric(&["duplicate"], stored).await;
        sidecar.stop().await;
        assert_eq!((world.db.count("postbox.inbox_messages").await, world.amqp.left_in(&world.queue).await), (100, 0));
    }
}

/// Large batches are first inserted as if all of them were new.
#[tokio::test]
async fn a_duplicate_and_a_conflict_deep_in_a_backlog_cost_only_themselves() {
    for settings in ["", "ordering_key = 'routing_key'"] {
        let world = World::new().await;
        world.start_inbox(settings).await.stop().await;
        let repeats = [message(7, "{}"), message(4400, "altered")];
        world.publish(numbered(0..4500).chain(repeats).chain(numbered(4500..7000))).await;
        let sidecar = world.replica().await;
        world.until_stored(7000).await;
        sidecar.until_metric(&["duplicate"], 1).await;
        sidecar.until_metric(&["quarantined_total", "conflict"], 1).await;
        assert_eq!(world.json(&["status"])[0]["pending"], 7000);
        assert!(!sidecar.log().contains("cannot store"));
    }
}

#[tokio::test]
async fn nothing_is_acked_while_the_commit_waits() {
    let world = World::new().await;
    let sidecar = world.start_inbox("").await;
    let blocker = world.connect().await;
    blocker.block_intake().await;
    world.publish(numbered(0..10)).await;
    until("they are delivered", async || world.amqp.counts(&world.queue).await.0 == 0).await;
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    sidecar.stop().await;
    assert_eq!(world.amqp.left_in(&world.queue).await, 10);
}

#[tokio::test]
async fn two_sidecars_store_the_same_ids_in_opposite_orders() {
    const COUNT: usize = 1000;
    let world = World::new().await;
    world.db.run("create table effects (message_id text)").await;
    let queues = ["up", "down"].map(|name| format!("{}.{name}", world.queue));
    for queue in &queues {
        world.amqp.declare(queue, &[]).await;
    }
    world.amqp.publish("", &queues[0], numbered(0..COUNT)).await;
    world.amqp.publish("", &queues[1], numbered((0..COUNT).map(|n| n / 500 * 500 + 499 - n % 500))).await;
    world.configure("[inbox.orders]");
    world.cli(&["migrate"]).expect(0, &[]);
    // On PostgreSQL batches run side by side. Both wait at a lock, start together, and insert slowly enough to meet.
    let (gate, is_postgres) = (world.connect().await, world.db.engine == Engine::Postgres);
    if is_postgres {
        gate.run(
            "create function dawdle() returns trigger language plpgsql as
               $$ begin perform pg_sleep(0.001); return new; end $$;
             create trigger dawdle before insert on postbox.messages for each row execute function dawdle()",
        )
        .await;
        gate.run("begin; lock postbox.messages in share mode").await;
    }
    let mut sidecars = Vec::new();
    for queue in &queues {
        world.configure(&format!("[inbox.orders]\nqueue = '{queue}'\nprefetch = 500"));
        sidecars.push(world.launch(&[]).await);
    }
    if is_postgres {
        world.db.until_waiting(2, [""; 2]).await;
        gate.run("commit").await;
    }

    let work = async |_| {
        let db = world.connect().await;
        until_worked_off("all is handled", async || {
            let batch = db.claim_now(20).await;
            let effect = |claim: &Claim| {
                format!("insert into effects values ('{}'); {};", claim.message_id, db.completing(&[claim.id]))
            };
            if !batch.is_empty() {
                db.run(&(batch.iter().map(effect).collect::<String>() + "commit")).await;
            }
            batch.is_empty() && db.count("effects").await >= COUNT as i64
        })
        .await;
    };
    join_all((0..8).map(work)).await;
    until("the second copies are counted", async || {
        join_all(sidecars.iter().map(|sidecar| sidecar.metric(&["duplicate"]))).await.into_iter().flatten().sum::<f64>()
            == COUNT as f64
    })
    .await;
    assert_eq!(
        world.db.row::<i64>("select count(*), count(distinct message_id) from effects").await,
        [COUNT as i64; 2]
    );
    assert!(sidecars.iter().all(|sidecar| !sidecar.log().to_lowercase().contains("deadlock")));
}

#[tokio::test]
async fn replicas_compete_for_a_plain_inbox_and_one_does_the_upkeep() {
    let world = World::new().await;
    let sidecars = [world.start_inbox("prefetch = 10").await, world.replica().await];
    world.publish(numbered(0..500)).await;
    world.until_stored(500).await;
    for sidecar in &sidecars {
        until("it has had a share", async || sidecar.metric(&["accepted"]).await > Some(0.0)).await;
    }
    sidecars[0].until_metric(&["inbox_pending_messages"], 500).await;
    assert_eq!(sidecars[1].metric(&["inbox_pending_messages"]).await, None);
    let [first, second] = sidecars;
    first.stop().await;
    second.until_metric(&["inbox_pending_messages"], 500).await;
}

#[tokio::test]
async fn sigterm_stores_and_acks_what_is_in_flight() {
    let world = World::new().await;
    // A quorum queue may take back deliveries that cross the cancel, which would blur the last assertion.
    world.amqp.declare(&world.queue, &[("x-queue-type", "classic")]).await;
    world.start_inbox("prefetch = 20").await.stop().await;
    world.publish(numbered(0..20_000)).await;
    let mut sidecar = world.launch(&[]).await;
    world.db.until("exists (select from postbox.messages)").await;
    sidecar.signal(Signal::TERM);
    assert_eq!(sidecar.exited().await.code(), Some(0));

    let (stored, left) = (world.db.count("postbox.inbox_messages").await, world.amqp.left_in(&world.queue).await);
    assert!(left > 0 && stored + i64::from(left) == 20_000, "{stored} stored and {left} left");
    assert!(!world.amqp.receive(&world.queue, 1).await[0].redelivered);
}

#[tokio::test]
async fn a_broken_inbox_does_not_stop_the_others_and_recovers() {
    let world = World::new().await;
    world.configure(&format!("{}[inbox.broken]\nqueue = '{{q}}.late'", inbox("")));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("broken", "does not exist").await;
    sidecar.until_state("orders", "active").await;
    world.publish(numbered(0..3)).await;
    world.until_stored(3).await;
    world.db.until("(select count(*) from postbox.status where (active is null) = (name = 'broken')) = 2").await;
    world.cli(&["status", "broken"]).expect(0, &["not consuming"]);

    let late = format!("{}.late", world.queue);
    world.amqp.declare(&late, &[]).await;
    world.amqp.publish("", &late, numbered(0..2)).await;
    world.until_stored(5).await;
}

#[tokio::test]
async fn a_deleted_queue_is_declared_and_consumed_again() {
    let world = World::new().await;
    let sidecar = world.start_inbox("").await;
    world.amqp.delete(&world.queue).await;
    until("the sidecar has noticed", async || sidecar.log().contains("ended the subscription")).await;
    sidecar.until_healthy().await;
    world.publish(numbered(0..3)).await;
    world.until_stored(3).await;
}

#[tokio::test]
async fn above_max_pending_the_backlog_stays_in_the_broker() {
    let world = World::new().await;
    let sidecar = world.start_inbox("max_pending = 50").await;
    world.publish(numbered(0..400)).await;
    sidecar.until_state("orders", "full").await;
    let stored = world.db.count("postbox.inbox_messages").await;
    assert!((50..=200).contains(&stored), "{stored}");
    assert_eq!(i64::from(world.amqp.left_in(&world.queue).await), 400 - stored);
    assert_eq!(world.json(&["status"])[0]["full"], true);
    sidecar.until_metric(&["postbox_inbox_full"], 1).await;

    until_worked_off("all is handled", async || {
        world.db.handle_now(100).await;
        world.db.count("postbox.inbox_messages where state = 'done'").await == 400
    })
    .await;
}
