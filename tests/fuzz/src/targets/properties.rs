//! Encoded properties. The oracle is lapin's parser: postbox reads all that it reads, and as the same values.

use super::storable;
use crate::message::fields::{Field, Properties, entries};
use lapin::{protocol::basic::parse_properties, types::AMQPValue};
use std::collections::BTreeMap;

pub fn check(input: &[u8]) {
    compare(input);
    compare(&as_headers(input));
}

/// Properties with this header table and nothing else.
pub fn as_headers(table: &[u8]) -> Vec<u8> {
    [&[0x20, 0][..], &(table.len() as u32).to_be_bytes(), table].concat()
}

fn compare(encoded: &[u8]) {
    let ours = Properties::parse(encoded);
    let stored = ours.as_ref().map(|ours| (storable(&ours.headers_json()), storable(&ours.json(encoded))));
    let Ok((_, theirs)) = parse_properties(encoded) else { return };
    let (ours, (stored, _)) = ours.zip(stored).expect("lapin reads it");
    for (name, text) in [
        ("content_type", theirs.content_type()),
        ("content_encoding", theirs.content_encoding()),
        ("correlation_id", theirs.correlation_id()),
        ("reply_to", theirs.reply_to()),
        ("expiration", theirs.expiration()),
        ("message_id", theirs.message_id()),
        ("type", theirs.kind()),
        ("user_id", theirs.user_id()),
        ("app_id", theirs.app_id()),
        ("cluster_id", theirs.cluster_id()),
    ] {
        assert_eq!(ours.get(name), text.as_ref().map_or(Field::Null, |text| Field::String(text.as_str().as_bytes())));
    }
    for (name, number) in [
        ("delivery_mode", theirs.delivery_mode().map(u64::from)),
        ("priority", theirs.priority().map(u64::from)),
        ("timestamp", *theirs.timestamp()),
    ] {
        assert_eq!(ours.get(name), number.map_or(Field::Null, |number| Field::Integer(number.into())));
    }
    let headers = theirs.headers().clone().unwrap_or_default();
    assert_eq!(ours.headers().collect::<BTreeMap<_, _>>().len(), headers.inner().len());
    for (name, value) in headers.inner() {
        assert_same(ours.header(name.as_str()), value);
        assert!(name.as_str().contains('\0') || stored.get(name.as_str()).is_some());
    }
}

fn assert_same(ours: Field, theirs: &AMQPValue) {
    let expected = match (theirs, ours) {
        (AMQPValue::Void, _) => Field::Null,
        (AMQPValue::Boolean(value), _) => Field::Bool(*value),
        (AMQPValue::ShortShortInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::ShortShortUInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::ShortInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::ShortUInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::LongInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::LongUInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::LongLongInt(value), _) => Field::Integer((*value).into()),
        (AMQPValue::Timestamp(value), _) => Field::Integer((*value).into()),
        (AMQPValue::Float(value), _) => Field::Float((*value).into()),
        (AMQPValue::Double(value), _) => Field::Float(*value),
        (AMQPValue::DecimalValue(value), _) => Field::Decimal { scale: value.scale, digits: value.value },
        (AMQPValue::LongString(value), _) => Field::String(value.as_bytes()),
        (AMQPValue::ByteArray(value), _) => Field::Bytes(value.as_slice()),
        (AMQPValue::FieldArray(_), Field::Array(_)) => return,
        (AMQPValue::FieldTable(table), Field::Table(bytes)) => {
            let ours: BTreeMap<_, _> = entries(bytes).collect();
            assert_eq!(ours.len(), table.inner().len());
            return table.inner().iter().for_each(|(name, value)| assert_same(ours[name.as_str().as_bytes()], value));
        }
        _ => panic!("{ours:?} is not {theirs:?}"),
    };
    // As text, so that NaN equals itself.
    assert_eq!(format!("{ours:?}"), format!("{expected:?}"));
}
