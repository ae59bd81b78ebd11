//! Known ways in which brokers, databases and other inboxes and outboxes go wrong.

use crate::{
    intake::numbered,
    ordering::{ORDERED, keyed},
    outbox::EMPTY,
    support::*,
};
use futures_util::{StreamExt, future::join_all};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::{sleep, timeout};

async fn until_ready_in_queue(world: &World, count: u32) {
    until(&format!("{count} are ready in the queue"), async || world.amqp.counts(&world.queue).await.0 == count).await;
}

#[tokio::test]
async fn a_declared_queue_keeps_a_message_through_many_redeliveries() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    world.publish(numbered(0..1)).await;
    for _ in 0..30 {
        let channel = world.amqp.connection.create_channel().await.unwrap();
        let get = async || channel.basic_get(world.queue.as_str().into(), Default::default()).await.unwrap().is_some();
        until("it is delivered again", get).await;
        channel.close(200, "".into()).await.unwrap();
    }
    let _sidecar = world.replica().await;
    assert_eq!(world.db.claim().await.row.named::<Value>("headers")["x-delivery-count"], 30);
}

/// Ten messages that a sidecar has in hand and cannot store. The batch that it keeps trying is the first alone.
async fn in_a_database_outage() -> (World, Proxy, Sidecar) {
    let mut world = World::new().await;
    let proxy = world.proxy_database().await;
    let sidecar = world.start_inbox("").await;
    proxy.set(Flow::Cut);
    world.publish(numbered(0..1)).await;
    sidecar.until_state("orders", "cannot store messages").await;
    world.publish(numbered(1..10)).await;
    until_ready_in_queue(&world, 0).await;
    (world, proxy, sidecar)
}

async fn redeliveries(world: &World) -> Vec<u64> {
    world.until_stored(10).await;
    let headers = world.db.column::<Value>("select headers from postbox.inbox_messages order by message_id").await;
    headers.iter().map(|headers| headers["x-delivery-count"].as_u64().unwrap_or(0)).collect()
}

#[tokio::test]
async fn a_failed_batch_is_retried_without_going_back_to_the_queue() {
    let (world, proxy, _sidecar) = in_a_database_outage().await;
    sleep(Duration::from_secs(2)).await;
    proxy.set(Flow::Open);
    assert_eq!(redeliveries(&world).await, [0; 10]);
}

#[tokio::test]
#[ignore = "second tier: it waits for over a minute"]
async fn deliveries_are_handed_back_once_long_before_the_ack_timeout() {
    let (world, proxy, _sidecar) = in_a_database_outage().await;
    sleep(Duration::from_secs(45)).await;
    until_ready_in_queue(&world, 10).await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(world.amqp.counts(&world.queue).await, (10, 0));
    proxy.set(Flow::Open);
    assert_eq!(redeliveries(&world).await, [0, 1, 1, 1, 1, 1, 1, 1, 1, 1]);
}

/// Makes the database abort any batch with the message id 5.
async fn refuse_five(world: &World) {
    let refuse = world.db.engine.pick(
        "create function refuse() returns trigger language plpgsql as $$ begin raise 'not five'; end $$;
         create trigger refuse before insert on postbox.messages for each row when (new.message_id = '5')
         execute function refuse()",
        "create trigger refuse before insert on postbox.messages for each row
         if new.message_id = '5' then signal sqlstate '45000' set message_text = 'not five'; end if",
        "create trigger refuse before insert on postbox.messages when new.message_id = '5'
         begin select raise(abort, 'not five'); end",
    );
    world.db.run(refuse).await;
}

#[tokio::test]
async fn the_next_consumer_of_an_ordered_queue_first_gets_what_a_stopping_sidecar_held() {
    let world = World::new().await;
    let sidecar = world.start(&inbox(&format!("{ORDERED}\nprefetch = 3")).replace("{}", "{ type = 'classic' }")).await;
    let (queue, defaults) = (world.queue.as_str().into(), Default::default());
    let mut next = world.amqp.channel.basic_consume(queue, "".into(), defaults, Default::default()).await.unwrap();
    refuse_five(&world).await;
    world.publish((5..=10).map(|n| keyed(n, "a"))).await;
    sidecar.until_state("orders", "not five").await;
    sidecar.stop().await;
    for n in 5..=10 {
        let delivery = timeout(PATIENCE, next.next()).await.unwrap().unwrap().unwrap();
        assert_eq!(delivery.properties.message_id(), &Some(n.to_string().into()));
    }
}

#[tokio::test]
async fn after_a_reconnect_a_lost_ack_is_made_up_for_and_the_prefetch_still_holds() {
    let mut world = World::new().await;
    let proxy = world.proxy_broker().await;
    let (sidecar, blocker) = (world.start_inbox("prefetch = 5").await, world.connect().await);
    blocker.block_intake().await;
    world.publish(numbered(0..1)).await;
    until_ready_in_queue(&world, 0).await;
    sidecar.until_state("orders", "cannot store messages").await; // and so it is no longer in the proxy
    proxy.set(Flow::Cut);
    until_ready_in_queue(&world, 1).await;
    blocker.run("rollback").await;
    world.until_stored(1).await;
    proxy.set(Flow::Open);
    sidecar.until_metric(&["duplicate"], 1).await;

    blocker.block_intake().await;
    world.publish(numbered(1..51)).await;
    sleep(Duration::from_secs(1)).await;
    until_ready_in_queue(&world, 45).await;
    blocker.run("rollback").await;
    world.until_stored(51).await;
    sidecar.stop().await;
    assert_eq!(world.amqp.left_in(&world.queue).await, 0);
}

#[tokio::test]
async fn a_shutdown_dead_letters_nothing() {
    let world = World::new().await;
    let dead_letters = format!("{}.dead", world.queue);
    world.amqp.declare(&dead_letters, &[]).await;
    world
        .amqp
        .declare(&world.queue, &[("x-dead-letter-exchange", ""), ("x-dead-letter-routing-key", &dead_letters)])
        .await;
    let sidecar = world.start_inbox("on_conflict = 'dead_letter'").await;
    refuse_five(&world).await;
    world.publish(numbered(5..105)).await;
    sidecar.until_state("orders", "not five").await;
    sidecar.stop().await;
    assert_eq!((world.amqp.left_in(&world.queue).await, world.amqp.left_in(&dead_letters).await), (100, 0));
}

#[tokio::test]
async fn a_batch_that_the_database_aborts_is_not_acked() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    refuse_five(&world).await;
    world.publish(numbered(0..10)).await;
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("orders", "not five").await;
    sidecar.stop().await;
    let stored = world.db.count("postbox.inbox_messages").await as u32;
    assert_eq!(stored + world.amqp.left_in(&world.queue).await, 10);

    world
        .db
        .run(world.db.engine.pick("drop function refuse cascade", "drop trigger refuse", "drop trigger refuse"))
        .await;
    let _sidecar = world.replica().await;
    world.until_stored(10).await;
}

#[tokio::test]
async fn in_one_batch_each_duplicate_and_each_label_that_cannot_be_stored_costs_only_itself() {
    let world = World::new().await;
    let sidecar = world.start_inbox(&format!("{ORDERED}\nmessage_type = 'header:kind'")).await;
    world.publish([keyed("old", "k"), keyed("changed", "k")]).await;
    world.until_stored(2).await;
    sidecar.stop().await;
    let (huge, [long_a, long_b]) = ("x".repeat(3000), ["a", "b"].map(|last| "x".repeat(254) + last));
    world
        .publish([
            keyed("huge key", &huge),
            keyed(&long_a, &long_a),
            keyed("old", "k"),
            keyed("nul key", "a\0"),
            keyed(&long_b, &long_b),
            Message { body: b"other".into(), ..keyed("changed", "k") },
            keyed("huge type", "k").header("kind", &huge),
        ])
        .await;
    let sidecar = world.replica().await;
    sidecar.until_metric(&["quarantined_total"], 3).await;
    world.until_stored(5).await;
    assert_eq!(world.db.stored::<String>().await, ["old", "changed", &long_a, &long_b, "huge type"]);
    let kept = "select message_id from postbox.quarantined_messages order by id";
    assert_eq!(world.db.column::<String>(kept).await, ["huge key", "nul key", "changed"]);
    assert_eq!(world.db.handle_now(9).await, ["old", &long_a, &long_b]);
    sidecar.stop().await;
    assert_eq!(world.amqp.left_in(&world.queue).await, 0);
}

/// py-amqp, and so kombu and Celery, write an integer that is too large for 32 bits with the letter L.
#[tokio::test]
async fn a_header_with_the_other_letter_for_a_64_bit_integer_arrives() {
    let world = World::new().await;
    world.amqp.declare(&world.queue, &[("x-queue-type", "classic")]).await;
    let sidecar = world.start_inbox("").await;
    let properties = [b"\x20\x80\0\0\0\x0b\x01nL", &1_700_000_000_000i64.to_be_bytes()[..], b"\x01a"].concat();
    world.amqp.publish_raw("", world.queue.as_bytes(), &properties, b"{}").await;
    sidecar.until_metric(&["inbox_batch_messages_count"], 1).await;
    let stored = world.db.column::<Value>("select headers from postbox.inbox_messages").await;
    assert_eq!(stored, [json!({"n": 1_700_000_000_000i64})]);
}

#[tokio::test]
async fn a_row_with_a_nul_in_a_name_is_refused_or_dies_alone() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let nul = world.db.engine.pick("chr(0)", "char(0)", "char(0)");
    let plain = format!("insert into postbox.outbox (outbox, payload, routing_key) values ('events', '{{}}', {nul})");
    let mut taken = 0;
    for statement in [plain, world.db.sending(json!({"headers": {"a\0": "b"}}))] {
        taken += i64::from(world.db.attempt(&statement).await.is_ok());
    }
    world.db.send(json!({"message_id": "next"})).await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, ["next"]);
    world.db.until("not exists (select from postbox.outbox where state <> 'dead')").await;
    assert_eq!(world.db.count("postbox.outbox_messages where reason like '%NUL%'").await, taken);
}

#[tokio::test]
async fn an_expiration_among_the_headers_stays_a_header_and_a_default_id_is_a_uuid() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    world.db.send(json!({"headers": {"expiration": "soon"}})).await;
    let properties = world.amqp.receive(&world.queue, 1).await.remove(0).properties;
    assert!(properties.expiration().is_none() && properties.headers().as_ref().unwrap().contains_key("expiration"));
    uuid::Uuid::parse_str(properties.message_id().as_ref().unwrap().as_str()).unwrap();
}

#[tokio::test]
async fn rows_that_cannot_be_sent_keep_neither_the_others_waiting_nor_the_processor_busy() {
    let world = World::new().await;
    let sidecar = world.start_outbox("retry = { first = '1h' }").await;
    world.db.fill(0..100, "'waiting'", "'nowhere'").await;
    world.db.send(json!({"ordering_key": "dead", "headers": {"CC": 1}})).await;
    world.db.fill(100..200, "'dead'", "null").await;
    world.db.send(json!({"message_id": "free"})).await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, ["free"]);
    let hundredths = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", sidecar.pid())).unwrap();
        stat.rsplit(')').next().unwrap().split(' ').skip(12).take(2).map(|n| n.parse::<u64>().unwrap()).sum::<u64>()
    };
    let before = hundredths();
    sleep(Duration::from_secs(5)).await;
    let used = hundredths() - before;
    assert!(used < 50, "{used} hundredths of a second in five seconds");
    assert_eq!(sidecar.metric(&["outbox_messages_total", "returned"]).await, Some(1.0));
}

#[tokio::test]
async fn a_stuck_relay_fails_livez_and_a_dead_one_ends_the_process() {
    let world = World::new().await;
    world.start_outbox("[http]\nstalled_after = '4s'").await.stop().await;
    world.db.send(json!({})).await;
    let mut stuck = world.launch(&[("POSTBOX_FAILPOINT", "after_publish=hang")]).await;
    until("livez fails", async || stuck.get("/livez").await.body.contains("outbox events has stopped turning")).await;
    assert_eq!(stuck.get("/livez").await.status, 503);
    stuck.signal(Signal::KILL);
    stuck.exited().await;

    assert_eq!(world.launch(&[("POSTBOX_FAILPOINT", "after_publish=panic")]).await.exited().await.code(), Some(1));
    assert_eq!(world.db.count("postbox.outbox").await, 1);
}

#[tokio::test]
async fn what_is_sent_after_the_sidecar_has_exited_is_published_by_the_next() {
    let world = World::new().await;
    world.start_outbox("").await.stop().await;
    world.db.send(json!({"message_id": "last words"})).await;
    let _next = world.replica().await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, ["last words"]);
    world.db.until(EMPTY).await;
}

#[tokio::test]
async fn replicas_prune_without_getting_in_each_others_way() {
    let world = World::new().await;
    let replicas = [world.start_inbox("keep_ids = '1s'").await, world.replica().await, world.replica().await];
    world.publish(numbered(0..2000)).await;
    let mut handled = 0;
    until_worked_off("all are handled", async || {
        handled += world.db.handle_now(200).await.len();
        handled == 2000
    })
    .await;
    world.until_stored(0).await;
    assert!(replicas.iter().all(|replica| !replica.log().to_lowercase().contains("deadlock")));
    let backlogs = async || join_all(replicas.iter().map(|replica| replica.metric(&["inbox_pending_messages"]))).await;
    until("one of them does the upkeep", async || backlogs().await.iter().flatten().count() == 1).await;
}
