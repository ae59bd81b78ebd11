//! A message as the broker delivered it, and as the outbox holds it.

pub mod examined;
pub mod fields;
pub mod json;
pub mod selector;

use bytes::Bytes;

/// Nothing here is known to be text: the broker passes on whatever it was given.
#[derive(Debug, Clone, Default)]
pub struct Incoming {
    pub exchange: Bytes,
    pub routing_key: Bytes,
    /// The AMQP encoding of the properties, headers included.
    pub properties: Bytes,
    pub payload: Bytes,
}

impl Incoming {
    pub fn size(&self) -> usize {
        self.properties.len() + self.payload.len()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Outgoing {
    pub id: i64,
    pub attempts: u32,
    pub payload: Vec<u8>,
    pub message_id: String,
    pub ordering_key: Option<String>,
    pub tenant: Option<String>,
    pub message_type: Option<String>,
    pub routing_key: Option<String>,
    /// A JSON object.
    pub headers: Option<String>,
    pub content_type: String,
    pub correlation_id: Option<String>,
    pub created_unix_seconds: u64,
}

impl Outgoing {
    pub fn size(&self) -> usize {
        self.payload.len() + self.headers.as_ref().map_or(0, String::len)
    }
}
