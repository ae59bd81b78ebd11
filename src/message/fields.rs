//! AMQP properties and header tables, read in place.
//!
//! lapin's parser ends the connection at a name that is not UTF-8, or at deep nesting, and the broker delivers both.
//! This one borrows bytes, and opens a nested table only when asked to.

use crate::text;
use base64::Engine;
use serde::{Serialize, Serializer, ser::SerializeMap};

/// Deeper header values are shown as their encoded bytes.
const MAX_JSON_DEPTH: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Field<'a> {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Decimal { scale: u8, digits: u32 },
    String(&'a [u8]),
    Bytes(&'a [u8]),
    Array(&'a [u8]),
    Table(&'a [u8]),
}

/// Each read returns `None` when the input is too short.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub fn short_string(&mut self) -> Option<&'a [u8]> {
        let [length] = self.array()?;
        self.take(length.into())
    }

    fn long_string(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(self.array()?);
        self.take(length as usize)
    }

    /// The type letters are RabbitMQ's, which differ from the specification's. py-amqp writes `L`.
    fn field(&mut self) -> Option<Field<'a>> {
        Some(match self.array::<1>()?[0] {
            b'V' => Field::Null,
            b't' => Field::Bool(self.array()? != [0]),
            b'b' => Field::Integer(i8::from_be_bytes(self.array()?).into()),
            b'B' => Field::Integer(u8::from_be_bytes(self.array()?).into()),
            b's' | b'U' => Field::Integer(i16::from_be_bytes(self.array()?).into()),
            b'u' => Field::Integer(u16::from_be_bytes(self.array()?).into()),
            b'I' => Field::Integer(i32::from_be_bytes(self.array()?).into()),
            b'i' => Field::Integer(u32::from_be_bytes(self.array()?).into()),
            b'l' | b'L' => Field::Integer(i64::from_be_bytes(self.array()?).into()),
            b'T' => Field::Integer(u64::from_be_bytes(self.array()?).into()),
            b'f' => Field::Float(f32::from_be_bytes(self.array()?).into()),
            b'd' => Field::Float(f64::from_be_bytes(self.array()?)),
            b'D' => Field::Decimal { scale: self.array::<1>()?[0], digits: u32::from_be_bytes(self.array()?) },
            b'S' => Field::String(self.long_string()?),
            b'x' => Field::Bytes(self.long_string()?),
            b'A' => Field::Array(self.long_string()?),
            b'F' => Field::Table(self.long_string()?),
            _ => return None,
        })
    }
}

/// The entries of an encoded table, up to the first that is malformed.
pub fn entries(table: &[u8]) -> impl Iterator<Item = (&[u8], Field<'_>)> {
    let mut cursor = Cursor(table);
    std::iter::from_fn(move || Some((cursor.short_string()?, cursor.field()?)))
}

fn items(array: &[u8]) -> impl Iterator<Item = Field<'_>> {
    let mut cursor = Cursor(array);
    std::iter::from_fn(move || cursor.field())
}

/// In the order of their encoding.
pub const PROPERTY_NAMES: [&str; 14] = [
    "content_type",
    "content_encoding",
    "headers",
    "delivery_mode",
    "priority",
    "correlation_id",
    "reply_to",
    "expiration",
    "message_id",
    "timestamp",
    "type",
    "user_id",
    "app_id",
    "cluster_id",
];

#[derive(Debug)]
pub struct Properties<'a> {
    values: [Field<'a>; PROPERTY_NAMES.len()],
    headers: &'a [u8],
}

impl<'a> Properties<'a> {
    pub const EMPTY: Self = Self { values: [Field::Null; PROPERTY_NAMES.len()], headers: &[] };

    pub fn parse(encoded: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor(encoded);
        let present = u16::from_be_bytes(cursor.array()?);
        let mut parsed = Self::EMPTY;
        for (index, name) in PROPERTY_NAMES.iter().enumerate().filter(|(index, _)| present & (0x8000 >> index) != 0) {
            match *name {
                "headers" => parsed.headers = cursor.long_string()?,
                "delivery_mode" | "priority" => parsed.values[index] = Field::Integer(cursor.array::<1>()?[0].into()),
                "timestamp" => parsed.values[index] = Field::Integer(u64::from_be_bytes(cursor.array()?).into()),
                _ => parsed.values[index] = Field::String(cursor.short_string()?),
            }
        }
        let mut headers = Cursor(parsed.headers);
        while !headers.0.is_empty() {
            headers.short_string()?;
            headers.field()?;
        }
        Some(parsed)
    }

    pub fn get(&self, name: &str) -> Field<'a> {
        PROPERTY_NAMES.iter().position(|known| *known == name).map_or(Field::Null, |index| self.values[index])
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.get(name).text()
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Field<'a>)> + use<'a> {
        entries(self.headers)
    }

    /// Of two headers with one name the last counts, as it does in the stored JSON.
    pub fn header(&self, name: &str) -> Field<'a> {
        self.headers().filter(|(key, _)| *key == name.as_bytes()).last().map_or(Field::Null, |(_, value)| value)
    }

    pub fn headers_json(&self) -> String {
        serde_json::to_string(&Nested(Field::Table(self.headers), 0)).expect("its keys are strings")
    }

    pub fn json(&self, exchange: &[u8]) -> String {
        let named = PROPERTY_NAMES.iter().zip(self.values).filter(|(_, value)| *value != Field::Null);
        let all = named.chain([(&"exchange", Field::String(exchange))]).map(|(name, value)| (name, Nested(value, 0)));
        let mut json = Vec::with_capacity(192);
        serde_json::Serializer::new(&mut json).collect_map(all).expect("its keys are strings");
        String::from_utf8(json).expect("JSON is UTF-8")
    }
}

impl<'a> Field<'a> {
    pub fn text(self) -> Option<&'a str> {
        match self {
            Field::String(bytes) | Field::Bytes(bytes) => text::storable(bytes),
            _ => None,
        }
    }

    /// Bytes that are equal for equal values, to hash. Stored fingerprints depend on them.
    pub fn encoded(self) -> Vec<u8> {
        match self {
            Field::Null => b"V".into(),
            Field::Bool(value) => vec![b't', value.into()],
            Field::Integer(value) => [&b"l"[..], &value.to_be_bytes()].concat(),
            Field::Float(value) => [&b"d"[..], &value.to_be_bytes()].concat(),
            Field::Decimal { scale, digits } => [&[b'D', scale][..], &digits.to_be_bytes()].concat(),
            Field::String(bytes) | Field::Bytes(bytes) => [b"S", bytes].concat(),
            Field::Array(bytes) => [b"A", bytes].concat(),
            Field::Table(bytes) => [b"F", bytes].concat(),
        }
    }
}

/// A field as JSON, with its depth.
struct Nested<'a>(Field<'a>, usize);

impl Serialize for Nested<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Nested(field, depth) = *self;
        match field {
            Field::Null => out.serialize_unit(),
            Field::Bool(value) => out.serialize_bool(value),
            Field::Integer(value) => out.serialize_i128(value),
            Field::Float(value) if value.is_finite() => out.serialize_f64(value),
            Field::Float(value) => out.collect_str(&value),
            Field::Decimal { scale, digits } => serde_json::value::RawValue::from_string(format!("{digits}e-{scale}"))
                .map_err(serde::ser::Error::custom)?
                .serialize(out),
            Field::String(bytes) if let Some(text) = text::storable(bytes) => out.serialize_str(text),
            Field::Array(bytes) if depth < MAX_JSON_DEPTH => {
                out.collect_seq(items(bytes).map(|item| Nested(item, depth + 1)))
            }
            Field::Table(bytes) if depth < MAX_JSON_DEPTH => {
                out.collect_map(entries(bytes).map(|(name, value)| (text::escaped(name), Nested(value, depth + 1))))
            }
            Field::String(bytes) | Field::Bytes(bytes) | Field::Array(bytes) | Field::Table(bytes) => {
                let mut map = out.serialize_map(Some(1))?;
                map.serialize_entry("base64", &base64::engine::general_purpose::STANDARD.encode(bytes))?;
                map.end()
            }
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use lapin::{
        BasicProperties,
        protocol::basic::{gen_properties, parse_properties},
        types::AMQPValue,
    };
    use serde_json::{Value, json};

    /// By lapin's encoder.
    pub fn encode(properties: &BasicProperties) -> Vec<u8> {
        gen_properties(properties)(Vec::new().into()).unwrap().write
    }

    fn sized(letter: u8, bytes: &[u8]) -> Vec<u8> {
        [&[letter][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
    }

    fn random_bytes(rng: &mut fastrand::Rng, max: usize) -> Vec<u8> {
        let plain = rng.bool();
        (0..rng.usize(..=max)).map(|_| if plain { rng.u8(b'a'..=b'c') } else { rng.u8(..) }).collect()
    }

    fn random_field(rng: &mut fastrand::Rng, depth: usize) -> Vec<u8> {
        let fixed = [
            (b'V', 0),
            (b't', 1),
            (b'b', 1),
            (b'B', 1),
            (b's', 2),
            (b'U', 2),
            (b'u', 2),
            (b'i', 4),
            (b'L', 8),
            (b'I', 4),
            (b'l', 8),
            (b'T', 8),
            (b'f', 4),
            (b'd', 8),
            (b'D', 5),
        ];
        match rng.usize(..if depth < 3 { 5 } else { 3 }) {
            0 => sized(b'S', &random_bytes(rng, 6)),
            1 => sized(b'x', &random_bytes(rng, 6)),
            2 => {
                let (letter, length) = fixed[rng.usize(..fixed.len())];
                std::iter::once(letter).chain((0..length).map(|_| rng.u8(..))).collect()
            }
            3 => sized(b'A', &(0..rng.usize(..4)).flat_map(|_| random_field(rng, depth + 1)).collect::<Vec<_>>()),
            _ => sized(b'F', &random_table(rng, depth + 1)),
        }
    }

    fn random_table(rng: &mut fastrand::Rng, depth: usize) -> Vec<u8> {
        let mut table = Vec::new();
        for _ in 0..rng.usize(..5) {
            let name = random_bytes(rng, 2);
            table.extend([&[name.len() as u8][..], &name, &random_field(rng, depth)].concat());
        }
        table
    }

    /// Headers and a message id.
    pub fn random_properties(rng: &mut fastrand::Rng) -> Vec<u8> {
        let id = random_bytes(rng, 4);
        [&[0x20, 0x80][..], &sized(0, &random_table(rng, 0))[1..], &[id.len() as u8], &id].concat()
    }

    #[test]
    fn any_properties_become_storable_json_and_damaged_ones_never_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut encoded = random_properties(&mut rng);
            assert!(Properties::parse(&encoded).is_some());
            if rng.bool() {
                let at = rng.usize(..encoded.len());
                encoded[at] = rng.u8(..);
            }
            let Some(properties) = Properties::parse(&encoded) else { continue };
            for json in [properties.headers_json(), properties.json(b"\xff")] {
                assert!(
                    crate::message::json::Json::parse(&json).unwrap().is_some_and(|json| json.fits_jsonb),
                    "{json}"
                );
            }
        }
    }

    #[test]
    fn deep_nesting_is_kept_as_bytes() {
        let deep = (0..5000).fold(vec![b'V'], |inner, _| sized(b'A', &inner));
        let encoded = [&[0x20, 0][..], &sized(0, &[&[1, b'a'][..], &deep].concat())[1..]].concat();
        let json = Properties::parse(&encoded).unwrap().headers_json();
        assert_eq!(json.matches('[').count(), MAX_JSON_DEPTH - 1);
        assert!(json.contains("base64"));
    }

    /// The stored form of what lapin has parsed.
    fn as_json(value: &AMQPValue) -> Value {
        let base64 = |bytes| json!({"base64": base64::engine::general_purpose::STANDARD.encode(bytes)});
        let float = |number: f64| match number.is_finite() {
            true => serde_json::from_str(&json!(number).to_string()).unwrap(),
            false => json!(number.to_string()),
        };
        match value {
            AMQPValue::Void => Value::Null,
            AMQPValue::Float(number) => float((*number).into()),
            AMQPValue::Double(number) => float(*number),
            AMQPValue::DecimalValue(number) => {
                serde_json::from_str(&format!("{}e-{}", number.value, number.scale)).unwrap()
            }
            AMQPValue::LongString(bytes) => {
                text::storable(bytes.as_bytes()).map_or_else(|| base64(bytes.as_bytes()), Value::from)
            }
            AMQPValue::ByteArray(bytes) => base64(bytes.as_slice()),
            AMQPValue::FieldArray(items) => items.as_slice().iter().map(as_json).collect(),
            AMQPValue::FieldTable(table) => table
                .inner()
                .iter()
                .map(|(name, value)| (text::escaped(name.as_str().as_bytes()), as_json(value)))
                .collect(),
            // A boolean or an integer, under the name of its type.
            other => json!(other).as_object().unwrap().values().next().unwrap().clone(),
        }
    }

    #[test]
    fn headers_have_the_values_that_lapin_finds() {
        let (mut rng, mut compared) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..5000 {
            let encoded = random_properties(&mut rng);
            let Ok((_, theirs)) = parse_properties(&encoded[..]) else { continue };
            let headers = theirs.headers().clone().unwrap();
            compared += headers.inner().len();
            let ours: Value = serde_json::from_str(&Properties::parse(&encoded).unwrap().headers_json()).unwrap();
            assert_eq!(ours, as_json(&AMQPValue::FieldTable(headers)));
        }
        assert!(compared > 1000);
    }

    #[test]
    fn any_choice_of_properties_that_lapin_encodes_is_read_and_no_shorter_part_of_it() {
        type Set = fn(BasicProperties) -> BasicProperties;
        let all: [(&str, Value, Set); 13] = [
            ("content_type", json!("a"), |sent| sent.with_content_type("a".into())),
            ("content_encoding", json!("b"), |sent| sent.with_content_encoding("b".into())),
            ("delivery_mode", json!(2), |sent| sent.with_delivery_mode(2)),
            ("priority", json!(200), |sent| sent.with_priority(200)),
            ("correlation_id", json!("c"), |sent| sent.with_correlation_id("c".into())),
            ("reply_to", json!(""), |sent| sent.with_reply_to("".into())),
            ("expiration", json!("e"), |sent| sent.with_expiration("e".into())),
            ("message_id", json!("é"), |sent| sent.with_message_id("é".into())),
            ("timestamp", json!(u64::MAX), |sent| sent.with_timestamp(u64::MAX)),
            ("type", json!("g"), |sent| sent.with_type("g".into())),
            ("user_id", json!("h"), |sent| sent.with_user_id("h".into())),
            ("app_id", json!("i"), |sent| sent.with_app_id("i".into())),
            ("cluster_id", json!("j"), |sent| sent.with_cluster_id("j".into())),
        ];
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let (mut sent, mut expected) = (BasicProperties::default(), json!({"exchange": "x"}));
            for (name, value, set) in all.iter().filter(|_| rng.bool()) {
                (sent, expected[name]) = (set(sent), value.clone());
            }
            let encoded = encode(&if rng.bool() { sent.with_headers(Default::default()) } else { sent });
            let json = Properties::parse(&encoded).unwrap().json(b"x");
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
            assert!(Properties::parse(&encoded[..rng.usize(..encoded.len())]).is_none());
        }
    }
}
