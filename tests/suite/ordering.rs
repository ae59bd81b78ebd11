//! Order per key, from the queue to the worker.

use crate::support::*;
use futures_util::future::join_all;
use rustix::process::Signal;

pub const ORDERED: &str = "ordering_key = 'header:key'";

pub fn keyed(id: impl ToString, key: impl ToString) -> Message {
    message(id, "{}").header("key", &key.to_string())
}

async fn claimable(world: &World) -> Vec<String> {
    // On MySQL a worker finds nothing for the moment in which the sidecar passes a key on.
    world.db.until("not exists (select from postbox.vacated)").await;
    world.db.handle_now(100).await
}

async fn assert_stored_in_order(world: &World, count: usize) {
    world.until_stored(count).await;
    let stored = world.db.stored::<i32>().await;
    assert!(stored.is_sorted(), "{stored:?}");
}

#[tokio::test]
async fn eight_workers_with_random_rollbacks_keep_each_keys_order() {
    const COUNT: i64 = 2000;
    let world = World::new().await;
    world.db.run(&format!("create table effects (at {}, lane varchar(9), n int)", world.db.serial())).await;
    let _sidecar = world.start_inbox(&format!("{ORDERED}\nretry = {{ max_attempts = 100, first = '0s' }}")).await;
    let work = async |seed| {
        let (db, mut rng) = (world.connect().await, fastrand::Rng::with_seed(seed));
        until_worked_off("all is handled", async || {
            while let batch = db.claim_now(rng.usize(1..5)).await
                && !batch.is_empty()
            {
                for Claim { id, key, message_id, .. } in &batch {
                    let key = key.as_ref().unwrap();
                    db.run(&format!(
                        "insert into effects (lane, n) values ('{key}', {message_id}); {}",
                        db.completing(&[*id])
                    ))
                    .await;
                }
                let end = if rng.u8(..10) == 0 { "rollback" } else { "commit" };
                db.run(end).await;
                if end == "rollback" && rng.bool() {
                    db.report("fail", &batch[0], "'at random'").await;
                }
            }
            db.count("effects").await >= COUNT
        })
        .await;
    };
    let publish = async {
        for start in (0..COUNT).step_by(20) {
            world.publish((start..start + 20).map(|n| keyed(n, n * n % 37))).await;
        }
    };
    tokio::join!(publish, join_all((0..8).map(work)));
    let overtaken = "(select n <= lag(n) over (partition by lane order by at) as wrong from effects) e where wrong";
    assert_eq!((world.db.count("effects").await, world.db.count(overtaken).await), (COUNT, 0));
}

#[tokio::test]
async fn a_claim_has_one_message_per_key_and_tenants_have_their_own_keys() {
    let world = World::new().await;
    let _sidecar = world.start_inbox(&format!("{ORDERED}\ntenant = 'header:t'")).await;
    let sent = [("1", "a", "bc"), ("2", "a", "bc"), ("3", "ab", "c"), ("4", "z", "bc"), ("5", "a", "bc")];
    world.publish(sent.map(|(id, tenant, key)| keyed(id, key).header("t", tenant))).await;
    world.until_stored(5).await;
    assert_eq!(world.json(&["list", "pending"]).len(), 5);
    assert_eq!(claimable(&world).await, ["1", "3", "4"]);
    assert_eq!(claimable(&world).await, ["2"]);
    assert_eq!(claimable(&world).await, ["5"]);
}

#[tokio::test]
async fn a_dead_message_holds_back_its_own_key_and_a_quarantined_one_nothing() {
    let world = World::new().await;
    let sidecar = world.start_inbox(ORDERED).await;
    let conflict = Message { body: b"other".into(), ..keyed("b1", "b") };
    world.publish([keyed("a1", "a"), keyed("a2", "a"), keyed("b1", "b"), conflict, keyed("b2", "b")]).await;
    world.until_stored(4).await;
    world.db.kill_next("needs a person").await;
    assert_eq!(
        [claimable(&world).await, claimable(&world).await, claimable(&world).await],
        [&["b1"][..], &["b2"], &[]]
    );
    sidecar.until_metric(&["inbox_held_keys"], 1).await;

    world.cli(&["retry", "a1"]).expect(0, &["Retried 1 message"]);
    assert_eq!([world.db.handle().await.message_id, world.db.handle().await.message_id], ["a1", "a2"]);
}

#[tokio::test]
async fn with_on_dead_continue_the_key_goes_on_and_a_retry_joins_the_back() {
    let world = World::new().await;
    let _sidecar = world.start_inbox(&format!("{ORDERED}\non_dead = 'continue'")).await;
    world.publish(["1", "2", "3"].map(|id| keyed(id, "a"))).await;
    world.until_stored(3).await;
    world.db.kill_next("needs a person").await;
    world.db.until_state("2", "ready/0").await;
    world.cli(&["retry", "1"]).expect(0, &[]);
    world.publish([keyed("4", "a")]).await;
    world.until_stored(4).await;
    for next in ["2", "3", "1", "4"] {
        assert_eq!(claimable(&world).await, [next]);
    }
    assert_eq!(world.db.count("postbox.inbox_attempts where message_id = '1'").await, 1);
}

#[tokio::test]
async fn order_survives_stops_and_kills_of_the_active_replica() {
    let world = World::new().await;
    let mut active = world.start_inbox(&format!("{ORDERED}\nprefetch = 20")).await;
    for (round, signal) in [Signal::TERM, Signal::TERM, Signal::KILL].into_iter().enumerate() {
        let standby = world.replica().await;
        assert_eq!(standby.state_of("orders").await, "standby: ");
        tokio::join!(world.publish((round * 2000..(round + 1) * 2000).map(|n| keyed(n, "hot"))), async {
            world.db.until(&format!("(select count(*) from postbox.messages) > {}", round * 2000)).await;
            active.signal(signal);
        });
        standby.until_state("orders", "active").await;
        active = standby;
    }
    assert_stored_in_order(&world, 6000).await;
}

#[tokio::test]
async fn a_successor_waits_for_a_frozen_consumer_on_a_queue_without_single_active_consumer() {
    let world = World::new().await;
    world.amqp.declare(&world.queue, &[("x-queue-type", "classic")]).await;
    // With a long heartbeat the broker keeps the frozen consumer well after its lease has ended.
    let frozen = world
        .start(&format!("[broker]\nurl = '{}?heartbeat=60'\n{}prefetch = 3", world.amqp_url, inbox(ORDERED)))
        .await;
    let successor = world.replica().await;
    frozen.freeze(&world.db).await;
    world.publish((1..=6).map(|n| keyed(n, "a"))).await;
    successor.until_state("orders", "other consumer").await;
    assert_eq!(world.db.count("postbox.inbox_messages").await, 0);
    frozen.signal(Signal::CONT);
    assert_stored_in_order(&world, 6).await;
    frozen.until_state("orders", "standby").await;
}

#[tokio::test]
async fn a_quorum_queue_that_is_slow_to_answer_is_not_taken_to_have_no_other_consumer() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    world.amqp.declare(&world.queue, &[("x-queue-type", "quorum")]).await;
    let other = Amqp::connect(&world.amqp_url).await;
    let (queue, defaults) = (world.queue.as_str().into(), Default::default());
    let _consumer = other.channel.basic_consume(queue, "".into(), defaults, Default::default()).await.unwrap();
    world.configure(&inbox(ORDERED));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("orders", "other consumer").await;
    let pause =
        format!("Q = '%2F_{}', sys:suspend(Q), timer:sleep(2000), sys:resume(Q), timer:sleep(1000).", world.queue);
    broker.run("ctl", &["eval", &pause]).await;
    assert_eq!(world.amqp.counts(&world.queue).await, (0, 1));
    other.connection.close(200, "".into()).await.unwrap();
    sidecar.until_state("orders", "active").await;
}

#[tokio::test]
async fn a_batch_is_refused_once_another_sidecar_has_the_lease() {
    let world = World::new().await;
    let sidecar = world.start_inbox(ORDERED).await;
    // The batch waits for this lock, so it is past the sidecar's own look at its lease.
    let thief = world.connect().await;
    thief.block_intake().await;
    world.publish([keyed("1", "a")]).await;
    match thief.engine {
        Engine::Sqlite => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
        _ => world.db.until_waiting(1, ["postbox.accept", "look_first"]).await,
    }
    let for_ever = thief.engine.pick("'infinity'", "1e15", "1e15");
    thief
        .run(&format!(
            "insert into postbox.sidecars values ('thief', 'elsewhere', {for_ever});
             update postbox.leases set holder = 'thief' where name = 'consume orders'; commit"
        ))
        .await;
    sidecar.until_state("orders", "standby").await;
    assert_eq!((world.db.count("postbox.inbox_messages").await, world.amqp.left_in(&world.queue).await), (0, 1));
}

#[tokio::test]
async fn an_ordered_inbox_that_stays_full_does_not_use_up_deliveries() {
    let mut world = World::new().await;
    let proxy = world.proxy_broker().await;
    proxy.set(Flow::Narrow);
    world.amqp.declare(&world.queue, &[("x-queue-type", "quorum"), ("x-delivery-limit", "1")]).await;
    world.publish((0..400).map(|n| Message { body: vec![b'x'; 30_000], ..keyed(n, n) })).await;
    world.configure(&inbox(&format!("{ORDERED}\nmax_pending = 100")));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("orders", "full").await;
    // The worker makes a little room at a time.
    until_worked_off("all are stored", async || {
        world.db.handle_now(2).await;
        world.db.count("postbox.inbox_messages").await == 400
    })
    .await;
    assert_stored_in_order(&world, 400).await;
}

#[tokio::test]
async fn workers_pass_keys_on_without_a_sidecar() {
    let world = World::new().await;
    let sidecar = world.start_inbox(ORDERED).await;
    world.publish((0..6).map(|n| keyed(n, n % 2))).await;
    world.until_stored(6).await;
    sidecar.stop().await;
    for next in [["0", "1"], ["2", "3"], ["4", "5"]] {
        assert_eq!(world.db.handle_now(9).await, next);
    }
}
