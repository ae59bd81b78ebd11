//! `postbox check`: finds what will hurt later. It changes nothing, in the database or in the broker.

use super::Operator;
use crate::{
    broker::{Connection, QueueFacts},
    config::{Inbox, Outbox},
    error::Result,
    store::{
        records::{Finding, Severity, Side},
        selectors,
    },
};

impl Operator<'_> {
    pub async fn check(&self) -> Vec<Finding> {
        let mut found =
            self.store.diagnose(self.config.migrate).await.unwrap_or_else(|error| failed("database", error));
        if self.store.prepare(false).await.is_ok() {
            found.extend(self.check_stored().await.unwrap_or_else(|error| failed("database", error)));
        }
        let connection = match Connection::open(&self.config.broker, 0, "check").await {
            Ok(connection) => connection,
            Err(error) => return found.into_iter().chain(failed("broker", error)).collect(),
        };
        found.push(Severity::Ok.finding("broker", format!("connected to {}", connection.address)));
        for inbox in &self.config.inboxes {
            let subject = format!("inbox {}", inbox.name);
            found.extend(
                check_inbox(&connection, inbox, &subject).await.unwrap_or_else(|error| failed(&subject, error)),
            );
        }
        for outbox in &self.config.outboxes {
            let subject = format!("outbox {}", outbox.name);
            found.extend(
                check_outbox(&connection, outbox, &subject).await.unwrap_or_else(|error| failed(&subject, error)),
            );
        }
        connection.close().await;
        found
    }

    async fn check_stored(&self) -> Result<Vec<Finding>> {
        let mut found = Vec::new();
        for inbox in &self.config.inboxes {
            let stored = self.store.selectors_in_use(&inbox.name).await?;
            let refusal = stored.and_then(|stored| selectors::reconcile(&stored, inbox).err());
            found.extend(refusal.map(|refusal| Severity::Error.finding(&format!("inbox {}", inbox.name), refusal)));
        }
        for status in self.store.status().await? {
            let subject = format!("{} {}", status.side.name(), status.name);
            let ours = self.config.outboxes.iter().any(|outbox| outbox.name == status.name);
            if status.side == Side::Outbox && !ours && !status.served && status.pending + status.dead > 0 {
                let message = format!(
                    "has {} messages and no sidecar: add it to a config, or discard them",
                    status.pending + status.dead
                );
                found.push(Severity::Warning.finding(&subject, message));
            }
            if status.paused {
                found.push(
                    Severity::Warning
                        .finding(&subject, format!("is paused: `postbox resume {}` ends that", status.name)),
                );
            }
        }
        Ok(found)
    }
}

fn failed(subject: &str, error: crate::error::Error) -> Vec<Finding> {
    vec![Severity::Error.finding(subject, error)]
}

async fn check_inbox(connection: &Connection, inbox: &Inbox, subject: &str) -> Result<Vec<Finding>> {
    let (queue, mut found) = (&inbox.queue, Vec::new());
    for binding in inbox.declare.iter().flat_map(|declare| &declare.bindings) {
        if binding.exchange_type.is_none() && !connection.has_exchange(&binding.exchange).await? {
            let message = format!(
                "the exchange `{}` does not exist: create it, or add `exchange_type` to the binding",
                binding.exchange
            );
            found.push(Severity::Error.finding(subject, message));
        }
    }
    if !connection.has_queue(queue).await? {
        found.push(match inbox.declare {
            Some(_) => Severity::Ok.finding(subject, format!("the queue `{queue}` will be declared")),
            None => Severity::Error
                .finding(subject, format!("the queue `{queue}` does not exist: create it, or add `declare`")),
        });
        return Ok(found);
    }
    connection.check_read_access(queue).await.map_err(|error| error.context("give the user the read permission"))?;
    found.push(Severity::Ok.finding(subject, format!("may read the queue `{queue}`")));
    let risks = match connection.queue_facts(queue).await? {
        Some(facts) => risks(inbox, &facts),
        None => vec![(
            Severity::Unknown,
            "the queue's arguments are hidden without the configure permission. See that it is durable, that a quorum \
             queue has a dead-letter exchange or a very high delivery limit, and that an ordered one has a single \
             active consumer",
        )],
    };
    Ok(found
        .into_iter()
        .chain(risks.into_iter().map(|(severity, message)| severity.finding(subject, message)))
        .collect())
}

fn risks(inbox: &Inbox, facts: &QueueFacts) -> Vec<(Severity, &'static str)> {
    let argument = |name: &str| facts.arguments.get(name).map(String::as_str);
    let (kind, dead_letters) = (argument("x-queue-type"), argument("x-dead-letter-exchange").is_some());
    let few_deliveries = argument("x-delivery-limit")
        .and_then(|limit| limit.parse().ok())
        .is_none_or(|limit: i64| (0..1000).contains(&limit));
    let is_bounded = argument("x-max-length").or(argument("x-max-length-bytes")).is_some();
    let all = [
        (
            kind == Some("stream"),
            Severity::Error,
            "the queue is a stream, and a restart would skip its backlog: use a quorum queue",
        ),
        (
            !facts.durable,
            Severity::Error,
            "the queue is not durable, so a broker restart empties it: recreate it as durable",
        ),
        (
            argument("auto_delete").is_some(),
            Severity::Error,
            "the queue is deleted when its consumer leaves: recreate it without auto-delete",
        ),
        (
            kind == Some("quorum") && few_deliveries && !dead_letters,
            Severity::Warning,
            "this quorum queue drops a message after a few deliveries (by default 20, from RabbitMQ 4.0). Unless a \
             policy, which cannot be seen from here, already does so, give it a dead-letter exchange or a very high \
             delivery-limit",
        ),
        (
            is_bounded && !dead_letters && argument("x-overflow").is_none_or(|overflow| overflow == "drop-head"),
            Severity::Warning,
            "the queue drops its oldest messages when it is full: set its overflow to reject-publish",
        ),
        (
            argument("x-message-ttl").is_some() && !dead_letters || argument("x-expires").is_some(),
            Severity::Warning,
            "the queue or its messages expire, so a long outage loses them: remove x-message-ttl and x-expires",
        ),
        (
            inbox.is_ordered() && argument("x-single-active-consumer") != Some("true"),
            Severity::Warning,
            "the inbox is ordered, but its queue lacks x-single-active-consumer, so any other consumer breaks the \
             order: recreate it with that argument",
        ),
        (
            inbox.dead_letter_conflicts && !dead_letters,
            Severity::Unknown,
            "on_conflict is dead_letter, but no argument names a dead-letter exchange. Unless a policy does, a \
             conflict is only quarantined",
        ),
    ];
    all.into_iter().filter(|(applies, ..)| *applies).map(|(_, severity, message)| (severity, message)).collect()
}

async fn check_outbox(connection: &Connection, outbox: &Outbox, subject: &str) -> Result<Vec<Finding>> {
    let (exchange, key) = (&outbox.exchange, &outbox.routing_key);
    if !connection.has_exchange(exchange).await? {
        return Ok(vec![match outbox.exchange_type {
            Some(_) => Severity::Ok.finding(subject, format!("the exchange `{exchange}` will be declared")),
            None => Severity::Error
                .finding(subject, format!("the exchange `{exchange}` does not exist: create it, or add `declare`")),
        }]);
    }
    connection.check_write_access(outbox).await.map_err(|error| error.context("give the user the write permission"))?;
    Ok(vec![match exchange.as_str() {
        "" if connection.has_queue(key).await.is_ok_and(|exists| !exists) => Severity::Warning.finding(
            subject,
            format!("there is no queue `{key}`, so a message without its own routing key ends dead: create it"),
        ),
        "" => Severity::Ok.finding(subject, "may publish to the default exchange"),
        _ => Severity::Ok.finding(
            subject,
            format!("may publish to the exchange `{exchange}`; its bindings cannot be seen from here"),
        ),
    }])
}
