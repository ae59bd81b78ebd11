//! PostgreSQL, MySQL and MariaDB, which have a network, users, and more than one writer.

pub mod access;
mod tls;

use crate::{
    ordering::{ORDERED, keyed},
    outbox::EMPTY,
    support::*,
};
use serde_json::json;

#[tokio::test]
async fn a_message_that_arrives_while_its_predecessor_completes_is_not_stranded() {
    let world = World::new().await;
    let _sidecar = world.start_inbox(ORDERED).await;
    world.publish([keyed("1", "a")]).await;
    let worker = world.connect().await;
    let first = worker.claim().await;
    worker.run(&worker.completing(&[first.id])).await;
    world.publish([keyed("2", "a")]).await;
    world.until_stored(2).await;
    assert_eq!(world.db.state_of("2").await, "held/0");
    worker.run("commit").await;
    assert_eq!(world.db.handle().await.message_id, "2");
}

#[tokio::test]
async fn a_send_that_took_an_early_id_and_commits_late_is_published() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let late = world.connect().await;
    late.run(&format!("begin; {}", late.sending(json!({"message_id": "late", "ordering_key": "k"})))).await;
    let past = world.db.engine.pick("2020-01-01T00:00:00Z", "2020-01-01T00:00:00", "");
    late.send(json!({"message_id": "overdue", "deliver_at": past})).await;
    // Enough rounds for the relay to move its bookmark, if it wrongly could.
    for n in 0..15 {
        world.db.fill(n..n + 1, "null", "null").await;
        assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, [n.to_string()]);
        world.db.until(EMPTY).await;
    }
    late.run(&format!("commit; {}", late.sending(json!({"message_id": "after", "ordering_key": "k"})))).await;
    let mut ids = world.amqp.receive_ids(&world.queue, 3).await;
    ids.retain(|id| id != "overdue");
    assert_eq!(ids, ["late", "after"]);
    world.db.until(EMPTY).await;
    assert_eq!(world.amqp.left_in(&world.queue).await, 0);
}

#[tokio::test]
async fn a_claimed_message_is_not_discarded() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    world.publish([message("1", "{}"), message("2", "{}")]).await;
    world.until_stored(2).await;
    let claim = world.db.claim().await;
    world
        .cli(&["discard", "--state", "pending", "--yes"])
        .expect(4, &["Discarded 1 message.", "Left 1 message: being handled"]);
    world.db.complete(&claim).await;
    assert_eq!([world.db.state_of("1").await, world.db.state_of("2").await], ["done/0", "discarded/0"]);
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_is_repeated_harmlessly() {
    let mut world = World::new().await;
    let proxy = world.proxy_database().await;
    let sidecar = world.start_inbox("").await;
    sidecar.until_metric(&["inbox_pending_messages"], 0).await;
    proxy.lose_next_commit_answer();
    world.publish([message("1", "{}")]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
    assert!(proxy.has_lost_it());
    sidecar.stop().await;
    assert_eq!((world.db.count("postbox.inbox_messages").await, world.amqp.left_in(&world.queue).await), (1, 0));
}

#[tokio::test]
async fn a_database_crash_loses_nothing_that_was_acked_even_with_synchronous_commit_off() {
    let is_postgres = setting("POSTBOX_DATABASE") == "postgres";
    let database = Server::database()
        .start_with(if is_postgres { "synchronous_commit = off\nwal_writer_delay = 10s" } else { "" })
        .await;
    let mut world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    let sidecar = world.start_inbox("").await;
    world.db.run(if is_postgres { "checkpoint" } else { "do 0" }).await;
    world.publish((0..10).map(|n| message(n, "{}"))).await;
    sidecar.until_metric(&["accepted"], 10).await;
    database.run("kill", &[]).await;
    world.publish((10..20).map(|n| message(n, "{}"))).await;
    database.run("start", &[]).await;
    world.db = world.connect().await;
    world.until_stored(20).await;
}

#[tokio::test]
async fn lists_of_nodes_fail_over() {
    let world = World::new().await;
    let brokers = [Proxy::to(&world.amqp_url).await, Proxy::to(&world.amqp_url).await];
    let databases = [Proxy::to(&world.database_url).await, Proxy::to(&world.database_url).await];
    let standby = Server::database()
        .start_with(world.db.engine.pick("default_transaction_read_only = on", "read-only", ""))
        .await;
    let read_only = &standby.url;
    let urls = |[first, second]: &[Proxy; 2]| format!("'{}', '{}'", first.url, second.url);
    let _sidecar = world
        .start(&format!(
            "[database]\nurl = ['{read_only}', {}]\n[broker]\nurl = [{}]\n{}",
            urls(&databases),
            urls(&brokers),
            inbox("") + &outbox("")
        ))
        .await;
    [&brokers[0], &databases[0]].iter().for_each(|proxy| proxy.set(Flow::Cut));
    world.db.send(json!({})).await;
    world.until_stored(1).await;
}
