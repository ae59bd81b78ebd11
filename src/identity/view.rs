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
