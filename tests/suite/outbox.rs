//! From the outbox to the broker.

use crate::support::*;
use rustix::process::Signal;
use serde_json::json;
use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

const ALL_DEAD: &str = "not exists (select from postbox.outbox where state <> 'dead')";
pub const EMPTY: &str = "not exists (select from postbox.outbox)";

/// Empties the queue, and checks that each message's first copy came in its key's order. The key is `n % keys`.
async fn assert_first_copies_in_order(world: &World, ids: Vec<String>, count: usize, keys: usize) {
    let rest = world.amqp.left_in(&world.queue).await as usize;
    let (mut seen, mut last) = (HashSet::new(), HashMap::new());
    for id in ids.into_iter().chain(world.amqp.receive_ids(&world.queue, rest).await) {
        let n: usize = id.parse().unwrap();
        if seen.insert(n) {
            assert!(last.insert(n % keys, n).is_none_or(|before| before < n), "{n} came late");
        }
    }
    assert_eq!(seen.len(), count);
}

#[tokio::test]
async fn only_committed_sends_are_published() {
    let world = World::new().await;
    let (_sidecar, db) = (world.start_outbox("").await, &world.db);
    for (id, end) in [("rolled back", "rollback"), ("committed", "commit")] {
        db.run(&format!("{}; {}", db.beginning("begin"), db.sending(json!({"message_id": id})))).await;
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        assert_eq!(world.amqp.left_in(&world.queue).await, 0);
        db.run(end).await;
    }
    assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, ["committed"]);
    db.until(EMPTY).await;
    assert_eq!(world.amqp.left_in(&world.queue).await, 0);
}

#[tokio::test]
async fn exactly_the_unroutable_rows_remain() {
    let world = World::new().await;
    let sidecar = world.start_outbox("retry = { max_attempts = 2, first = '100ms' }").await;
    world.db.fill(0..20_000, "null", "case when n % 10 = 3 then 'nowhere' end").await;
    until_worked_off("2000 are left", async || world.db.count("postbox.outbox").await == 2000).await;
    world.db.until(ALL_DEAD).await;
    let explained = "postbox.outbox_messages where message_id like '%3' and attempts = 2
                     and reason like '312 NO_ROUTE%`nowhere`'";
    assert_eq!(world.db.count(explained).await, 2000);
    assert_eq!(world.amqp.left_in(&world.queue).await, 18_000);
    let arrived: HashSet<_> = world.amqp.receive_ids(&world.queue, 18_000).await.into_iter().collect();
    assert_eq!(arrived, (0..20_000).filter(|n| n % 10 != 3).map(|n| n.to_string()).collect());
    for (outcome, count) in [("published", 18_000.0), ("returned", 4000.0), ("retried", 2000.0), ("\"dead", 2000.0)] {
        assert_eq!(sidecar.metric(&["outbox_messages_total", outcome]).await, Some(count));
    }
}

#[tokio::test]
async fn a_return_is_not_confused_with_another_row_of_the_same_message_id() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("retry.max_attempts = 1").await;
    let rows = "insert into postbox.outbox (outbox, payload, message_id, routing_key)
                select 'events', '{}', n - n % 4, case when n % 2 = 1 then 'nowhere' end from";
    world.db.run(&format!("{rows} {} order by n", world.db.numbers(0..400))).await;
    world.db.until(ALL_DEAD).await;
    assert_eq!(
        [world.db.count("postbox.outbox").await, world.db.count("postbox.outbox where routing_key = 'nowhere'").await],
        [200; 2]
    );
    assert_eq!(world.amqp.left_in(&world.queue).await, 200);
}

#[tokio::test]
async fn a_kill_between_confirm_and_delete_repeats_the_id_and_an_inbox_applies_it_once() {
    let (sender, receiver) = (World::new().await, World::new().await);
    let downstream = receiver.start_inbox("").await;
    sender.configure(&format!("[outbox.events]\nrouting_key = '{}'", receiver.queue));
    let mut doomed = sender.launch(&[("POSTBOX_FAILPOINT", "before_delete=kill")]).await;
    doomed.until_healthy().await;
    sender.db.send(json!({})).await;
    doomed.exited().await;
    let id: String = sender.db.value("select message_id from postbox.outbox_messages").await;
    assert_eq!(receiver.db.handle().await.message_id, id);
    assert_eq!(sender.db.count("postbox.outbox").await, 1);

    let _successor = sender.replica().await;
    downstream.until_metric(&["duplicate"], 1).await;
    sender.db.until(EMPTY).await;
    assert!(receiver.db.claim_now(1).await.is_empty());
}

#[tokio::test]
async fn a_row_stays_until_the_broker_has_confirmed_it() {
    let mut world = World::new().await;
    let proxy = world.proxy_broker().await;
    let sidecar = world.start_outbox("").await;
    proxy.set(Flow::BlackHole);
    world.db.fill(0..10, "null", "null").await;
    sidecar.until_state("publisher", "failing").await;
    assert_eq!(world.db.count("postbox.outbox where attempts = 0").await, 10);
    proxy.set(Flow::Open);
    assert_eq!(world.amqp.receive(&world.queue, 10).await.len(), 10);
}

#[tokio::test]
async fn order_holds_through_nacks_from_a_full_queue() {
    let world = World::new().await;
    world.amqp.declare(&world.queue, &[("x-max-length", "20"), ("x-overflow", "reject-publish")]).await;
    let sidecar = world.start(&outbox("retry = { max_attempts = 10000, first = '5ms', max = '20ms' }")).await;
    world.db.fill(0..600, "n % 5", "null").await;
    until("the full queue nacks", async || sidecar.metric(&["nacked"]).await > Some(10.0)).await;
    let mut ids = Vec::new();
    until_worked_off("all have arrived", async || {
        for _ in 0..30 {
            let got = world
                .amqp
                .channel
                .basic_get(world.queue.as_str().into(), lapin::options::BasicGetOptions { no_ack: true })
                .await;
            ids.extend(got.unwrap().map(|got| got.delivery.properties.message_id().as_ref().unwrap().to_string()));
        }
        ids.len() >= 600
    })
    .await;
    assert_first_copies_in_order(&world, ids, 600, 5).await;
}

#[tokio::test]
async fn order_holds_through_takeovers_after_a_stop_a_kill_and_a_freeze() {
    let mut world = World::new().await;
    let proxy = world.proxy_broker().await;
    let mut active = world.start_outbox("[shutdown]\ndrain = '0s'").await;
    for (round, signal) in [Signal::TERM, Signal::KILL, Signal::STOP].into_iter().enumerate() {
        let standby = world.replica().await;
        assert_eq!(standby.state_of("events").await, "standby: ");
        proxy.set(Flow::SLOW);
        world.db.fill(round * 3000..(round + 1) * 3000, "n % 8", "null").await;
        world.db.until("(select count(*) < 2900 from postbox.outbox)").await;
        let signalled = Instant::now();
        match signal {
            Signal::STOP => active.freeze(&world.db).await,
            _ => active.signal(signal),
        }
        proxy.set(Flow::Open);
        // A stopping relay waits a second for its last confirms, and may repeat those that take longer.
        assert!(signal != Signal::TERM || active.exited().await.success());
        let is_clean = signal == Signal::TERM && signalled.elapsed().as_secs() < 1;
        until("the standby publishes", async || standby.metric(&["published"]).await > Some(0.0)).await;
        if signal == Signal::STOP {
            active.signal(Signal::CONT);
            active.until_state("events", "standby").await;
        }
        world.db.until(EMPTY).await;
        if is_clean {
            assert_eq!(world.amqp.left_in(&world.queue).await, 3000, "a clean stop repeats nothing");
        }
        active = standby;
    }
    assert_first_copies_in_order(&world, Vec::new(), 9000, 8).await;
}

#[tokio::test]
async fn a_bad_row_holds_back_only_its_own_key_however_many_wait_behind_it() {
    let world = World::new().await;
    let sidecar = world.start_outbox("retry.max_attempts = 1").await;
    world.db.fill(0..20_000, "'stuck'", "case when n = 0 then 'nowhere' end").await;
    world.db.send(json!({"message_id": "other key", "ordering_key": "free"})).await;
    world.db.send(json!({"message_id": "other tenant", "ordering_key": "stuck", "tenant": "b"})).await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 2).await, ["other key", "other tenant"]);
    sidecar.until_metric(&["outbox_held_keys"], 1).await;
    assert_eq!(world.amqp.left_in(&world.queue).await, 0);

    world.cli(&["discard", "0"]).expect(0, &["Discarded 1 message"]);
    assert_eq!(world.amqp.receive_ids(&world.queue, 300).await, (1..=300).map(|n| n.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn later_rows_wait_behind_each_dead_key_whether_those_are_few_or_many() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let (mut dead, mut held) = (0, 0);
    for keys in [2, 16, 17, 40] {
        world.db.fill_with(dead..keys, "payload, ordering_key, headers", r#"'{}', n, '{"CC": 1}'"#).await;
        world.db.until(&format!("(select count(*) = {keys} from postbox.outbox where state = 'dead')")).await;
        world.db.fill(0..keys + 1, "n", "null").await;
        world.db.until("not exists (select from postbox.outbox where state in ('ready', 'waiting'))").await;
        (dead, held) = (keys, held + keys);
        assert_eq!(world.db.count("postbox.outbox where state = 'held'").await as usize, held);
        assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, [keys.to_string()]);
    }
}

#[tokio::test]
async fn rows_that_wait_for_their_turn_to_be_written_all_arrive_in_order() {
    const COUNT: usize = 1000;
    let world = World::new().await;
    world.start_outbox("").await.stop().await;
    world.db.fill_with(0..COUNT, "payload", &format!("'\"{}\"'", "x".repeat(16 << 10))).await;
    let _sidecar = world.replica().await;
    until_worked_off("all are published", async || world.db.count("postbox.outbox").await == 0).await;
    assert_first_copies_in_order(&world, Vec::new(), COUNT, 1).await;
}

#[tokio::test]
async fn the_age_of_a_busy_key_is_that_of_its_oldest_row() {
    let mut world = World::new().await;
    let proxy = world.proxy_broker().await;
    let sidecar = world.start_outbox("[shutdown]\ndrain = '0s'").await;
    proxy.set(Flow::SLOW);
    world.db.fill(0..3000, "'busy'", "null").await;
    let sent = Instant::now();
    until("it has got going", async || sidecar.metric(&["published"]).await > Some(80.0)).await;
    sidecar.stop().await;
    let waited = sent.elapsed().as_secs_f64();
    assert!(world.json(&["status"])[0]["oldest_due_seconds"].as_f64().unwrap() > waited - 1.0);
}

#[tokio::test]
async fn an_oversize_body_oversize_headers_and_a_bad_cc_kill_only_their_own_rows() {
    let broker = Server::new("rabbitmq").start_with("max_message_size = 100000").await;
    let world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    let _sidecar = world.start_outbox("").await;
    let copy = format!("{}.copy", world.queue);
    world.amqp.declare(&copy, &[]).await;
    world.db.run(&world.db.beginning("begin")).await;
    let bad = [
        json!({"message_id": "body", "payload": "x".repeat(200_000), "content_type": "text/plain"}),
        json!({"message_id": "large body", "payload": "x".repeat(3_000_000), "content_type": "text/plain"}),
        json!({"message_id": "headers", "headers": {"a": "x".repeat(200_000)}}),
        json!({"message_id": "cc", "headers": {"CC": "not an array"}}),
        json!({"message_id": "good cc", "headers": {"CC": [copy]}}),
    ];
    for (round, bad) in bad.into_iter().enumerate() {
        world.db.fill(round * 50..(round + 1) * 50, "null", "null").await;
        world.db.send(bad).await;
    }
    world.db.run("commit").await;
    world.db.until(ALL_DEAD).await;

    let dead = world.json(&["list", "dead"]);
    let expected = [
        ("body", "larger than"),
        ("large body", "larger than"),
        ("headers", "frame has room"),
        ("cc", "must be an array"),
    ];
    assert_eq!(dead.len(), expected.len());
    for (row, (id, phrase)) in dead.iter().zip(expected) {
        assert!(row["message_id"] == id && row["reason"].as_str().unwrap().contains(phrase), "{row}");
    }
    let count = world.amqp.left_in(&world.queue).await as usize;
    assert_eq!(world.amqp.receive_ids(&world.queue, count).await.into_iter().collect::<HashSet<_>>().len(), 251);
    assert_eq!(world.amqp.receive_ids(&copy, 1).await, ["good cc"]);
}

#[tokio::test]
async fn a_missing_exchange_costs_no_attempts() {
    let world = World::new().await;
    world.amqp.declare(&world.queue, &[]).await;
    world.amqp.bind(&world.queue, "#", &world.queue).await;
    let sidecar = world.start(&outbox("exchange = '{q}'\nretry = { max_attempts = 1 }")).await;
    world.amqp.channel.exchange_delete(world.queue.as_str().into(), Default::default()).await.unwrap();
    world.db.fill(0..10, "n % 2", "null").await;
    sidecar.until_state("events", "does not exist").await;
    assert_eq!(world.db.count("postbox.outbox where attempts = 0").await, 10);

    // Paused, so that it cannot publish between the declaration and the binding.
    world.cli(&["pause", "events"]).expect(0, &[]);
    sidecar.until_state("events", "paused").await;
    world.amqp.bind(&world.queue, "#", &world.queue).await;
    world.cli(&["resume", "events"]).expect(0, &[]);
    world.db.until(EMPTY).await;
    assert_first_copies_in_order(&world, Vec::new(), 10, 2).await;
}

#[tokio::test]
async fn under_a_memory_alarm_inboxes_drain_and_the_outbox_resumes_by_itself() {
    let broker = Server::new("rabbitmq").start_with("").await;
    let world = World::on(&setting("POSTBOX_TEST_DATABASE_URL"), &broker.url).await;
    let events = format!("{}.events", world.queue);
    world.amqp.declare(&events, &[]).await;
    let sidecar = world
        .start(&(inbox("prefetch = 10") + "[outbox.events]\nrouting_key = '{q}.events'\nretry.max_attempts = 1"))
        .await;
    world.cli(&["pause", "orders"]).expect(0, &[]);
    sidecar.until_state("orders", "paused").await;
    world.publish((0..500).map(|n| message(n, "{}"))).await;

    broker.run("ctl", &["set_vm_memory_high_watermark", "0.0001"]).await;
    let mut sent = 0;
    until("the broker blocks the publisher", async || {
        world.db.fill(sent..sent + 1, "null", "null").await;
        sent += 1;
        sidecar.state_of("publisher").await.contains("blocked")
    })
    .await;
    world.cli(&["resume", "orders"]).expect(0, &[]);
    world.until_stored(500).await;
    assert!(world.db.count("postbox.outbox").await > 0);
    assert_eq!(sidecar.get("/livez").await.status, 200);

    broker.run("ctl", &["set_vm_memory_high_watermark", "0.6"]).await;
    world.db.until(EMPTY).await;
    assert_eq!(world.amqp.left_in(&events).await as usize, sent);
    sidecar.until_healthy().await;
}

#[tokio::test]
async fn sigterm_drains_the_outbox_but_not_for_ever() {
    let mut world = World::new().await;
    let proxy = world.proxy_broker().await;
    let sidecar = world.start_outbox("[shutdown]\ndrain = '50s'").await;
    world.db.fill(0..5000, "null", "null").await;
    sidecar.stop().await;
    assert_eq!((world.db.count("postbox.outbox").await, world.amqp.left_in(&world.queue).await), (0, 5000));

    let sidecar = world.start_outbox("[shutdown]\ndrain = '200ms'").await;
    proxy.set(Flow::BlackHole);
    world.db.fill(0..10, "null", "null").await;
    sidecar.stop().await;
    assert_eq!(world.db.count("postbox.outbox where attempts = 0").await, 10);
}

#[tokio::test]
async fn rows_that_no_sidecar_serves_are_visible() {
    let world = World::new().await;
    world.start_outbox("").await.stop().await;
    world.db.fill(0..3, "null", "null").await;
    let other = world.start_inbox("").await;
    other.until_metric(&["postbox_unserved_messages"], 3).await;
    world.cli(&["status"]).expect(0, &["no sidecar serves it"]);
    world.cli(&["check"]).expect(0, &["has 3 messages and no sidecar"]);
}

#[tokio::test]
async fn ids_that_start_over_are_published() {
    let world = World::new().await;
    let sidecar = world.start_outbox("").await;
    for round in 1..=10 {
        world.db.fill(0..100, "null", "null").await;
        sidecar.until_metric(&["published"], round * 100).await;
        world.db.until(EMPTY).await;
    }
    let [postgres, mysql] = ["truncate postbox.outbox restart identity", "truncate postbox.outbox"];
    let restart = world.db.engine.pick(postgres, mysql, "delete from sqlite_sequence where name = 'postbox_outbox'");
    // It can lose a deadlock with the relay's poll.
    until("the ids start over", async || world.db.attempt(restart).await.is_ok()).await;
    world.db.send(json!({})).await;
    sidecar.until_metric(&["published"], 1001).await;
}

#[tokio::test]
async fn a_relay_whose_lease_is_gone_from_the_database_stands_by_and_later_goes_on() {
    let world = World::new().await;
    let sidecar = world.start_outbox("").await;
    // As after a failover. A relay that has just had a row looks for more long before it looks at its lease.
    world.db.send(json!({"message_id": "1"})).await;
    world.db.until(EMPTY).await;
    let (for_ever, send) =
        (world.db.engine.pick("'infinity'", "1e15", "1e15"), world.db.sending(json!({"message_id": "2"})));
    // No step is halfway, with the lease already checked.
    let lock = world.db.engine.pick(
        "select postbox.lock_outbox('events')",
        "select * from postbox.outbox_tallies for update",
        "select 1",
    );
    let theft = format!(
        "begin; {lock}; insert into postbox.sidecars values ('thief', 'elsewhere', {for_ever});
         update postbox.leases set holder = 'thief' where name = 'relay events'; {send}; commit"
    );
    world.db.run(&world.db.beginning(&theft)).await;
    sidecar.until_state("events", "standby").await;
    assert_eq!(world.amqp.counts(&world.queue).await.0, 1);
    world.db.run("delete from postbox.leases where holder = 'thief'").await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 2).await, ["1", "2"]);
    sidecar.stop().await;
}
