//! MySQL's and MariaDB's own limits, locks and settings.

use crate::{
    claims::reserved,
    ordering::{ORDERED, keyed},
    outbox::EMPTY,
    support::*,
};
use serde_json::json;
use std::time::Duration;

#[tokio::test]
async fn batches_respect_max_allowed_packet_and_a_larger_message_is_kept_whole() {
    let database = Server::database().start_with("max-allowed-packet=4M").await;
    let mut world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    world.start_inbox("").await.stop().await;
    let mut large = vec![0; 9 << 20];
    fastrand::Rng::with_seed(1).fill(&mut large);
    let sizes = (0..40).map(|n| 100_000 * n).chain([(4 << 20) - 70_000]);
    world.publish(sizes.map(|size| message(size, &large[..size])).chain([message("large", &large[..])])).await;
    let sidecar = world.replica().await;
    sidecar.until_metric(&["quarantined_total", "too_large"], 1).await;
    assert_eq!((world.db.count("postbox.inbox_messages").await, sidecar.log().contains("cannot store")), (41, false));
    world.cli(&["show", "large"]).expect(0, &["raise max_allowed_packet"]);
    world.cli(&["retry", "large"]).expect(4, &["quarantined again: too_large"]);

    world.cli(&["discard", "--state", "pending", "--yes"]).expect(0, &[]);
    world.db.run("set global max_allowed_packet = 64 * 1024 * 1024").await;
    world.cli(&["retry", "large"]).expect(0, &[]);
    world.db = world.connect().await;
    assert!(world.db.handle().await.row.named::<Vec<u8>>("payload") == large);
    assert_eq!(world.db.count("postbox.quarantine_parts").await, 0);
}

#[tokio::test]
async fn every_byte_of_a_large_batch_of_small_messages_is_stored_as_sent() {
    let database = Server::database().start_with("max-allowed-packet=4M").await;
    let world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    world.start_inbox("").await.stop().await;
    let mut rng = fastrand::Rng::with_seed(2);
    let bodies: Vec<Vec<u8>> = (0..4000).map(|n| (0..n / 2).map(|_| rng.u8(..)).collect()).collect();
    world.publish(bodies.iter().enumerate().map(|(n, body)| message(n, &body[..]))).await;
    let sidecar = world.replica().await;
    world.until_stored(bodies.len()).await;
    assert!(world.db.column::<Vec<u8>>("select payload from postbox.messages order by id").await == bodies);
    assert!(!sidecar.log().contains("cannot store"));
}

#[tokio::test]
async fn open_transactions_of_the_application_and_the_sidecar_do_not_wait_for_each_other() {
    for level in ["repeatable read", "serializable"] {
        let world = World::new().await;
        let sidecar = world.start(&(inbox(&format!("{ORDERED}\nkeep_ids = '1s'")) + &outbox(""))).await;
        world.publish(["a", "b", "c"].map(|key| keyed(key, key))).await;
        world.until_stored(3).await;
        // One has only claimed. The other has also sent and completed.
        let (begin, [claiming, ending]) =
            (format!("begin isolation level {level}"), [world.connect().await, world.connect().await]);
        assert_eq!(claiming.try_claim(&begin, 1).await.unwrap().len(), 1);
        let claim = ending.try_claim(&begin, 1).await.unwrap().remove(0);
        ending.send(json!({"message_id": "late", "headers": {"key": "b"}})).await;
        ending.run(&ending.completing(&[claim.id])).await;

        // Any wait for those two would last until this test gives up.
        for round in 0..5 {
            let rows = round * 20..(round + 1) * 20;
            let key = r#"'{}', concat('{"key": "', elt(1 + n % 4, 'a', 'b', 'c', n), '"}')"#;
            world.db.fill_with(rows, "payload, headers", key).await;
            world.db.until(EMPTY).await;
        }
        for _ in 0..51 {
            assert!(!["a", "b"].contains(&&*world.db.handle().await.key.unwrap()));
        }
        world.until_stored(52).await;
        world.cli(&["pause", "events"]).expect(0, &[]);
        assert!(sidecar.events().iter().all(|event| event["level"] == "INFO"), "{}", sidecar.log());
    }
}

#[tokio::test]
async fn a_sidecar_that_hangs_in_a_transaction_does_not_stall_the_application() {
    let world = World::new().await;
    world.start(&(inbox(ORDERED) + &outbox(""))).await.stop().await;
    let sidecar = world.launch(&[("POSTBOX_FAILPOINT", "before_commit=hang*2")]).await;
    world.publish([keyed("1", "a")]).await;
    world.until_stored(1).await;
    world.publish([keyed("2", "a"), keyed("3", "b")]).await;
    let dirty = world.connect().await;
    dirty.run("set session transaction isolation level read uncommitted").await;
    dirty.until("(select accepted > 1 from postbox.tallies)").await;

    world.db.run("set session innodb_lock_wait_timeout = 1").await;
    let claim = world.db.claim().await;
    world.db.send(json!({"message_id": "4", "headers": {"key": "c"}})).await;
    world.db.complete(&claim).await;
    assert!(world.db.claim_now(1).await.is_empty());
    drop(sidecar);
    let _sidecar = world.replica().await;
    world.until_stored(4).await;
    world.db.until_state("2", "ready/0").await;
}

#[tokio::test]
async fn next_refuses_to_commit_an_open_transaction() {
    let (world, _sidecar) = reserved("").await;
    world.db.run("begin; update stock set available = 0").await;
    world.db.refuses("call postbox_next('orders', 1)", "before the transaction begins").await;
    world.db.run("rollback").await;
    assert_eq!(world.db.value::<i32>("select available from stock").await, 19);

    // As most drivers work: no BEGIN, and no autocommit.
    world.db.run("set autocommit = 0; rollback").await;
    let ticket = world.db.next("orders", 1).await.unwrap().unwrap();
    let id: i64 = world.db.value(&world.db.claiming(&ticket)).await;
    assert!(world.db.run(&world.db.claiming(&ticket)).await.is_empty(), "a ticket serves once");
    world.db.run(&format!("{}; commit", world.db.completing(&[id]))).await;
    assert_eq!(world.db.state_of("EVT-47").await, "done/0");
}

#[tokio::test]
async fn a_commit_between_claim_and_complete_loses_nothing_and_repeats_nothing() {
    let (world, _sidecar) = reserved("retry.first = '0s'").await;
    let claim = world.db.claim().await;
    world.db.run("update stock set available = 12; create table commits_by_itself (n int); begin").await;
    world.db.run("update stock set available = 0; rollback").await;
    world.db.until_state("EVT-47", "dead/1").await;
    world.db.refuses(&format!("begin; {}", world.db.completing(&[claim.id])), "has not claimed it").await;
    world.cli(&["show", "EVT-47"]).expect(0, &["may have been committed", "\"units\": 20"]);
}

#[tokio::test]
async fn the_claim_timeout_keeps_a_stricter_limit_and_ends_with_the_work() {
    let (world, _sidecar) = reserved("claim_timeout = '100s'\nretry.first = '0s'").await;
    let limit = async || world.db.value::<i32>("select @@wait_timeout").await;
    for (own, during, completes) in [(50, 50, false), (1000, 100, false), (1000, 100, true)] {
        world.db.run(&format!("set wait_timeout = {own}")).await;
        let claim = world.db.claim().await;
        assert_eq!(limit().await, during);
        if completes {
            world.db.complete(&claim).await;
        } else {
            world.db.run("rollback").await;
            world.db.report("fail", &claim, "'again'").await;
        }
        assert_eq!(limit().await, own);
    }
}

#[tokio::test]
async fn an_interrupted_migration_runs_again() {
    let world = World::new().await;
    world.configure(&(inbox("") + &outbox("")));
    let script = world.cli(&["migrate", "--print"]).stdout;
    let script = script.replace("delimiter //", "").replace("delimiter ;", "").replace(" //\n", ";\n");
    for stop_before in [
        "create table if not exists postbox_vacated",
        "create procedure postbox_claim",
        "insert into postbox_migrations",
    ] {
        world.db.run(&script[..script.find(stop_before).unwrap()]).await;
        world.cli(&["status"]).expect(1, &["is not installed"]);
    }
    let _sidecar = world.replica().await;
    world.db.send(json!({})).await;
    world.db.handle().await;
}

#[tokio::test]
async fn it_finds_unsafe_settings_and_a_transaction_that_holds_back_purge() {
    let database = Server::database().start_with("innodb-flush-log-at-trx-commit=2\nsync-binlog=0").await;
    let world = World::on(&database.url, &setting("POSTBOX_TEST_AMQP_URL")).await;
    let sidecar = world.start_inbox("").await;
    assert!(sidecar.log().contains("a crash loses messages"));
    world.db.run("start transaction with consistent snapshot").await;
    let ran = world.cli(&["check"]);
    assert!(!ran.expect(1, &["innodb_flush_log_at_trx_commit", "sync_binlog"]).stdout.contains("holds back purge"));
    tokio::time::sleep(Duration::from_secs(55)).await; // a transaction is long from a minute on
    until("it is reported", async || world.cli(&["check"]).stdout.contains("holds back purge")).await;
}

#[tokio::test]
async fn options_may_be_json_from_a_driver_or_from_json_object() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let escaped = world.db.quote(
        r#"{"message_id": "\u00e9\ud83d\ude00", "ordering_key": 47,
        "tenant": "null", "headers": {"a": "\ud83d\ude00"}}"#,
    );
    let built = "json_object('message_id', 'é😀', 'ordering_key', 47, 'tenant', 'null', 'routing_key', null, \
        'headers', json_object('a', '😀'))";
    for options in [&escaped, built] {
        assert_eq!(world.db.value::<String>(&format!("call postbox_send('events', '1', {options})")).await, "é😀");
        let properties = world.amqp.receive(&world.queue, 1).await.remove(0).properties;
        let headers = properties.headers().as_ref().unwrap().inner().values();
        let headers: Vec<_> = headers.map(|value| value.as_long_string().unwrap().to_string()).collect();
        assert_eq!(
            (properties.message_id().as_ref().unwrap().as_str(), headers),
            ("é😀", ["😀", "47", "null"].map(String::from).into())
        );
    }
    world.db.refuses("call postbox_send('events', '1', '[]')", "must be a JSON object").await;
}

#[tokio::test]
async fn a_grant_to_an_unknown_user_creates_none() {
    let world = World::new().await;
    world.configure(&inbox(""));
    world.cli(&["migrate", "--grant-sidecar", &world.queue]).expect(1, &["there is no such user"]);
    let printed = world.cli(&["migrate", "--print", "--from", "1", "--grant", &world.queue]).stdout;
    world.db.refuses(&printed, "user").await;
    assert_eq!(world.db.count(&format!("mysql.user where user = '{}'", world.queue)).await, 0);
}

#[tokio::test]
async fn a_ticket_that_others_have_overtaken_in_part_locks_only_the_rest() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("retry.first = '0s'").await;
    world.publish((0..3).map(|n| message(n, "{}"))).await;
    world.until_stored(3).await;
    let [slow, busy] = [world.connect().await, world.connect().await];
    let ticket = slow.next("orders", 3).await.unwrap().unwrap();
    world.db.until_state("2", "ready/1").await;
    world.db.run("update postbox.unfinished set due_at = due_at + 1e7 where id = 1").await;
    let _held = busy.claim().await;
    assert_eq!(world.db.handle().await.message_id, "2");

    slow.run("set innodb_lock_wait_timeout = 1; begin").await;
    assert_eq!(slow.column::<i64>(&slow.claiming(&ticket)).await, [1]);
    world.publish([message("new", "{}")]).await;
    world.until_stored(4).await;
}

#[tokio::test]
async fn lax_session_settings_neither_strand_nor_move_a_send() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    world.db.run("set foreign_key_checks = 0, sql_mode = '', time_zone = '+09:00'").await;
    world.db.refuses(&world.db.sending(json!({"outbox": "evnts"})), "known outboxes: events").await;
    world.db.refuses(&world.db.sending(json!({"deliver_at": "2030-01-01T00:00:00+00:00"})), "without an offset").await;
    world.db.run("insert into postbox.outbox (outbox, payload) values ('evnts', '{}')").await;
    world.cli(&["check"]).expect(1, &["`evnts`, which is no outbox"]);

    // MariaDB takes half a surrogate pair for text, and MySQL cuts the id there.
    let id = "concat(repeat(_binary'x', 250), x'eda080')";
    world
        .db
        .run(&format!("insert into postbox.outbox (outbox, payload, message_id) values ('events', '{{}}', {id})"))
        .await;
    world.db.send(json!({"message_id": "next"})).await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 2).await[1], "next");
}
