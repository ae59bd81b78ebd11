//! A delivery after an inbox's rules have been applied to it.

use super::{Incoming, fields::Properties};
use bytes::Bytes;
use sha2::{Digest, Sha256};

#[derive(Debug)]
pub struct Examined {
    pub message: Incoming,
    /// For a refused message, those that could be read.
    pub labels: Labels,
    pub headers_json: String,
    pub properties_json: String,
    pub verdict: Result<Event, Refusal>,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Labels {
    pub message_id: Option<String>,
    pub tenant: Option<String>,
    pub source: Option<String>,
    pub revision: Option<String>,
    pub ordering_key: Option<String>,
    pub message_type: Option<String>,
}

#[derive(Debug)]
pub struct Event {
    pub fingerprint: [u8; 16],
    pub content_type: Option<String>,
    pub form: Form,
    /// The decoded payload, where it differs.
    pub body: Option<Bytes>,
}

/// The most that a body can be read as. The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    Bytes = 0,
    Text = 1,
    Json = 2,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reason {
    Conflict,
    MissingIdentity,
    InvalidIdentity,
    ForbiddenTenant,
    TooLarge,
    Undecodable,
}

impl Reason {
    pub const ALL: [Self; 6] = [
        Self::Conflict,
        Self::MissingIdentity,
        Self::InvalidIdentity,
        Self::ForbiddenTenant,
        Self::TooLarge,
        Self::Undecodable,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Conflict => "conflict",
            Self::MissingIdentity => "missing_identity",
            Self::InvalidIdentity => "invalid_identity",
            Self::ForbiddenTenant => "forbidden_tenant",
            Self::TooLarge => "too_large",
            Self::Undecodable => "undecodable",
        }
    }

    pub fn because(self, detail: impl Into<String>) -> Refusal {
        Refusal { reason: self, detail: detail.into() }
    }
}

impl Labels {
    /// With "" for an absent part.
    pub fn identity(&self) -> [&str; 4] {
        [&self.message_id, &self.tenant, &self.source, &self.revision].map(|part| part.as_deref().unwrap_or_default())
    }
}

impl Examined {
    pub fn size(&self) -> usize {
        self.message.size() + self.verdict.as_ref().ok().and_then(|event| event.body.as_ref()).map_or(0, Bytes::len)
    }

    /// For a message that is refused, or that has turned out to be a conflict.
    pub fn refusal(&self) -> Refusal {
        let conflict =
            || Reason::Conflict.because("an event with this identity and other content was accepted earlier");
        self.verdict.as_ref().err().cloned().unwrap_or_else(conflict)
    }

    /// Equal for copies of one quarantined message. A conflict is its identity and content. Anything else is all that
    /// it carries, except the counts that the broker adds to a redelivery.
    pub fn quarantine_digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        let mut add = |part: &[u8]| {
            hash.update(part.len().to_be_bytes());
            hash.update(part);
        };
        match (&self.verdict, Properties::parse(&self.message.properties)) {
            (Ok(event), _) => {
                self.labels.identity().iter().for_each(|part| add(part.as_bytes()));
                add(&event.fingerprint);
            }
            (Err(_), properties) => {
                [self.properties_json.as_bytes(), &self.message.routing_key, &self.message.payload]
                    .into_iter()
                    .for_each(&mut add);
                let Some(properties) = properties else {
                    add(&self.message.properties);
                    return hash.finalize().into();
                };
                for (name, value) in
                    properties.headers().filter(|(name, _)| !matches!(*name, b"x-delivery-count" | b"x-acquired-count"))
                {
                    add(name);
                    add(&value.encoded());
                }
            }
        }
        hash.finalize().into()
    }
}
