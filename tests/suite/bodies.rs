//! Whatever the broker delivers arrives whole, and never holds up its neighbours.

use crate::support::*;
use flate2::{Compression, read};
use lapin::types::{AMQPValue, DecimalValue, FieldTable};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::io::Read;

fn all_of(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

fn gzipped(id: &str, body: impl Read) -> Message {
    message(id, all_of(read::GzEncoder::new(body, Compression::fast())))
        .with(|properties| properties.with_content_encoding("gzip".into()))
}

fn as_json(Claim { row, .. }: &Claim) -> Value {
    let value = |name| match name {
        "headers" | "properties" => row.named(name),
        _ => json!(row.named::<Option<String>>(name)),
    };
    row.names().map(|name| (name, value(name))).collect()
}

#[tokio::test]
async fn any_body_arrives_intact() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    // MariaDB's default max_allowed_packet is 16 MiB.
    let mut large = vec![0; world.db.engine.pick(16, 15, 16) << 20];
    fastrand::Rng::with_seed(1).fill(&mut large);
    // Whether it can be read as text, and as jsonb.
    let bodies: [(&[u8], bool, bool); 10] = [
        (b"", true, false),
        (b"\xff\xfe\x00\x01", false, false),
        (b"plain words", true, false),
        (b"a\0b", false, false),
        (br#"{"a": "\u0000"}"#, true, false),
        (br#"{"a": "\ud800"}"#, true, false),
        (b"[1e999999]", true, false),
        ("{\"ok\": \"é😀\"}\r\n".as_bytes(), true, true),
        (b"\xef\xbb\xbf{\"after\": \"a byte order mark\"}", true, true),
        (&large, false, false),
    ];
    world.publish(bodies.iter().enumerate().map(|(n, (body, ..))| message(n, *body))).await;
    world.until_stored(bodies.len()).await;
    let read = |Claim { row, .. }: Claim| {
        let has = |column| row.named::<Option<String>>(column).is_some();
        (Sha256::digest(row.named::<Vec<u8>>("payload")).to_vec(), has("payload_text"), has("payload_json"))
    };
    let mut claims = world.db.claim_now(100).await;
    claims.sort_by_key(|claim| claim.message_id.parse::<usize>().unwrap());
    let found: Vec<_> = claims.into_iter().map(read).collect();
    assert_eq!(found, bodies.map(|(body, text, json)| (Sha256::digest(body).to_vec(), text, json)));
}

#[tokio::test]
async fn every_header_type_and_property_arrives() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    let mut nested = FieldTable::default();
    nested.insert("inner".into(), AMQPValue::LongInt(1));
    let headers = [
        (AMQPValue::Boolean(true), json!(true)),
        (AMQPValue::ShortShortInt(-8), json!(-8)),
        (AMQPValue::ShortShortUInt(200), json!(200)),
        (AMQPValue::ShortInt(-300), json!(-300)),
        (AMQPValue::ShortUInt(60_000), json!(60_000)),
        (AMQPValue::LongInt(-70_000), json!(-70_000)),
        (AMQPValue::LongUInt(4_000_000_000), json!(4_000_000_000u32)),
        (AMQPValue::LongLongInt(i64::MIN), json!(i64::MIN)),
        (AMQPValue::Float(1.5), json!(1.5)),
        (AMQPValue::Double(-0.25), json!(-0.25)),
        (AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 }), json!(19.99)),
        (AMQPValue::LongString("é".into()), json!("é")),
        (AMQPValue::LongString(b"a\0".to_vec().into()), json!({"base64": "YQA="})),
        (AMQPValue::ByteArray(vec![0xff].into()), json!({"base64": "/w=="})),
        (AMQPValue::Timestamp(1_700_000_000), json!(1_700_000_000)),
        (AMQPValue::FieldArray(vec![AMQPValue::Void, AMQPValue::Boolean(false)].into()), json!([null, false])),
        (AMQPValue::FieldTable(nested), json!({"inner": 1})),
        (AMQPValue::Void, json!(null)),
    ];
    let sent = headers
        .iter()
        .enumerate()
        .fold(message("1", "{}"), |sent, (n, (value, _))| sent.field(&n.to_string(), value.clone()));
    let sent = sent.with(|properties| {
        (properties.with_content_type("application/json".into()).with_type("reserve".into()).with_priority(3))
            .with_correlation_id("c-1".into())
            .with_reply_to("answers".into())
            .with_timestamp(1_700_000_001)
    });
    world.publish([sent]).await;
    world.until_stored(1).await;

    let claim = world.db.claim().await;
    let all = "id attempt tenant source message_id revision ordering_key message_type content_type routing_key headers \
               properties payload payload_text payload_json received_at";
    assert_eq!(claim.row.names().collect::<Vec<_>>().join(" "), all);
    let claim = as_json(&claim);
    for (n, (_, expected)) in headers.iter().enumerate() {
        assert_eq!(claim["headers"].get(n.to_string()), Some(expected), "header {n}");
    }
    let properties = json!({
        "content_type": "application/json", "type": "reserve", "priority": 3, "correlation_id": "c-1",
        "reply_to": "answers",
        "timestamp": 1_700_000_001, "message_id": "1", "delivery_mode": 2, "exchange": "",
    });
    assert_eq!(claim["properties"], properties);
    let columns =
        ["message_type", "content_type", "routing_key", "tenant", "payload_text"].map(|name| claim[name].clone());
    assert_eq!(json!(columns), json!(["reserve", "application/json", world.queue, null, "{}"]));
}

#[tokio::test]
async fn names_that_are_not_utf8_and_deep_headers_do_not_wedge_the_queue() {
    let world = World::new().await;
    let _sidecar = world.start_inbox("").await;
    world.amqp.bind(&world.queue, "#", &world.queue).await;
    let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let with_headers = |table: &[u8], id: u8| [&[0x20, 0x80][..], &sized(table), &[1, id]].concat();
    let deep = (0..2000).fold(b"V".to_vec(), |inner, _| [b"A", &sized(&inner)[..]].concat());
    for (key, properties) in [
        (&b"key"[..], b"\x04\x80\x02\xff\xfe\x01a".to_vec()),
        (b"\xff\xfe", b"\x00\x80\x01b".to_vec()),
        (b"key", with_headers(b"\x01\xfft\x01", b'c')),
        (b"key", with_headers(&[b"\x04deep", &deep[..]].concat(), b'd')),
        (b"key", b"\x00\x80\x02\xff\xfe".to_vec()),
    ] {
        world.amqp.publish_raw(&world.queue, key, &properties, b"{}").await;
    }
    world.publish([message("e", "{}")]).await;
    world.until_stored(5).await;

    let claims: Vec<Value> = world.db.claim_now(9).await.iter().map(as_json).collect();
    assert_eq!(claims[0]["properties"]["correlation_id"], json!({"base64": "//4="}));
    assert_eq!(claims[1]["routing_key"], "\\xff\\xfe");
    assert_eq!(claims[2]["headers"]["\\xff"], true);
    assert!(claims[3]["headers"]["deep"].is_array());
    let kept = world.db.run("select reason, properties from postbox.quarantined_messages").await;
    assert_eq!((kept.len(), kept[0].get::<String>(0).as_str()), (1, "invalid_identity"));
    assert_eq!(kept[0].get::<Value>(1)["message_id"]["base64"], "//4=");
}

#[tokio::test]
async fn selectors_and_applications_see_the_decompressed_body() {
    let world = World::new().await;
    let sidecar = world.start_inbox("message_id = 'json:/id'").await;
    let body = br#"{"id": 1}"#;
    let zlib = all_of(read::ZlibEncoder::new(&body[..], Compression::best()));
    let first = gzipped("", &body[..]);
    world
        .publish([
            first.clone(),
            message("", zlib.clone()).header("compression", "application/x-gzip"),
            message("", body),
        ])
        .await;
    world.publish([message("", &zlib[..zlib.len() - 6]).header("compression", "zlib")]).await;
    sidecar.until_metric(&["quarantined_total", "undecodable"], 1).await;
    assert_eq!(sidecar.metric(&["duplicate"]).await, Some(2.0));
    let row = world.db.claim().await.row;
    assert_eq!((row.named::<Vec<u8>>("payload"), row.named::<Vec<u8>>("payload_text")), (first.body, body.to_vec()));
}

#[tokio::test]
async fn bombs_and_oversize_bodies_are_quarantined_whole() {
    let world = World::new().await;
    let sidecar = world.start_inbox("max_size = '4MiB'").await;
    let member = gzipped("bomb", std::io::repeat(0).take(8 << 20));
    let bomb = Message { body: member.body.repeat(64), ..member };
    let nested = message("nested", "[".repeat(500_000) + &"]".repeat(500_000));
    world.publish([bomb, nested, message("large", vec![b'x'; 5 << 20]), message("fine", "{}")]).await;
    world.until_stored(1).await;
    sidecar.until_metric(&["quarantined_total"], 3).await;
    let kept =
        "select message_id || ' ' || reason || ' ' || case when length(payload) >= 1000000 then 'true' else 'false' end
                from postbox.quarantined_messages where message_id <> 'bomb' or reason = 'too_large' order by 1";
    let kept = world.db.column::<String>(kept).await;
    assert!(kept[0].starts_with("bomb too_large"));
    assert_eq!(kept[1..], ["large too_large true", "nested undecodable true"]);
    assert!(sidecar.memory_mib("VmHWM") < 128.0);
}
