//! Queues and exchanges. One that exists is used as it is, so a user without the configure permission can run.

use super::connection::{CallError, Connection, NOT_FOUND, PRECONDITION_FAILED};
use crate::{
    config::{Argument, Inbox, Outbox},
    error::{Error, Result},
};
use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// From RabbitMQ 4.0 a quorum queue drops a message after 20 deliveries. 3.x would take "unlimited", -1, for a limit.
const DELIVERY_LIMIT: i64 = 2_000_000_000;

/// The broker reports a quorum queue that takes longer than this as empty and without consumers.
const COUNT_LIMIT: Duration = Duration::from_millis(250);

/// What the broker lets on about a queue. Policies do not show here.
#[derive(Debug, Default)]
pub struct QueueFacts {
    pub durable: bool,
    pub arguments: BTreeMap<String, String>,
}

impl Connection {
    /// Declares what the inbox's config asks for.
    pub async fn prepare_queue(&self, inbox: &Inbox) -> Result<()> {
        let queue = inbox.queue.as_str();
        let exists = self.has_queue(queue).await?;
        let Some(declare) = &inbox.declare else {
            let missing =
                || Error::NeedsOperator(format!("the queue `{queue}` does not exist: create it, or add `declare`"));
            return exists.ok_or_else(missing);
        };
        for binding in &declare.bindings {
            self.prepare_exchange(&binding.exchange, binding.exchange_type.as_deref(), "exchange_type").await?;
        }
        let channel = self.channel().await?;
        if !exists {
            let mut arguments = FieldTable::default();
            let mut set = |name: &str, value| {
                arguments.insert(name.into(), value);
            };
            set("x-queue-type", AMQPValue::LongString(if declare.quorum { "quorum" } else { "classic" }.into()));
            if declare.quorum {
                set("x-delivery-limit", AMQPValue::LongLongInt(DELIVERY_LIMIT));
            }
            if inbox.is_ordered() {
                set("x-single-active-consumer", AMQPValue::Boolean(true));
            }
            if declare.arguments.iter().any(|(name, _)| name.starts_with("x-max-length")) {
                set("x-overflow", AMQPValue::LongString("reject-publish".into()));
            }
            for (name, value) in &declare.arguments {
                let value = match value {
                    Argument::Bool(value) => AMQPValue::Boolean(*value),
                    Argument::Integer(value) => AMQPValue::LongLongInt(*value),
                    Argument::Text(value) => AMQPValue::LongString(value.as_str().into()),
                };
                set(name, value);
            }
            self.call(channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments)).await?;
        }
        for binding in &declare.bindings {
            let (exchange, key) = (binding.exchange.as_str().into(), binding.routing_key.as_str().into());
            self.call(channel.queue_bind(queue.into(), exchange, key, Default::default(), Default::default())).await?;
        }
        self.close_channel(&channel).await;
        Ok(())
    }

    pub async fn prepare_outbox(&self, outbox: &Outbox) -> Result<()> {
        self.prepare_exchange(&outbox.exchange, outbox.exchange_type.as_deref(), "declare").await
    }

    async fn prepare_exchange(&self, name: &str, kind: Option<&str>, setting: &str) -> Result<()> {
        if self.has_exchange(name).await? {
            return Ok(());
        }
        let missing =
            || Error::NeedsOperator(format!("the exchange `{name}` does not exist: create it, or add `{setting}`"));
        let kind = ExchangeKind::Custom(kind.ok_or_else(missing)?.into());
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let channel = self.channel().await?;
        self.call(channel.exchange_declare(name.into(), kind, durable, Default::default())).await?;
        self.close_channel(&channel).await;
        Ok(())
    }

    pub async fn has_queue(&self, queue: &str) -> Result<bool> {
        Ok(self.look_at(queue).await?.is_some())
    }

    /// `None`: the queue is empty, or too slow to say.
    pub async fn has_consumers(&self, queue: &str) -> Result<Option<bool>> {
        let Some((queue, took)) = self.look_at(queue).await? else { return Ok(Some(false)) };
        let is_sure = took < COUNT_LIMIT || queue.consumer_count() > 0 || queue.message_count() > 0;
        Ok(is_sure.then(|| queue.consumer_count() > 0))
    }

    /// Its counts, and how long they took to come. `None` if there is no such queue.
    async fn look_at(&self, queue: &str) -> Result<Option<(lapin::Queue, Duration)>> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let (channel, began) = (self.channel().await?, Instant::now());
        let answer = self.call(channel.queue_declare(queue.into(), passive, Default::default())).await;
        let took = began.elapsed();
        self.close_channel(&channel).await;
        Ok(found(answer)?.map(|queue| (queue, took)))
    }

    pub async fn has_exchange(&self, name: &str) -> Result<bool> {
        if name.is_empty() {
            return Ok(true);
        }
        let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
        let channel = self.channel().await?;
        let answer =
            self.call(channel.exchange_declare(name.into(), ExchangeKind::Direct, passive, Default::default())).await;
        self.close_channel(&channel).await;
        Ok(found(answer)?.is_some())
    }

    /// Learns an existing queue's arguments. AMQP has no call for that, but the broker refuses a declaration that
    /// differs by naming one difference, and changes nothing when it is equal. `None`: it would not tell.
    pub async fn queue_facts(&self, queue: &str) -> Result<Option<QueueFacts>> {
        let (mut facts, mut arguments) = (QueueFacts { durable: true, ..Default::default() }, FieldTable::default());
        let mut options = QueueDeclareOptions::durable();
        for _ in 0..30 {
            let channel = self.channel().await?;
            let answer = self.call(channel.queue_declare(queue.into(), options, arguments.clone())).await;
            self.close_channel(&channel).await;
            let refusal = match answer {
                Ok(_) => return Ok(Some(facts)),
                Err(CallError { code: Some(PRECONDITION_FAILED), error }) => error.to_string(),
                Err(CallError { code: Some(_), .. }) => break,
                Err(failure) => return Err(failure.into()),
            };
            let quoted = |text: &str| text.split('\'').nth(1).map(str::to_owned);
            let current = refusal.rsplit_once("but current is ").map(|(_, current)| current);
            let Some(((name, value), current)) = quoted(&refusal).zip(current.and_then(quoted)).zip(current) else {
                break;
            };
            match name.as_str() {
                "durable" => (options.durable, facts.durable) = (false, false),
                "auto_delete" => options.auto_delete = true,
                _ => {
                    let typed = match value.parse() {
                        _ if current.ends_with("'bool'") => AMQPValue::Boolean(value == "true"),
                        Ok(number) if !current.ends_with("'longstr'") => AMQPValue::LongLongInt(number),
                        _ => AMQPValue::LongString(value.as_str().into()),
                    };
                    arguments.insert(name.as_str().into(), typed);
                }
            }
            facts.arguments.insert(name, value);
        }
        Ok(None)
    }

    /// Whether this user may read the queue. It acks nothing and takes nothing: the broker checks the permission
    /// first, and then refuses the consumer's argument.
    pub async fn check_read_access(&self, queue: &str) -> Result<()> {
        let mut invalid = FieldTable::default();
        invalid.insert("x-priority".into(), AMQPValue::LongString("none".into()));
        let channel = self.channel().await?;
        self.call(channel.basic_qos(1, Default::default())).await?;
        let answer =
            self.call(channel.basic_consume(queue.into(), "postbox check".into(), Default::default(), invalid)).await;
        self.close_channel(&channel).await;
        match answer {
            Ok(_) | Err(CallError { code: Some(PRECONDITION_FAILED), .. }) => Ok(()),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Whether this user may publish to the exchange. The publish is in a transaction that is never committed.
    pub async fn check_write_access(&self, outbox: &Outbox) -> Result<()> {
        let channel = self.channel().await?;
        let (exchange, key) = (outbox.exchange.as_str().into(), outbox.routing_key.as_str().into());
        self.call(channel.tx_select()).await?;
        self.call(channel.basic_publish(exchange, key, Default::default(), b"", Default::default())).await?;
        let answer = self.call(channel.tx_rollback()).await;
        self.close_channel(&channel).await;
        Ok(answer?)
    }
}

fn found<T>(answer: Result<T, CallError>) -> Result<Option<T>> {
    match answer {
        Ok(value) => Ok(Some(value)),
        // A queue whose node is down is reported with this code too, in other words.
        Err(CallError { code: Some(NOT_FOUND), error }) if error.to_string().starts_with("NOT_FOUND - no ") => Ok(None),
        Err(failure) => Err(failure.into()),
    }
}
