//! The broker, used as a producer and a consumer would.

use super::{PATIENCE, until};
use futures_util::{StreamExt, future::join_all};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ExchangeKind,
    message::Delivery,
    options::{BasicAckOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub struct Amqp {
    url: String,
    pub connection: Connection,
    pub channel: Channel,
}

#[derive(Clone)]
pub struct Message {
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

/// With an empty id it has no `message_id` property.
pub fn message(id: impl ToString, body: impl Into<Vec<u8>>) -> Message {
    let (id, persistent) = (id.to_string(), BasicProperties::default().with_delivery_mode(2));
    Message {
        properties: if id.is_empty() { persistent } else { persistent.with_message_id(id.into()) },
        body: body.into(),
    }
}

impl Message {
    pub fn header(self, name: &str, value: &str) -> Self {
        self.field(name, AMQPValue::LongString(value.into()))
    }

    pub fn field(self, name: &str, value: AMQPValue) -> Self {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(name.into(), value);
        self.with(|properties| properties.with_headers(headers))
    }

    pub fn with(self, change: impl FnOnce(BasicProperties) -> BasicProperties) -> Self {
        Self { properties: change(self.properties), ..self }
    }
}

impl Amqp {
    pub async fn connect(url: &str) -> Self {
        Self::try_connect(url).await.unwrap()
    }

    pub async fn try_connect(url: &str) -> lapin::Result<Self> {
        let connection = Connection::connect(url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self { url: url.into(), connection, channel })
    }

    /// A value that looks like a number or a boolean becomes one.
    pub async fn declare(&self, queue: &str, arguments: &[(&str, &str)]) {
        let mut table = FieldTable::default();
        for (name, value) in arguments {
            let typed = (value.parse().ok().map(AMQPValue::LongLongInt)).or(value.parse().ok().map(AMQPValue::Boolean));
            table.insert((*name).into(), typed.unwrap_or_else(|| AMQPValue::LongString((*value).into())));
        }
        self.channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), table).await.unwrap();
    }

    /// Declares the topic exchange too.
    pub async fn bind(&self, exchange: &str, key: &str, queue: &str) {
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        self.channel.exchange_declare(exchange.into(), ExchangeKind::Topic, durable, Default::default()).await.unwrap();
        self.channel
            .queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), Default::default())
            .await
            .unwrap();
    }

    pub async fn delete(&self, queue: &str) {
        self.channel.queue_delete(queue.into(), Default::default()).await.unwrap();
    }

    /// In order, and confirmed.
    pub async fn publish(&self, exchange: &str, key: &str, messages: impl IntoIterator<Item = Message>) {
        let mut confirms = Vec::new();
        for Message { properties, body } in messages {
            confirms.push(
                self.channel
                    .basic_publish(exchange.into(), key.into(), Default::default(), &body, properties)
                    .await
                    .unwrap(),
            );
        }
        assert!(join_all(confirms).await.iter().all(|confirm| matches!(confirm, Ok(Confirmation::Ack(None)))));
    }

    /// Ready messages, and consumers.
    pub async fn counts(&self, queue: &str) -> (u32, u32) {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let mut counts = (0, 0);
        // The broker answers with zeros for a quorum queue that takes longer than this.
        until("the queue answers", async || {
            let began = Instant::now();
            let found = self.channel.queue_declare(queue.into(), passive, Default::default()).await.unwrap();
            counts = (found.message_count(), found.consumer_count());
            counts != (0, 0) || began.elapsed() < Duration::from_millis(250)
        })
        .await;
        counts
    }

    /// Waits until the queue has no consumer, so that nothing is unacked, and returns what it holds.
    pub async fn left_in(&self, queue: &str) -> u32 {
        until("the queue has no consumer", async || self.counts(queue).await.1 == 0).await;
        self.counts(queue).await.0
    }

    /// Waits for this many messages, and acks them.
    pub async fn receive(&self, queue: &str, count: usize) -> Vec<Delivery> {
        let channel = self.connection.create_channel().await.unwrap();
        channel.basic_qos(count.clamp(1, 1000) as u16, Default::default()).await.unwrap();
        let mut consumer =
            channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await.unwrap();
        let mut received = Vec::new();
        while received.len() < count {
            let next = tokio::time::timeout(PATIENCE, consumer.next()).await;
            let delivery = next.unwrap_or_else(|_| panic!("received {} of {count}", received.len())).unwrap().unwrap();
            if received.len() % 500 == 499 || received.len() + 1 == count {
                delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
            }
            received.push(delivery);
        }
        channel.close(200, "".into()).await.unwrap();
        received
    }

    pub async fn receive_ids(&self, queue: &str, count: usize) -> Vec<String> {
        let id = |delivery: &Delivery| delivery.properties.message_id().as_ref().unwrap().to_string();
        self.receive(queue, count).await.iter().map(id).collect()
    }

    /// Publishes what lapin refuses to: any bytes as the routing key and as the encoded properties.
    pub async fn publish_raw(&self, exchange: &str, key: &[u8], properties: &[u8], body: &[u8]) {
        let url = url::Url::parse(&self.url).unwrap();
        let mut socket = tokio::net::TcpStream::connect((url.host_str().unwrap(), url.port().unwrap())).await.unwrap();
        let frame = |kind: u8, channel: u8, parts: &[&[u8]]| {
            let payload = parts.concat();
            [&[kind, 0, channel][..], &(payload.len() as u32).to_be_bytes(), &payload, &[0xCE]].concat()
        };
        let login = format!("\0{}\0{}", url.username(), url.password().unwrap());
        let publish: [&[u8]; 6] =
            [&[0, 60, 0, 40, 0, 0, exchange.len() as u8], exchange.as_bytes(), &[key.len() as u8], key, &[0], &[]];
        let header = frame(2, 1, &[&[0, 60, 0, 0], &(body.len() as u64).to_be_bytes(), properties]);
        // Each is answered by one method: start, tune, open-ok, channel open-ok, select-ok and ack.
        let mut answer = Vec::new();
        for request in [
            b"AMQP\0\0\x09\x01".to_vec(),
            frame(
                1,
                0,
                &[
                    b"\0\x0a\0\x0b\0\0\0\0\x05PLAIN",
                    &(login.len() as u32).to_be_bytes(),
                    login.as_bytes(),
                    b"\x05en_US",
                ],
            ),
            [frame(1, 0, &[&[0, 10, 0, 31, 0, 1, 0, 2, 0, 0, 0, 0]]), frame(1, 0, &[&[0, 10, 0, 40, 1, b'/', 0, 0]])]
                .concat(),
            frame(1, 1, &[&[0, 20, 0, 10, 0]]),
            frame(1, 1, &[&[0, 85, 0, 10, 0]]),
            [frame(1, 1, &publish), header, frame(3, 1, &[body])].concat(),
        ] {
            socket.write_all(&request).await.unwrap();
            socket.read_exact(&mut [0; 3]).await.unwrap();
            answer = vec![0; socket.read_u32().await.unwrap() as usize + 1];
            socket.read_exact(&mut answer).await.unwrap();
        }
        assert_eq!(answer[..4], [0, 60, 0, 80], "{}", answer.escape_ascii());
    }
}
