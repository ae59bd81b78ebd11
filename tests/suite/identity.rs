//! Which deliveries are one event, and which are kept from the application.

use crate::support::*;
use lapin::types::AMQPValue;

const RESERVE_7: &str = r#"{"sku": "SKU-47", "units": 7}"#;
const RESERVE_9: &str = r#"{"sku": "SKU-47", "units": 9}"#;

async fn reasons(world: &World, count: usize) -> Vec<String> {
    world.db.until(&format!("(select count(*) from postbox.quarantined_messages) = {count}")).await;
    world.db.column("select reason from postbox.quarantined_messages order by id").await
}

#[tokio::test]
async fn a_redelivered_event_applies_once_across_a_restart() {
    let world = World::new().await;
    world.db.run("create table stock as select 'SKU-47' as sku, 19 as available").await;
    let work = async || {
        for claim in world.db.claim_now(1).await {
            world.db.run(&format!("update stock set available = available - {}", claim.json["units"])).await;
            world.db.complete(&claim).await;
        }
    };
    let sidecar = world.start_inbox("").await;
    world.publish(vec![message("EVT-47", RESERVE_7).header("timestamp", "09:00"); 2]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
    work().await;
    sidecar.stop().await;

    let sidecar = world.replica().await;
    world.publish([message("EVT-47", RESERVE_7).header("timestamp", "09:05")]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
    work().await;
    sidecar.stop().await;
    assert_eq!(world.db.value::<i32>("select available from stock").await, 12);
    assert_eq!(world.db.count("postbox.inbox_messages").await, 1);
    assert_eq!(world.amqp.left_in(&world.queue).await, 0);
}

#[tokio::test]
async fn other_content_under_one_id_is_a_conflict_even_in_one_batch() {
    // A batch is whatever has arrived, which is nearly always both.
    let mut in_one_batch = None;
    until("both are in one batch", async || {
        let world = World::new().await;
        world.start_inbox("").await.stop().await;
        world.publish([message("EVT-47", RESERVE_7), message("EVT-47", RESERVE_9).header("scanner", "b")]).await;
        let sidecar = world.replica().await;
        sidecar.until_metric(&["quarantined_total", "conflict"], 1).await;
        let batches = sidecar.metric(&["inbox_batch_messages_count"]).await;
        in_one_batch = Some((world, sidecar));
        batches == Some(1.0)
    })
    .await;
    let (world, sidecar) = in_one_batch.unwrap();
    world.publish([message("EVT-47", RESERVE_9)]).await;
    sidecar.until_metric(&["quarantined_total", "conflict"], 2).await;

    assert_eq!(sidecar.metric(&["duplicate"]).await, Some(0.0));
    assert_eq!(world.db.handle().await.json["units"], 7);
    let kept = world.db.run("select reason, copies, payload, headers from postbox.quarantined_messages").await;
    assert_eq!(
        (kept.len(), [0, 1, 2].map(|column| kept[0].get::<String>(column))),
        (1, ["conflict", "2", RESERVE_9].map(String::from))
    );
    assert_eq!(kept[0].get::<serde_json::Value>(3)["scanner"], "b");
}

#[tokio::test]
async fn a_conflict_can_be_dead_lettered_after_it_is_recorded() {
    let world = World::new().await;
    let dead_letters = format!("{}.dead", world.queue);
    world.amqp.declare(&dead_letters, &[]).await;
    let sidecar = world
        .start(
            "[inbox.orders]
             queue = '{q}'
             on_conflict = 'dead_letter'
             declare.arguments = { x-dead-letter-exchange = '', x-dead-letter-routing-key = '{q}.dead' }",
        )
        .await;
    world
        .publish([
            message("EVT-47", RESERVE_7),
            message("EVT-47", RESERVE_9),
            message("EVT-48", "{}"),
            message("", "{}"),
        ])
        .await;
    assert_eq!(world.amqp.receive(&dead_letters, 1).await[0].data, RESERVE_9.as_bytes());
    assert_eq!(reasons(&world, 2).await, ["conflict", "missing_identity"]);
    world.until_stored(2).await;
    sidecar.stop().await;
    assert_eq!((world.amqp.left_in(&world.queue).await, world.amqp.left_in(&dead_letters).await), (0, 0));
}

#[tokio::test]
async fn tenant_source_revision_and_letter_case_tell_events_apart() {
    let world = World::new().await;
    let sidecar = world.start_inbox("tenant = 'header:t'\nsource = 'header:s'\nrevision = 'header:r'").await;
    let event = |id, [tenant, source, revision]: [&str; 3]| {
        message(id, "{}").header("t", tenant).header("s", source).header("r", revision)
    };
    let mut events = vec![
        event("a", ["t", "s", "1"]),
        event("a", ["u", "s", "1"]),
        event("a", ["t", "z", "1"]),
        event("a", ["t", "s", "2"]),
    ];
    events.extend(["A", "a ", "a😀", "a😁"].map(|id| event(id, ["t", "s", "1"])));
    events.extend([event("a", ["ts", "s", "1"]), event("a", ["t", "ss", "1"])]);
    world.publish(events.iter().chain(&events).cloned()).await;
    sidecar.until_metric(&["duplicate"], events.len()).await;
    assert_eq!(world.db.count("postbox.inbox_messages").await, events.len() as i64);
}

#[tokio::test]
async fn a_sender_may_send_only_for_its_tenants() {
    let world = World::new().await;
    let sidecar = world.start_inbox("tenant = 'header:t'\nsenders = { postbox = ['acme'], other = ['globex'] }").await;
    let from_us =
        |id, tenant| message(id, "{}").header("t", tenant).with(|properties| properties.with_user_id("postbox".into()));
    world.publish([from_us("1", "acme"), from_us("2", "globex"), message("3", "{}").header("t", "acme")]).await;
    assert_eq!(reasons(&world, 2).await, ["forbidden_tenant"; 2]);
    assert_eq!(world.db.column::<String>("select message_id from postbox.inbox_messages").await, ["1"]);
    sidecar.stop().await;

    // An unknown sender cannot even make a duplicate.
    let _sidecar = world.start_inbox("tenant = 'header:t'\nsenders = { other = ['acme'] }").await;
    world.publish([from_us("1", "acme")]).await;
    assert_eq!(reasons(&world, 3).await, ["forbidden_tenant"; 3]);
}

#[tokio::test]
async fn an_id_is_text_or_a_whole_number_from_the_first_selector_that_has_one() {
    let world = World::new().await;
    let sidecar = world.start_inbox("message_id = ['header:id', 'json:/a~1b/0']\nfingerprint = 'json:/same'").await;
    let in_body = |id: &str| message("", format!(r#"{{"same": 1, "a/b": [{id}]}}"#));
    let huge = "123456789012345678901234567890";
    world.publish([in_body("47"), in_body("\"47\""), in_body("1").field("id", AMQPValue::ShortShortInt(47))]).await;
    world.publish([in_body(huge).header("id", ""), in_body(&format!("\"{huge}\"")).field("id", AMQPValue::Void)]).await;
    world.publish(["null", "\"\"", ""].map(in_body)).await;
    world
        .publish(["4.7", "[47]", "{}", "true", "\"a\\u0000\"", &format!("\"{}\"", "x".repeat(3000))].map(in_body))
        .await;
    world.publish([message("", "not JSON")]).await;

    let expected = [&["missing_identity"; 3][..], &["invalid_identity"; 6], &["undecodable"]].concat();
    assert_eq!(reasons(&world, 10).await, expected);
    assert_eq!(
        world.db.column::<String>("select message_id from postbox.inbox_messages order by id").await,
        ["47", huge]
    );
    sidecar.until_metric(&["duplicate"], 3).await;
}

#[tokio::test]
async fn the_routing_key_and_the_body_can_be_the_identity() {
    let world = World::new().await;
    let sidecar =
        world.start_inbox("message_id = 'body_hash'\nsource = 'routing_key'\nmessage_type = 'header:kind'").await;
    world.publish([message("", "abc").header("kind", "note"), message("", "abc"), message("", "abd")]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
    world.until_stored(2).await;
    let first = "select message_id, source, message_type from postbox.inbox_messages order by id limit 1";
    let sha256_of_abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(world.db.row::<String>(first).await, [sha256_of_abc, &world.queue, "note"]);
}

#[tokio::test]
async fn a_fingerprint_covers_the_chosen_values_and_a_new_rule_makes_no_conflicts() {
    let world = World::new().await;
    let sidecar = world.start_inbox("fingerprint = 'json:/data'").await;
    let bodies =
        [r#"{"time":1,"data":{"a":1,"b":2}}"#, r#"{"data": {"b": 2, "a": 1}, "time": 2}"#, r#"{"data":{"a":1,"b":3}}"#];
    world.publish(bodies.map(|body| message("1", body))).await;
    // Without any of the chosen values, the body decides.
    world.publish([message("2", "[1]"), message("2", "[2]")]).await;
    assert_eq!(reasons(&world, 2).await, ["conflict"; 2]);
    sidecar.until_metric(&["duplicate"], 1).await;
    sidecar.stop().await;

    let sidecar = world.start_inbox("").await;
    world.publish([message("1", bodies[0])]).await;
    sidecar.until_metric(&["duplicate"], 1).await;
}

#[tokio::test]
async fn stored_fingerprints_keep_their_meaning() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("fingerprint = ['json:/n', 'json:/o', 'header:h', 'json:/absent']").await;
    world
        .publish([
            message("1", r#"{"n": 7, "o": {"a": [1.5, "x", null]}}"#).field("h", AMQPValue::Boolean(true)),
            message("2", "abc"),
        ])
        .await;
    world.until_stored(2).await;
    let stored = world.db.run("select fingerprint_rule, fingerprint from postbox.messages order by id").await;
    assert_eq!(
        Vec::from_iter(stored.iter().map(|row| format!(
            "{} {}",
            row.get::<i32>(0),
            hex::encode(row.get::<Vec<u8>>(1))
        ))),
        ["1337933529 3e88a60034fca16a8928772442fc2d80", "1337933529 ba7816bf8f01cfea414140de5dae2223"]
    );
}

#[tokio::test]
async fn changed_selectors_are_refused_until_an_operator_confirms_them() {
    let world = World::new().await;
    // While nothing is stored, any selectors will do. A fallback may be added later too.
    world.start_inbox("message_id = 'header:other'").await.stop().await;
    let old = world.start_inbox("").await;
    world.publish([message("1", "{}").header("id", "a")]).await;
    world.until_stored(1).await;
    world.start_inbox("message_id = ['property:message_id', 'header:id']").await.stop().await;

    world.configure(&inbox("message_id = 'header:id'"));
    let new = world.launch(&[]).await;
    new.until_state("orders", "postbox confirm orders").await;
    world
        .cli(&["check"])
        .expect(1, &["message_id is property:message_id or header:id in the database and header:id in this"]);
    world.cli(&["confirm", "orders"]).expect(0, &[]);

    // The sidecar with the old selectors is still subscribed, and must not store this under them.
    new.stop().await;
    world.publish([message("2", "{}").header("id", "b")]).await;
    old.until_state("orders", "postbox confirm orders").await;
    let _new = world.replica().await;
    world.until_stored(2).await;
    assert_eq!(
        world.db.column::<String>("select message_id from postbox.inbox_messages order by id").await,
        ["1", "b"]
    );
    assert_eq!(world.db.count("postbox.operator_actions where action = 'confirm' and actor like 'oncall@%'").await, 1);
}

#[tokio::test]
async fn names_that_differ_only_in_case_a_trailing_space_or_an_emoji_stay_distinct_everywhere() {
    const NAMES: [&str; 5] = ["a", "A", "a ", "a😀", "a😁"];
    let world = World::new().await;
    let _sidecar = world
        .start_outbox(
            "retry.max_attempts = 1\n[inbox.orders]\nqueue = '{q}.in'\ndeclare = {}\nordering_key = 'header:key'",
        )
        .await;
    let incoming = NAMES.map(|name| message(name, "{}").header("key", name));
    world.amqp.publish("", &format!("{}.in", world.queue), incoming).await;
    world.until_stored(NAMES.len()).await;
    assert_eq!(world.db.handle_now(9).await, NAMES, "each has a key of its own");

    world.db.send(serde_json::json!({"message_id": "a", "ordering_key": "a", "routing_key": "nowhere"})).await;
    world.db.until("exists (select from postbox.outbox where state = 'dead')").await;
    for name in &NAMES[1..] {
        world.db.send(serde_json::json!({"message_id": name, "ordering_key": name})).await;
    }
    assert_eq!(world.amqp.receive_ids(&world.queue, 4).await, NAMES[1..]);
    world.db.until("(select count(*) from postbox.outbox) = 1").await;
    for name in NAMES {
        let shown = world.json(&["show", name]);
        assert!(shown.len() == 1 + usize::from(name == "a") && shown.iter().all(|story| story["message_id"] == name));
    }
}
