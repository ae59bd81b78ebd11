//! The recipes of docs/producers.md, with messages that are shaped like a producer's but do not come from it.

use crate::support::*;
use serde_json::{Value, json};

const ID: &str = "0b9f0c1e-6a52-4d0e-9d57-3f1c2a7e8b44";
const OTHER_ID: &str = "7d3e5a90-12bc-4f6d-8e21-c4b5a6978f00";

/// `shape` makes a message from an id, a payload and a time of sending. `labels` are the expected type, tenant and
/// source.
async fn check(heading: &str, labels: [Option<&str>; 3], shape: impl Fn(&str, Value, &str) -> Message) {
    let section = include_str!("../../docs/producers.md").split_once(&format!("\n## {heading}\n")).unwrap().1;
    let recipe = section.split("```").nth(1).unwrap().split_once("]\n").unwrap().1;
    let world = World::new().await;
    let sidecar = world.start_inbox(recipe).await;
    let sent = [(ID, 7, "09:00"), (ID, 7, "09:05"), (OTHER_ID, 7, "09:05"), (ID, 9, "09:10")];
    world.publish(sent.map(|(id, units, time)| shape(id, json!({"units": units}), time))).await;
    sidecar.until_metric(&["quarantined_total", "conflict"], 1).await;
    assert_eq!(sidecar.metric(&["duplicate"]).await, Some(1.0));
    assert_eq!(world.db.stored::<String>().await, [ID, OTHER_ID]);
    let row = world.db.claim().await.row;
    let found = ["message_type", "tenant", "source"].map(|name| row.named::<Option<String>>(name));
    assert_eq!(found.each_ref().map(Option::as_deref), labels);
}

fn typed(id: &str, data: &Value, kind: &str) -> Message {
    message(id, data.to_string()).with(|properties| properties.with_type(kind.into()))
}

#[tokio::test]
async fn cloudevents_in_the_amqp_bindings_spellings() {
    for prefix in ["cloudEvents_", "cloudEvents:"] {
        check("CloudEvents, binary", [Some("reserved"), None, Some("/eu")], |id, data, time| {
            let attributes = [("id", id), ("source", "/eu"), ("type", "reserved"), ("time", time)];
            let add = |sent: Message, (name, value)| sent.header(&format!("{prefix}{name}"), value);
            attributes.into_iter().fold(message("", data.to_string()), add)
        })
        .await;
    }
}

#[tokio::test]
async fn nestjs() {
    check("NestJS", [Some("reserved"), None, None], |id, mut data, _| {
        data["eventId"] = id.into();
        message("", json!({"pattern": "reserved", "data": data}).to_string())
    })
    .await;
}

#[tokio::test]
async fn spring_amqp() {
    check("Spring AMQP", [Some("shop.Reserved"), None, None], |id, data, _| {
        let sent = message(id, data.to_string()).header("__TypeId__", "shop.Reserved");
        sent.with(|properties| properties.with_content_encoding("UTF-8".into()))
    })
    .await;
}

#[tokio::test]
async fn masstransit() {
    const KIND: &str = "urn:message:Shop:Reserved";
    check("MassTransit", [Some(KIND), None, None], |id, data, time| {
        let envelope = json!({"messageId": id, "messageType": [KIND], "message": data, "sentTime": time});
        // The later copies have the id only in the envelope.
        message(if time == "09:00" { id } else { "" }, format!("{envelope:#}"))
    })
    .await;
}

#[tokio::test]
async fn nservicebus() {
    check("NServiceBus", [Some("Shop.Reserved"), None, None], |id, data, time| {
        typed(id, &data, "Shop.Reserved").header("NServiceBus.TimeSent", time)
    })
    .await;
}

#[tokio::test]
async fn wolverine() {
    check("Wolverine", [Some("Shop.Reserved"), Some("acme"), None], |id, data, time| {
        typed(id, &data, "Shop.Reserved").header("tenant-id", "acme").header("sent-at", time)
    })
    .await;
}

#[tokio::test]
async fn cap() {
    check("CAP", [Some("shop.reserved"), None, None], |id, data, time| {
        // The later copies have the id only in the header.
        let sent = message(if time == "09:00" { id } else { "" }, data.to_string());
        sent.header("cap-msg-id", id).header("cap-msg-name", "shop.reserved").header("cap-senttime", time)
    })
    .await;
}

#[tokio::test]
async fn watermill() {
    check("Watermill", [None; 3], |id, data, _| message("", data.to_string()).header("_watermill_message_uuid", id))
        .await;
}

#[tokio::test]
async fn debezium() {
    check("Debezium outbox", [None; 3], |id, data, _| message("", data.to_string()).header("id", id)).await;
}
