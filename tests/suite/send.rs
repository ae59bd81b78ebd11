//! What an application can put in the outbox, and what the broker then gets.

use crate::support::*;
use lapin::types::AMQPValue;
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

#[tokio::test]
async fn a_message_carries_its_properties_and_string_headers() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let headers = r#"{"text": "é😀", "number": 12345678901234567890.50, "nested": {"a": [true]},
                      "nothing": null, "tenant": "spoofed"}"#;
    let send = json!({
        "payload": r#"{"n":  1.0}"#, "ordering_key": "SKU-47", "tenant": "acme", "message_type": "stock.changed",
        "correlation_id": "c-1", "headers": headers,
    });
    // On SQLite an INSERT into a view returns nothing.
    let read_id = world.db.engine.pick("", "", "select message_id from postbox_outbox;");
    let id: String = world.db.value(&format!("begin; {}; {read_id} commit", world.db.sending(send))).await;
    let delivery = world.amqp.receive(&world.queue, 1).await.remove(0);
    let properties = &delivery.properties;
    assert_eq!(delivery.data, br#"{"n":  1.0}"#);
    assert_eq!((id.len(), properties.delivery_mode()), (36, &Some(2)));
    let texts = [properties.message_id(), properties.kind(), properties.content_type(), properties.correlation_id()];
    assert_eq!(texts.map(|text| text.as_ref().unwrap().as_str()), [&id, "stock.changed", "application/json", "c-1"]);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(properties.timestamp().unwrap().abs_diff(now) < 120);
    let text = |(name, value): (_, &AMQPValue)| format!("{name}={}", value.as_long_string().unwrap());
    assert_eq!(
        properties.headers().as_ref().unwrap().inner().iter().map(text).collect::<Vec<_>>(),
        [r#"nested={"a": [true]}"#, "number=12345678901234567890.50", "ordering_key=SKU-47", "tenant=acme", "text=é😀"]
    );
}

#[tokio::test]
async fn send_refuses_at_once_what_could_never_be_published() {
    let world = World::new().await;
    world.configure(&outbox(""));
    world.cli(&["migrate"]).expect(0, &[]);
    let not_json = world.db.engine.pick("invalid input syntax for type json", "is not JSON", "is not JSON");
    for (arguments, phrase) in [
        (json!({"outbox": "Events"}), "; known outboxes: events"),
        (json!({"payload": "{\"a\":"}), not_json),
        (json!({"payload": "x", "content_type": "Application/CloudEvents+JSON; charset=utf-8"}), not_json),
        (json!({"payload": null}), "needs one payload"),
        (json!({"message_id": "é".repeat(128)}), "message_id is longer than 255 bytes"),
        (json!({"routing_key": "x".repeat(256)}), "routing_key is longer than 255 bytes"),
        (json!({"tenant": "x".repeat(5000)}), "tenant is longer than 255 bytes"),
        (json!({"headers": {"x".repeat(256): 1}}), "header name is longer"),
        (json!({"headers": []}), "must be a JSON object"),
        (json!({"ordering_key": "a", "deliver_at": "2030-01-01 00:00:00"}), "cannot be combined with ordering_key"),
        (json!({"ordering_kye": "a"}), world.db.engine.pick("does not exist", "ordering_kye", "ordering_kye")),
    ] {
        world.db.refuses(&world.db.sending(arguments), phrase).await;
    }
    let plain = "insert into postbox.outbox (outbox, payload) values";
    world
        .db
        .refuses(
            &format!("{plain} ('other', '{{}}')"),
            world.db.engine.pick("known outboxes", "no such outbox", "known outboxes"),
        )
        .await;
    world.db.refuses(&format!("{plain} ('events', 'x')"), not_json).await;
    assert_eq!(world.db.count("postbox.outbox").await, 0);
}

#[tokio::test]
async fn deliver_at_holds_a_message_until_then() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let send = async |id: &str, time: Option<SystemTime>| {
        let zone = world.db.engine.pick("Z", "", "Z");
        let time = time.map(|time| humantime::format_rfc3339_micros(time).to_string().replace('Z', zone));
        world.db.send(json!({"message_id": id, "deliver_at": time})).await;
    };
    send("tomorrow", Some(SystemTime::now() + Duration::from_secs(86_400))).await;
    send("now", None).await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, ["now"]);
    let soon = SystemTime::now() + Duration::from_secs(2);
    send("soon", Some(soon)).await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 1).await, ["soon"]);
    assert!(SystemTime::now() >= soon);
    world.db.until("(select count(*) = 1 and max(message_id) = 'tomorrow' from postbox.outbox)").await;
}

#[tokio::test]
async fn traceparent_passes_through_both_directions() {
    const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let world = World::new().await;
    let _sidecar = world.start(&(inbox("") + &outbox(""))).await;
    world.publish([message("1", "{}").header("traceparent", TRACEPARENT).header("tracestate", "a=b")]).await;
    let claim = world.db.claim().await;
    world.db.send(json!({"message_id": "2", "headers": claim.row.named::<Value>("headers")})).await;
    world.db.complete(&claim).await;
    let carried: Value = world.db.claim().await.row.named("headers");
    assert_eq!([&carried["traceparent"], &carried["tracestate"]], [TRACEPARENT, "a=b"]);
}

#[tokio::test]
async fn bytes_text_and_plain_inserts_are_published_as_given() {
    let world = World::new().await;
    let (_sidecar, db) = (world.start_outbox("").await, &world.db);
    db.send(json!({"payload": "words \\ ' 😀", "content_type": "text/plain", "headers": null, "tenant": null})).await;
    db.send(json!({"bytes": [0, 255]})).await;
    db.run("insert into postbox.outbox (outbox, payload) values ('events', '[5]'), ('events', '[6]')").await;
    // As ORMs write a column that is not set.
    db.run(
        "insert into postbox.outbox (outbox, payload_bytes, message_id, content_type, routing_key, ordering_key, \
         headers)
         values ('events', '', null, '', '', '', 'null'), ('events', '', '', null, null, null, null)",
    )
    .await;
    let received = world.amqp.receive(&world.queue, 6).await;
    let text = |text: &Option<lapin::types::ShortString>| text.as_ref().unwrap().to_string();
    let ids: std::collections::HashSet<_> = received.iter().map(|d| text(d.properties.message_id())).collect();
    assert!(ids.len() == 6 && ids.iter().all(|id| id.len() == 36), "{ids:?}");
    assert!(received.iter().all(|delivery| delivery.properties.headers().is_none()));
    let (json, bytes) = ("application/json", "application/octet-stream");
    let expected: [(&[u8], _); 6] = [
        ("words \\ ' 😀".as_bytes(), "text/plain"),
        (b"\x00\xff", bytes),
        (b"[5]", json),
        (b"[6]", json),
        (b"", bytes),
        (b"", bytes),
    ];
    let received: Vec<_> = received.iter().map(|d| (&d.data[..], text(d.properties.content_type()))).collect();
    assert_eq!(received, expected.map(|(body, kind)| (body, kind.to_owned())));
}
