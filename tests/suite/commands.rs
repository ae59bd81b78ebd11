//! The operator's commands.

use crate::support::*;
use serde_json::{Value, json};

fn field(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// In `orders`: EVT-1 of acme is dead with EVT-2 behind it, EVT-3 of globex is dead, EVT-4 is done and has a conflict.
/// In `events`: OUT-1 is dead with OUT-2 behind it.
async fn troubled() -> (World, Sidecar) {
    let world = World::new().await;
    let orders = inbox("tenant = 'header:t'\nordering_key = 'json:/sku'");
    let sidecar = world.start(&(orders + "[outbox.events]\nrouting_key = '{q}.out'\nretry.max_attempts = 1")).await;
    let event =
        |id, tenant, sku, units| message(id, json!({"sku": sku, "units": units}).to_string()).header("t", tenant);
    let first = [event("EVT-1", "acme", "a", 1), event("EVT-2", "acme", "a", 2), event("EVT-3", "globex", "b", 3)];
    world.publish(first.into_iter().chain([event("EVT-4", "acme", "c", 7), event("EVT-4", "acme", "c", 9)])).await;
    world.db.until("exists (select from postbox.quarantined_messages)").await;
    world.db.kill_next("Unknown SKU a\n  at line 12").await;
    world.db.kill_next("timeout").await;
    world.db.handle().await;
    for id in ["OUT-1", "OUT-2"] {
        world.db.send(json!({"message_id": id, "ordering_key": "k"})).await;
    }
    world.db.until("(select count(distinct state) = 2 from postbox.outbox where state in ('dead', 'held'))").await;
    (world, sidecar)
}

#[tokio::test]
async fn status_and_list_say_what_is_stuck() {
    let (world, _sidecar) = troubled().await;
    let status = world.json(&["status"]);
    let columns = ["name", "pending", "dead", "quarantined", "held_keys", "served"].map(|name| field(&status, name));
    assert_eq!(json!(columns), json!([["orders", "events"], [1, 1], [2, 1], [1, 0], [2, 1], [true, true]]));
    world.db.until("(select count(active) = 2 from postbox.status)").await;
    world.cli(&["status", "order"]).expect(1, &["did you mean `orders`"]);

    for (arguments, expected) in [
        ("pending", json!(["EVT-2", "OUT-2"])),
        ("dead", json!(["EVT-1", "EVT-3", "OUT-1"])),
        ("quarantine", json!(["EVT-4"])),
        ("dead events", json!(["OUT-1"])),
        ("dead --side inbox --limit 1", json!(["EVT-1"])),
        ("dead --tenant globex", json!(["EVT-3"])),
        ("dead --key k", json!(["OUT-1"])),
        ("dead --reason unknown", json!(["EVT-1"])),
        ("dead --reason %", json!([])),
        ("dead --older-than 1h", json!([])),
        ("quarantine --newer-than 1h --reason conflict", json!(["EVT-4"])),
    ] {
        assert_eq!(
            field(&world.json(&format!("list {arguments}").split(' ').collect::<Vec<_>>()), "message_id"),
            expected,
            "{arguments}"
        );
    }
    world.cli(&["list", "dead"]).expect(0, &["MESSAGE ID", "EVT-1", "acme", "Unknown SKU a\n", "NO_ROUTE"]);
}

#[tokio::test]
async fn show_finds_a_message_wherever_it_is() {
    let (world, _sidecar) = troubled().await;
    world
        .cli(&["show", "EVT-1"])
        .expect(0, &["EVT-1 in inbox orders: dead", "attempt 1", "rejected: Unknown SKU a", "\"units\":1"]);
    world.cli(&["show", "EVT-2"]).expect(0, &["orders: held", "EVT-1, which is dead"]);
    world.cli(&["show", "OUT-2"]).expect(0, &["OUT-2 in outbox events: held", "OUT-1, which is dead"]);
    world
        .cli(&["show", "EVT-4"])
        .expect(0, &["orders: done", "finished", "orders: quarantined", "/units: was 7, is 9"]);
    world.cli(&["show", "EVT-99"]).expect(3, &["Not found"]);
    let shown = world.json(&["show", "EVT-4"]);
    assert_eq!(field(&shown, "state"), json!(["done", "quarantined"]));
    assert_eq!(shown[1]["original"]["payload"]["content"], r#"{"sku":"c","units":7}"#);
}

#[tokio::test]
async fn a_conflicts_differences_keep_every_digit() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    let bodies =
        [r#"{"a": [1, 123456789012345678901234567890], "b": 1}"#, r#"{"a": [1, 123456789012345678901234567891]}"#];
    world.publish(bodies.map(|body| message("1", body))).await;
    world.db.until("exists (select from postbox.quarantined_messages)").await;
    let expected =
        ["/a/1: was 123456789012345678901234567890, is 123456789012345678901234567891", "/b: was 1, is absent"];
    world.cli(&["show", "1"]).expect(0, &expected);
}

#[tokio::test]
async fn retry_gives_new_attempts_releases_the_key_and_is_recorded() {
    let (world, _sidecar) = troubled().await;
    world.cli(&["retry", "EVT-1"]).expect(0, &["Retried 1 message."]);
    assert_eq!(field(&world.json(&["list", "pending", "orders"]), "state"), json!(["ready", "held"]));
    assert_eq!(field(&world.json(&["status", "orders"]), "held_keys"), json!([1]));
    let claim = world.db.handle().await;
    assert_eq!((claim.message_id.as_str(), claim.attempt), ("EVT-1", 1));
    assert_eq!(world.db.handle().await.message_id, "EVT-2");
    world.cli(&["retry", "EVT-1"]).expect(3, &["No such message"]);
    world.cli(&["show", "EVT-1"]).expect(0, &["retry in inbox orders, by oncall@"]);

    let out = format!("{}.out", world.queue);
    world.amqp.declare(&out, &[]).await;
    world.cli(&["retry", "OUT-1"]).expect(0, &[]);
    assert_eq!(world.amqp.receive_ids(&out, 2).await, ["OUT-1", "OUT-2"]);
    let (role, at) = (world.db.engine.pick("postgres", "admin@%", "sqlite"), world.db.seconds("at"));
    let a_moment_ago = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - 300;
    let recorded =
        format!("postbox.operator_actions where action = 'retry' and role = '{role}' and {at} > {a_moment_ago}");
    assert_eq!(world.db.count(&recorded).await, 2);
}

#[tokio::test]
async fn discard_keeps_the_id_and_releases_the_key() {
    let (world, sidecar) = troubled().await;
    world.cli(&["discard", "EVT-2"]).expect(3, &["--state pending"]);
    world.cli(&["discard", "EVT-1"]).expect(0, &["Discarded 1 message."]);
    assert_eq!(world.db.handle().await.message_id, "EVT-2");
    world.publish([message("EVT-1", r#"{"sku":"a","units":1}"#).header("t", "acme")]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
    assert_eq!(world.db.state_of("EVT-1").await, "discarded/1");

    world.cli(&["discard", "EVT-4"]).expect(0, &["Discarded 1 message."]);
    assert_eq!(
        (world.db.state_of("EVT-4").await.as_str(), world.db.count("postbox.quarantined_messages").await),
        ("done/0", 0)
    );
    world.cli(&["discard", "OUT-1"]).expect(0, &[]);
    world.cli(&["show", "OUT-1"]).expect(3, &["discard in outbox events, by oncall@"]);
    assert_eq!(field(&world.json(&["status", "orders"]), "pending"), json!([0]));
}

#[tokio::test]
async fn a_bulk_change_needs_a_filter_and_consent() {
    let (world, _sidecar) = troubled().await;
    world.cli(&["discard"]).expect(2, &["Give a message id or a filter"]);
    world.cli(&["discard", "--state", "dead"]).expect(4, &["would discard 3 messages", "--yes"]);
    world.cli(&["discard", "--state", "dead", "--dry-run", "--yes"]).expect(0, &["EVT-3", "Would discard 3 messages."]);
    world.cli(&["discard", "--name", "ordres", "--yes"]).expect(1, &["did you mean `orders`"]);
    assert_eq!((world.json(&["list", "dead"]).len(), world.db.count("postbox.operator_actions").await), (3, 0));

    // `script` gives the command a terminal.
    let answer = |typed: &str| {
        let dialogue =
            format!("echo {typed} | script --quiet --return --command '{} retry --tenant globex' /dev/null", binary());
        Ran::from(std::process::Command::new("sh").args(["-c", &dialogue]).env("POSTBOX_CONFIG", world.config_path()))
    };
    answer("n").expect(4, &["EVT-3", "Really retry 1 message?"]);
    answer("y").expect(0, &["Retried 1 message."]);
    assert_eq!(field(&world.json(&["list", "dead"]), "message_id"), json!(["EVT-1", "OUT-1"]));
}

#[tokio::test]
async fn a_conflict_enters_only_as_a_new_event_by_flag() {
    let (world, sidecar) = troubled().await;
    world.cli(&["retry", "EVT-4"]).expect(4, &["Left 1 message: a conflict", "--as-new"]);
    world.cli(&["retry", "EVT-4", "--as-new"]).expect(0, &["Retried 1 message."]);
    assert_eq!(world.db.handle().await.json["units"], 9);
    world
        .publish(
            [7, 9].map(|units| message("EVT-4", json!({"sku": "c", "units": units}).to_string()).header("t", "acme")),
        )
        .await;
    sidecar.until_metric(&["duplicate"], 2).await;
    assert_eq!(world.db.count("postbox.quarantined_messages").await, 0);
}

#[tokio::test]
async fn after_the_config_is_fixed_one_retry_admits_all_that_lacked_an_id() {
    let world = World::new().await;
    const NINETY_DAYS: &str = "keep_ids_ms = 7776000000";
    let sidecar = world.start_inbox("keep_ids = '90d'").await;
    let celery = |n: usize| message("", r#"{"args": []}"#).header("id", &n.to_string());
    world.publish((0..2500).map(celery).chain([celery(0).header("eta", "later"), message("", "no id at all")])).await;
    world.db.until("(select count(*) = 2502 from postbox.quarantined_messages)").await;
    world
        .cli(&["list", "quarantine"])
        .expect(0, &["no message_id in property:message_id", "header:id", "json:/args", "first 100"]);
    world.cli(&["show", "--id", "quarantine:2502"]).expect(0, &["without an id", "no id at all"]);

    world.configure(&inbox("message_id = 'header:id'"));
    world
        .cli(&["retry", "--state", "quarantine", "--dry-run"])
        .expect(0, &["Would retry 2501 messages.", "Would leave 1 message"]);
    let retried = world.cli(&["retry", "--state", "quarantine", "--yes"]);
    retried.expect(
        4,
        &["Retried 2501 messages, of which 1 had been accepted", "Left 1 message: quarantined again: missing_identity"],
    );
    let stored = world.db.stored::<i32>().await;
    assert_eq!(stored, (0..2500).collect::<Vec<_>>());
    assert_eq!(
        world
            .db
            .count(&format!(
                "postbox.inboxes where {}",
                world.db.engine.pick("keep_ids = '90 days'", NINETY_DAYS, NINETY_DAYS)
            ))
            .await,
        1,
        "a command's config sets no policy"
    );
    drop(sidecar);
}

#[tokio::test]
async fn pause_holds_every_replica_and_every_claim_until_resume() {
    let world = World::new().await;
    let sidecars = [world.start(&(inbox("") + &outbox("") + "[outbox.orders]")).await, world.replica().await];
    world.publish([message("before", "{}")]).await;
    world.until_stored(1).await;
    world.cli(&["pause", "orders"]).expect(1, &["both an inbox and an outbox"]);
    for arguments in [&["pause", "orders", "--side", "inbox"][..], &["pause", "events"]] {
        world.cli(arguments).expect(0, &["Paused"]);
    }
    for sidecar in &sidecars {
        sidecar.until_metric(&["_paused"], 2).await;
    }
    world.publish([message("during", "{}")]).await;
    world.db.send(json!({})).await;
    assert!(world.db.claim_now(1).await.is_empty());
    assert_eq!((world.amqp.left_in(&world.queue).await, world.db.count("postbox.outbox").await), (1, 1));

    world.cli(&["resume", "orders", "--side", "inbox"]).expect(0, &[]);
    world.cli(&["resume", "events"]).expect(0, &[]);
    world.until_stored(3).await;
    assert_eq!(world.db.claim_now(9).await.len(), 3);
}

#[tokio::test]
async fn message_content_cannot_act_on_a_terminal_or_a_log() {
    const HOSTILE: &str = "x\x1b[2J\x1b]0;title\x07\u{9b}31m\r\u{202e}<script>";
    let world = World::new().await;
    let sidecar = world.start_inbox("tenant = 'header:t'\n[outbox.events]\nretry.max_attempts = 1").await;
    let hostile = |body: String| message(HOSTILE, body).header("t", HOSTILE).header(HOSTILE, HOSTILE);
    world
        .publish([
            hostile(json!({HOSTILE: 1}).to_string()),
            hostile(json!({HOSTILE: HOSTILE}).to_string()),
            hostile(HOSTILE.into()),
        ])
        .await;
    world.publish([message("", "{}").header(HOSTILE, "")]).await;
    world.db.kill_next(HOSTILE).await;
    world.db.send(json!({"message_id": HOSTILE, "routing_key": HOSTILE})).await;
    world
        .db
        .until(
            "(select count(*) = 3 from postbox.quarantined_messages) and (select state = 'dead' from postbox.outbox)",
        )
        .await;

    let mut printed = vec![sidecar.log()];
    for arguments in
        [&["list", "dead"][..], &["list", "quarantine"], &["show", HOSTILE], &["discard", HOSTILE, "--dry-run"]]
    {
        printed.push(world.cli(arguments).expect(0, &["<script>"]).stdout.clone());
        printed.push(world.cli(&[arguments, &["--json"]].concat()).stdout);
    }
    for output in printed {
        assert!(!output.contains(['\x1b', '\x07', '\u{9b}', '\r', '\u{202e}']), "{output:?}");
    }
    assert_eq!(world.json(&["list", "dead"])[0]["message_id"], HOSTILE);
}

#[tokio::test]
async fn completions_need_no_config() {
    let world = World::new().await;
    for shell in ["bash", "zsh", "fish"] {
        world.cli(&["completions", shell]).expect(0, &["discard", "dry-run"]);
    }
}
