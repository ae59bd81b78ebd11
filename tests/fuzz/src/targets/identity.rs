//! A byte of choices, properties with their length, and a body. Whatever the verdict, all of it can be stored, and
//! compressing the body changes nothing.

use super::{at_once, properties::as_headers, storable};
use crate::{
    config::Inbox,
    identity::examine_some,
    message::{
        Incoming,
        examined::{Examined, Form, Reason},
        fields::{Cursor, Properties},
    },
};
use flate2::{Compression, read::GzEncoder};
use std::{
    io::Read,
    sync::{Arc, LazyLock},
};

const MAX_SIZE: usize = 700;

static INBOXES: LazyLock<[Arc<Inbox>; 4]> = LazyLock::new(|| {
    let list = |typed: &str| typed.split_whitespace().map(|selector| selector.parse().unwrap()).collect();
    [
        (["property:message_id json:/a", "", "", "", ""], "", false),
        (["header:a json:/a/0", "", "", "json:/b routing_key", ""], "json:/b header:b", false),
        (["body_hash", "header:a", "", "", "routing_key"], "json: property:timestamp", true),
        (["body_hash", "", "", "", ""], "json:/a json:/0 header:a", false),
    ]
    .map(|(identity, fingerprint, has_senders)| {
        Arc::new(Inbox {
            identity: identity.map(list),
            message_type: list("property:type json:/b"),
            fingerprint: list(fingerprint),
            senders: has_senders.then(|| [("a".into(), vec!["a".into()]), ("b".into(), vec!["*".into()])].into()),
            max_size: MAX_SIZE,
        })
    })
});

pub fn check(input: &[u8]) {
    let mut cursor = Cursor(input);
    let (Some([choices]), Some(properties)) = (cursor.array(), cursor.short_string()) else { return };
    let (inbox, body) = (&INBOXES[usize::from(choices & 3)], cursor.0);
    if choices & 4 == 0 {
        examine(inbox, properties, body);
        return;
    }
    let plain = examine(inbox, &as_headers(properties), body);
    let parsed = Properties::parse(&plain.message.properties);
    if choices & 8 == 0 || parsed.is_none_or(|parsed| parsed.header("compression").text().is_some()) {
        return;
    }
    let mut gzipped = Vec::new();
    GzEncoder::new(body, Compression::fast()).read_to_end(&mut gzipped).unwrap();
    let packed = examine(inbox, &as_headers(&[properties, b"\x0bcompressionS\0\0\0\x04gzip"].concat()), &gzipped);
    let outcome = |examined: Examined| {
        let verdict = examined.verdict.map(|event| (event.fingerprint, event.form));
        (examined.labels, verdict.map_err(|refusal| refusal.reason))
    };
    match gzipped.len() > MAX_SIZE {
        true => assert_eq!(outcome(packed).1, Err(Reason::TooLarge)),
        false => assert_eq!(outcome(packed), outcome(plain)),
    }
}

fn examine(inbox: &Arc<Inbox>, properties: &[u8], payload: &[u8]) -> Examined {
    let [properties, payload] = [properties, payload].map(bytes::Bytes::copy_from_slice);
    let message = Incoming { properties, payload, routing_key: "key".into(), ..Incoming::default() };
    let examined = at_once(examine_some(inbox, 1200, vec![message])).0.remove(0);
    storable(&examined.headers_json);
    storable(&examined.properties_json);
    let labels = &examined.labels;
    let others = [&labels.ordering_key, &labels.message_type].map(|label| label.as_deref().unwrap_or_default());
    assert!(labels.identity().iter().chain(&others).all(|label| label.len() <= 255 && !label.contains('\0')));
    match &examined.verdict {
        Err(refusal) => assert!(!refusal.detail.is_empty() && !refusal.detail.contains('\0')),
        Ok(event) => {
            assert!(labels.message_id.as_ref().is_some_and(|id| !id.is_empty()));
            let body = event.body.as_ref().unwrap_or(&examined.message.payload);
            assert!(body.len() <= MAX_SIZE);
            assert_eq!(event.form == Form::Bytes, str::from_utf8(body).is_err() || body.contains(&0));
            assert!(event.form != Form::Json || serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok());
        }
    }
    examined
}
