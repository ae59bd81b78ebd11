//! Persistent, mandatory, confirmed publishing on one channel.

use super::{
    budget::{Budget, Charge},
    connection::{ACCESS_REFUSED, Connection, PRECONDITION_FAILED, classify, reply_code},
    tap::Returns,
};
use crate::{
    config::Outbox,
    error::{Error, Result},
    message::Outgoing,
};
use lapin::{
    BasicProperties, Confirmation, PublisherConfirm,
    options::BasicPublishOptions,
    types::{AMQPValue, FieldTable, ShortString},
};
use serde_json::value::RawValue;
use std::{collections::BTreeMap, sync::Arc, time::Instant};

/// Room in the header frame for all but the headers: five properties of 255 bytes, the tenant, the key, and framing.
pub(super) const RESERVED_FRAME_BYTES: usize = 2048;

/// lapin has a copy of each message until it has written it, and about this much besides.
const UNWRITTEN_OVERHEAD_BYTES: usize = 2048;
const MAX_UNWRITTEN_BYTES: usize = 1 << 20;

pub enum Answer {
    /// Routed and stored.
    Confirmed,
    /// No queue was bound for it.
    Returned(String),
    /// A queue would not take it.
    Nacked,
    /// It can never be sent as it is.
    Invalid(String),
    /// The broker closed the channel because of one message, and does not say which: this one, or another in flight.
    Objected { reason: String, lasting: bool },
    /// No answer came. It may have arrived.
    Unknown(Error),
}

/// A message, its answer, and when it was sent.
pub type Flight = (Outgoing, Answer, Instant);

pub struct Publisher {
    connection: Arc<Connection>,
    channel: lapin::Channel,
    outbox: Arc<Outbox>,
    returns: Returns,
    unwritten: Arc<Budget>,
}

impl Publisher {
    pub async fn open(connection: Arc<Connection>, outbox: Arc<Outbox>) -> Result<Self> {
        let channel = connection.channel().await?;
        connection.call(channel.confirm_select(Default::default())).await?;
        let returns = Returns::default();
        connection.routes.lock().unwrap().publishers.insert(channel.id(), returns.clone());
        Ok(Self { connection, channel, outbox, returns, unwritten: Budget::new(MAX_UNWRITTEN_BYTES) })
    }

    /// The next message should wait for this. Room is made only as the futures of [`Self::publish`] are polled.
    pub fn has_room(&self) -> bool {
        self.unwritten.has_room()
    }

    pub async fn room(&self) {
        self.unwritten.room().await;
    }

    /// Returns are matched by message id, so the caller keeps two messages with one id from being in flight together.
    pub fn publish(self: &Arc<Self>, message: Outgoing) -> impl Future<Output = Flight> + use<> {
        let (publisher, charge) = (self.clone(), self.unwritten.charge(message.size() + UNWRITTEN_OVERHEAD_BYTES));
        async move {
            let sent = Instant::now();
            let answer = publisher.answer_to(&message, charge).await;
            (message, answer, sent)
        }
    }

    async fn answer_to(&self, message: &Outgoing, unwritten: Charge) -> Answer {
        let (exchange, routing_key) =
            (self.outbox.exchange.as_str(), message.routing_key.as_deref().unwrap_or(&self.outbox.routing_key));
        // Boxed, so that a message that only awaits its confirm takes little memory.
        let written = match Box::pin(self.write(routing_key, message)).await {
            Ok(written) => written,
            Err(reason) => return Answer::Invalid(reason),
        };
        drop(unwritten);
        match async { written?.await }.await {
            Ok(confirmation) => {
                match (self.returns.lock().unwrap().remove(message.message_id.as_bytes()), confirmation) {
                    (Some(reason), _) => Answer::Returned(format!(
                        "{reason}: no queue is bound to the exchange `{exchange}` for the routing key `{routing_key}`"
                    )),
                    (None, Confirmation::Ack(_)) => Answer::Confirmed,
                    (None, _) => Answer::Nacked,
                }
            }
            Err(error) => match (reply_code(&error), classify(&error)) {
                (Some(PRECONDITION_FAILED), error) => Answer::Objected { reason: error.to_string(), lasting: true },
                // A topic permission is about the routing key. Any other refusal is about the whole exchange.
                (Some(ACCESS_REFUSED), error)
                    if error.to_string().contains("access to topic") && message.routing_key.is_some() =>
                {
                    Answer::Objected { reason: error.to_string(), lasting: false }
                }
                (_, error) => Answer::Unknown(error),
            },
        }
    }

    /// The outer error says why it can never be sent.
    async fn write(&self, routing_key: &str, message: &Outgoing) -> Result<lapin::Result<PublisherConfirm>, String> {
        let frame_bytes = self.connection.amqp.configuration().frame_max() as usize;
        let (key, properties) =
            (short(routing_key)?, properties(message, frame_bytes.saturating_sub(RESERVED_FRAME_BYTES))?);
        let (exchange, mandatory) =
            (self.outbox.exchange.as_str(), BasicPublishOptions { mandatory: true, immediate: false });
        Ok(self.channel.basic_publish(exchange.into(), key, mandatory, &message.payload, properties).await)
    }

    pub async fn close(&self) {
        self.connection.close_channel(&self.channel).await;
    }
}

/// lapin refuses a NUL only as it publishes, with an error that would be taken for an outage.
fn short(text: &str) -> Result<ShortString, String> {
    if text.contains('\0') {
        return Err("a name or a property has a NUL character".into());
    }
    ShortString::try_new(text).map_err(|_| "a name is longer than 255 bytes".into())
}

pub(super) fn properties(message: &Outgoing, max_header_bytes: usize) -> Result<BasicProperties, String> {
    let mut properties = BasicProperties::default()
        .with_delivery_mode(2)
        .with_message_id(short(&message.message_id)?)
        .with_content_type(short(&message.content_type)?)
        .with_timestamp(message.created_unix_seconds);
    if let Some(kind) = &message.message_type {
        properties = properties.with_type(short(kind)?);
    }
    if let Some(id) = &message.correlation_id {
        properties = properties.with_correlation_id(short(id)?);
    }
    let mut headers =
        message.headers.as_deref().map_or(Ok(FieldTable::default()), |json| headers(json, max_header_bytes))?;
    for (name, value) in [("tenant", &message.tenant), ("ordering_key", &message.ordering_key)] {
        if let Some(value) = value {
            headers.insert(name.into(), AMQPValue::LongString(value.as_str().into()));
        }
    }
    Ok(if headers.inner().is_empty() { properties } else { properties.with_headers(headers) })
}

/// Values become strings, which every consumer can read. The broker itself reads `CC` and `BCC`, as arrays.
fn headers(json: &str, max_bytes: usize) -> Result<FieldTable, String> {
    let entries: BTreeMap<String, &RawValue> =
        serde_json::from_str(json).map_err(|_| "the headers are not a JSON object")?;
    let (mut table, mut bytes) = (FieldTable::default(), 0);
    for (name, value) in
        entries.into_iter().map(|(name, value)| (name, value.get())).filter(|(_, value)| *value != "null")
    {
        let mut string = |text: String| {
            bytes += text.len() + 5;
            AMQPValue::LongString(text.into())
        };
        let value = if matches!(name.as_str(), "CC" | "BCC") {
            let keys: Vec<String> = serde_json::from_str(value)
                .map_err(|_| format!("the header {name} must be an array of routing keys"))?;
            AMQPValue::FieldArray(keys.into_iter().map(string).collect::<Vec<_>>().into())
        } else {
            string(serde_json::from_str(value).unwrap_or_else(|_| value.to_owned()))
        };
        bytes += name.len() + 6;
        table.insert(short(&name)?, value);
    }
    match bytes <= max_bytes {
        true => Ok(table),
        false => Err(format!("the headers take {bytes} bytes, and the broker's frame has room for {max_bytes}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{
        fields::{Properties, tests::encode},
        json::tests::random_value,
    };
    use serde_json::{Value, json};

    fn row(headers: &Value) -> Outgoing {
        Outgoing { headers: Some(headers.to_string()), ..Outgoing::default() }
    }

    #[test]
    fn headers_arrive_as_strings_without_the_nulls() {
        let mut rng = fastrand::Rng::with_seed(14);
        for _ in 0..2000 {
            let headers = random_value(&mut rng, 0);
            let sent = properties(&row(&headers), usize::MAX);
            assert_eq!(sent.is_ok(), headers.is_object());
            let Ok(sent) = sent else { continue };
            let present = headers.as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
            let expected = present.map(|(name, value)| (name, value.as_str().map_or(value.to_string(), String::from)));
            let received = Properties::parse(&encode(&sent)).unwrap().headers_json();
            assert_eq!(serde_json::from_str::<Value>(&received).unwrap(), Value::from_iter(expected));
        }
    }

    #[test]
    fn what_is_not_refused_fits_the_frame() {
        let (mut rng, longest, mut fitted) = (fastrand::Rng::with_seed(15), "x".repeat(255), 0);
        for _ in 0..300 {
            let mut headers: Value = (0..rng.usize(..200)).map(|n| (n.to_string(), "v".repeat(n % 3))).collect();
            headers["CC"] = json!(vec![""; rng.usize(..200)]);
            let [tenant, ordering_key, message_type, correlation_id] = [(); 4].map(|()| Some(longest.clone()));
            let (message_id, content_type) = (longest.clone(), longest.clone());
            let row = Outgoing {
                message_id,
                content_type,
                tenant,
                ordering_key,
                message_type,
                correlation_id,
                ..row(&headers)
            };
            let room = rng.usize(..3000);
            let Ok(sent) = properties(&row, room) else { continue };
            // A header frame has 20 bytes besides the properties.
            assert!(encode(&sent).len() + 20 <= room + RESERVED_FRAME_BYTES);
            fitted += 1;
        }
        assert!((50..250).contains(&fitted));
    }

    #[test]
    fn a_nul_is_refused_in_a_name_or_a_property_and_passes_in_a_value() {
        let outcome = |row: Outgoing| properties(&row, 1000).map(|sent| encode(&sent));
        assert!(outcome(row(&json!({"a\0": "b"}))).unwrap_err().contains("NUL"));
        assert!(outcome(Outgoing { message_id: "\0".into(), ..Outgoing::default() }).unwrap_err().contains("NUL"));
        assert!(outcome(row(&json!({"a": "b\0"}))).is_ok());
    }
}
