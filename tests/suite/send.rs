//! What an application can put in the outbox, and what the broker then gets.

use crate::support::*;
use lapin::types::AMQPValue;

#[tokio::test]
async fn a_message_carries_its_properties_and_string_headers() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let send = r#"select postbox.send('events', '{"n":  1.0}', ordering_key => 'SKU-47', tenant => 'acme',
        message_type => 'stock.changed', correlation_id => 'c-1',
        headers => '{"text": "é", "number": 12345678901234567890.50, "nested": {"a": [true]},
                      "nothing": null, "tenant": "spoofed"}')"#;
    let id: String = world.db.value(send).await;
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
        [r#"nested={"a": [true]}"#, "number=12345678901234567890.50", "ordering_key=SKU-47", "tenant=acme", "text=é"]
    );
}

#[tokio::test]
async fn every_way_of_sending_works() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    world.db.run(r#"
        select postbox.send('events', '{"a":  1}'::json, headers => '{}'::json);
        select postbox.send('events', '{"a":  2}'::jsonb, headers => '{}'::jsonb);
        select postbox.send('events'::varchar, 'words'::varchar, content_type => 'text/plain',
                            headers => null::varchar);
        select postbox.send_bytes('events', '\x00ff');
        insert into postbox.outbox (outbox, payload) values ('events', '[5]');
        insert into postbox.outbox (outbox, payload_bytes, message_id, content_type, routing_key, headers, state, attempts)
        values ('events', '', null, '', '', 'null', null, null)"#).await;
    let received = world.amqp.receive(&world.queue, 6).await;
    let received: Vec<_> =
        received.iter().map(|d| (&d.data[..], d.properties.content_type().as_ref().unwrap().as_str())).collect();
    let (json, bytes) = ("application/json", "application/octet-stream");
    let expected: [(&[u8], _); 6] = [
        (br#"{"a":  1}"#, json),
        (br#"{"a": 2}"#, json),
        (b"words", "text/plain"),
        (b"\x00\xff", bytes),
        (b"[5]", json),
        (b"", bytes),
    ];
    assert_eq!(received, expected);
}

#[tokio::test]
async fn send_refuses_at_once_what_could_never_be_published() {
    let world = World::new().await;
    world.configure(&outbox(""));
    world.cli(&["migrate"]).expect(0, &[]);
    for (arguments, phrase) in [
        ("'event', '{}'", "no outbox 'event'; known outboxes: events"),
        ("'events', '{\"a\":'", "invalid input syntax for type json"),
        (
            "'events', 'x', content_type => 'application/cloudevents+json; charset=utf-8'",
            "invalid input syntax for type json",
        ),
        ("'events', null", "needs one payload"),
        ("'events', '{}', message_id => repeat('é', 128)", "message_id is longer than 255 bytes"),
        ("'events', '{}', routing_key => repeat('x', 256)", "routing_key is longer than 255 bytes"),
        ("'events', '{}', headers => jsonb_build_object(repeat('x', 256), 1)", "header name is longer"),
        ("'events', '{}', headers => '[]'", "must be a JSON object"),
        ("'events', '{}', ordering_key => 'a', deliver_at => now()", "cannot be combined with ordering_key"),
    ] {
        world.db.refuses(&format!("select postbox.send({arguments})"), phrase).await;
    }
    world
        .db
        .refuses("insert into postbox.outbox (outbox, payload) values ('other', '{}')", "known outboxes: events")
        .await;
    assert_eq!(world.db.count("postbox.outbox").await, 0);
}

#[tokio::test]
async fn deliver_at_holds_a_message_until_then() {
    let world = World::new().await;
    let _sidecar = world.start_outbox("").await;
    let due: String = world
        .db
        .value(
            "
        select postbox.send('events', '{}', message_id => 'tomorrow', deliver_at => now() + '1 day');
        select postbox.send('events', '{}', message_id => 'soon', deliver_at => now() + '2 s');
        select postbox.send('events', '{}', message_id => 'now');
        select (now() + '2 s')::text",
        )
        .await;
    assert_eq!(world.amqp.receive_ids(&world.queue, 2).await, ["now", "soon"]);
    assert!(world.db.value::<bool>(&format!("select now() >= '{due}'")).await);
    world.db.until("(select array_agg(message_id) = '{tomorrow}' from postbox.outbox)").await;
}

#[tokio::test]
async fn traceparent_passes_through_both_directions() {
    const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let world = World::new().await;
    let _sidecar = world.start(&(inbox("") + &outbox(""))).await;
    world.publish([message("1", "{}").header("traceparent", TRACEPARENT).header("tracestate", "a=b")]).await;
    world.until_stored(1).await;
    world
        .db
        .run(
            "select postbox.send('events', '{}', message_id => '2', headers => c.headers), postbox.complete(c.id)
                  from postbox.claim('orders') c",
        )
        .await;
    world.until_stored(2).await;
    let carried =
        "begin; select array[headers ->> 'traceparent', headers ->> 'tracestate'] from postbox.claim('orders')";
    assert_eq!(world.db.value::<Vec<String>>(carried).await, [TRACEPARENT, "a=b"]);
}
