//! What selectors find in one message.

use crate::{
    message::{
        Incoming,
        examined::{Reason, Refusal},
        fields::{Field, PROPERTY_NAMES, Properties},
        json::{Json, Value},
        selector::{Selector, either},
    },
    text,
};
use sha2::{Digest, Sha256};
use std::{borrow::Cow, fmt::Write};

/// Four of these and an inbox's id fit one index entry in every supported database.
const MAX_LABEL_BYTES: usize = 255;
const MAX_NAMES_SHOWN: usize = 30;

pub struct View<'a> {
    pub message: &'a Incoming,
    pub properties: &'a Properties<'a>,
    pub body: &'a [u8],
    pub json: Option<Json<'a>>,
}

enum Found<'a> {
    Field(Field<'a>),
    Json(Value<'a>),
    BodyHash,
}

impl<'a> View<'a> {
    /// `None` for an absent, null or empty value.
    fn find(&self, selector: &Selector) -> Option<Found<'a>> {
        let field = match selector {
            Selector::Property(name) => self.properties.get(name),
            Selector::Header(name) => self.properties.header(name),
            Selector::RoutingKey => Field::String(&self.message.routing_key),
            Selector::Json(path) => return self.json?.find(path).filter(|value| !value.is_absent()).map(Found::Json),
            Selector::BodyHash => return Some(Found::BodyHash),
        };
        (!matches!(field, Field::Null | Field::String([]) | Field::Bytes([]))).then_some(Found::Field(field))
    }

    /// The value as text, if it is text or a whole number.
    fn scalar(&self, found: &Found<'a>) -> Option<Cow<'a, str>> {
        match found {
            Found::Field(Field::Integer(number)) => Some(number.to_string().into()),
            Found::Field(field) => field.text().map(Cow::from),
            Found::Json(value) => value.scalar().filter(|text| !text.contains('\0')),
            Found::BodyHash => Some(Sha256::digest(self.body).iter().map(|byte| format!("{byte:02x}")).collect()),
        }
    }

    /// The first value that is present. `None` if there are no selectors.
    pub fn label(&self, part: &str, selectors: &[Selector]) -> Result<Option<String>, Refusal> {
        let Some((selector, found)) = selectors.iter().find_map(|selector| Some((selector, self.find(selector)?)))
        else {
            return if selectors.is_empty() { Ok(None) } else { Err(self.missing(part, selectors)) };
        };
        let fault = match self.scalar(&found) {
            Some(label) if label.len() <= MAX_LABEL_BYTES => return Ok(Some(label.into_owned())),
            Some(label) => format!("has {} bytes, and the limit is {MAX_LABEL_BYTES}", label.len()),
            None => {
                let shown = match found {
                    Found::Json(value) => value.text().to_owned(),
                    Found::Field(Field::String(bytes) | Field::Bytes(bytes)) => text::escaped(bytes).into(),
                    Found::Field(Field::Float(number)) => format!("{number:?}"),
                    _ => "its value".into(),
                };
                format!("must be text or a whole number, which {} is not", text::shortened(&shown, 60))
            }
        };
        Err(Reason::InvalidIdentity.because(format!("the {part} in {selector} {fault}")))
    }

    /// For a label that may be missing or unusable.
    pub fn optional_label(&self, selectors: &[Selector]) -> Option<String> {
        let label = self.scalar(&selectors.iter().find_map(|selector| self.find(selector))?)?;
        (label.len() <= MAX_LABEL_BYTES).then(|| label.into_owned())
    }

    fn missing(&self, part: &str, selectors: &[Selector]) -> Refusal {
        let wanted = format!("no {part} in {}", either(selectors));
        if self.json.is_none() && selectors.iter().any(|selector| matches!(selector, Selector::Json(_))) {
            let cause = text::storable(self.body).map_or_else(|| "it is not UTF-8 text".into(), syntax_error);
            return Reason::Undecodable.because(format!("{wanted}, and the body is not JSON: {cause}"));
        }
        let properties = PROPERTY_NAMES.iter().map(|name| Selector::Property((*name).into()));
        let headers = self.properties.headers().map(|(name, _)| Selector::Header(text::escaped(name).into()));
        let members = self.json.into_iter().flat_map(|json| json.root().members());
        let fields = members.filter_map(|(name, _)| Some(Selector::Json(vec![name?.into()])));
        let present = (properties.filter(|selector| self.find(selector).is_some()))
            .chain(headers.take(MAX_NAMES_SHOWN))
            .chain(fields.take(MAX_NAMES_SHOWN));
        let mut detail = format!("{wanted}; the message has");
        let mut separator = " ";
        for selector in present {
            let _ = write!(detail, "{separator}{}", text::inert(&text::shortened(&selector.to_string(), 80)));
            separator = ", ";
        }
        Reason::MissingIdentity.because(if separator == " " {
            detail + " no properties, headers or fields"
        } else {
            detail
        })
    }

    /// A hash of the selected values. Where none is present it is a hash of the body, because otherwise all such
    /// messages would look alike. Stored fingerprints depend on these exact bytes.
    pub fn fingerprint(&self, selectors: &[Selector]) -> [u8; 16] {
        let values: Vec<_> = selectors.iter().map(|selector| self.find(selector)).collect();
        let mut hash = Sha256::new();
        if values.iter().all(Option::is_none) {
            hash.update(self.body);
        } else {
            for value in values {
                let (kind, bytes) = match (value.as_ref().and_then(|found| self.scalar(found)), value) {
                    (Some(text), _) => (b's', text.into_owned().into_bytes()),
                    (None, Some(Found::Json(value))) => (b'j', value.digest().into()),
                    (None, Some(Found::Field(field))) => (b'f', field.encoded()),
                    (None, _) => (b'-', Vec::new()),
                };
                hash.update([kind]);
                hash.update((bytes.len() as u64).to_be_bytes());
                hash.update(bytes);
            }
        }
        *hash.finalize().first_chunk().expect("the hash has 32 bytes")
    }
}

/// Quotes the place, because "expected value" does not say that it was a NaN.
fn syntax_error(body: &str) -> String {
    let Err(error) = serde_json::from_str::<serde::de::IgnoredAny>(body) else { return "it is nested too deep".into() };
    let line = body.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    format!("{error}, at `{}`", text::shortened(rest, 20))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::json::tests::random_value;
    use serde_json::Value;

    fn with_view<T>(body: &str, look: impl FnOnce(View) -> T) -> T {
        let (message, json) = (&Incoming::default(), Json::parse(body).unwrap());
        look(View { message, properties: &Properties::EMPTY, body: body.as_bytes(), json })
    }

    fn selectors(pointers: [&str; 2]) -> [Selector; 2] {
        pointers.map(|pointer| format!("json:{pointer}").parse().unwrap())
    }

    fn present<'a>(body: &'a Value, pointer: &str) -> Option<&'a Value> {
        body.pointer(pointer).filter(|value| !value.is_null() && *value != "")
    }

    #[test]
    fn a_label_is_the_first_value_that_serde_json_finds() {
        let (mut rng, mut labelled) = (fastrand::Rng::with_seed(10), 0);
        for _ in 0..3000 {
            let body = random_value(&mut rng, 0);
            let pointers = [(); 2].map(|()| rng.choice(["/a", "/b", "/0", "/1", "/0/a"]).unwrap());
            let expected = match pointers.iter().find_map(|pointer| present(&body, pointer)) {
                None => Err(Reason::MissingIdentity),
                Some(Value::String(text)) => Ok(Some(text.clone())),
                Some(number) if number.is_i64() => Ok(Some(number.to_string())),
                Some(_) => Err(Reason::InvalidIdentity),
            };
            labelled += usize::from(expected.is_ok());
            with_view(&body.to_string(), |view| {
                assert_eq!(view.label("id", &selectors(pointers)).map_err(|refusal| refusal.reason), expected);
                assert_eq!(view.optional_label(&selectors(pointers)), expected.ok().flatten());
            });
        }
        assert!(labelled > 300);
    }

    #[test]
    fn fingerprints_are_equal_exactly_when_the_chosen_values_are() {
        let (mut rng, pointers) = (fastrand::Rng::with_seed(11), ["/a", "/b"]);
        let (mut by_fingerprint, mut by_values) = (std::collections::HashMap::new(), std::collections::HashMap::new());
        for time in 0..3000 {
            // Neighbours such as "s" + "ss" and "ss" + "s" must differ.
            let [a, b] = [(); 2]
                .map(|()| if rng.bool() { "s".repeat(rng.usize(..4)).into() } else { random_value(&mut rng, 3) });
            let body = serde_json::json!({"a": a, "b": b, "time": time});
            let text = if rng.bool() { body.to_string() } else { format!("{body:#}") };
            let values = match pointers.map(|pointer| present(&body, pointer)) {
                [None, None] => text.clone(),
                values => format!("{values:?}"),
            };
            let fingerprint = with_view(&text, |view| view.fingerprint(&selectors(pointers)));
            assert_eq!(*by_values.entry(values.clone()).or_insert(fingerprint), fingerprint, "{values}");
            assert_eq!(*by_fingerprint.entry(fingerprint).or_insert(values.clone()), values);
        }
        assert!(by_values.len() < 2500);
    }
}
