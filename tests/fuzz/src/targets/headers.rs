//! An outbox row: a label on the first line, and its headers after it. What is not refused is encoded by lapin, fits
//! the frame, and has the values that serde_json finds in the row.

use crate::{
    message::{Outgoing, fields::Properties},
    publish::{RESERVED_FRAME_BYTES, properties},
};
use lapin::protocol::basic::gen_properties;
use serde_json::{Map, Value};

const MAX_HEADER_BYTES: usize = 400;
/// The frame's own header and end, the class, the weight and the body's size.
const FRAMING_BYTES: usize = 20;

pub fn check(input: &[u8]) {
    let Some((label, headers)) = str::from_utf8(input).ok().and_then(|text| text.split_once('\n')) else { return };
    let optional = Some(label.to_owned()).filter(|label| !label.is_empty());
    let row = Outgoing {
        message_id: label.into(),
        content_type: label.into(),
        message_type: optional.clone(),
        correlation_id: optional.clone(),
        tenant: optional.clone(),
        ordering_key: optional.clone(),
        headers: Some(headers.into()),
        ..Outgoing::default()
    };
    let expected = serde_json::from_str::<Map<String, Value>>(headers);
    let Ok(sent) = properties(&row, MAX_HEADER_BYTES) else {
        let is_special = |name: &String| name == "CC" || name == "BCC" || name.contains('\0');
        let is_plain = expected.is_ok_and(|map| !map.keys().any(is_special)) && !label.contains('\0');
        return assert!(!is_plain || label.len() > 255 || headers.len() > MAX_HEADER_BYTES / 3);
    };
    let encoded: Vec<u8> = gen_properties(&sent)(Vec::new().into()).unwrap().write;
    assert!(encoded.len() + FRAMING_BYTES <= MAX_HEADER_BYTES + RESERVED_FRAME_BYTES);
    let received = Properties::parse(&encoded).unwrap();
    assert_eq!(received.get("message_id").encoded()[1..], *label.as_bytes());

    let Ok(mut expected) = expected else { return };
    expected.retain(|_, value| !value.is_null());
    expected.extend(
        optional.iter().flat_map(|label| ["tenant", "ordering_key"].map(|name| (name.into(), label[..].into()))),
    );
    let table = sent.headers().clone().unwrap_or_default();
    assert_eq!((table.inner().len(), received.headers().count()), (expected.len(), expected.len()));
    let text =
        |value: &lapin::types::AMQPValue| String::from_utf8(value.as_long_string().unwrap().as_bytes().into()).unwrap();
    for (name, value) in table.inner() {
        let value: Value = match (name.as_str(), &expected[name.as_str()]) {
            ("CC" | "BCC", _) => value.as_array().unwrap().as_slice().iter().map(text).collect(),
            (_, Value::String(_)) => text(value).into(),
            _ => serde_json::from_str(&text(value)).unwrap(),
        };
        assert_eq!(value, expected[name.as_str()]);
    }
}
