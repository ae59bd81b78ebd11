//! Publishes transfers in order, each until the broker has confirmed it. It repeats some on purpose, and catches up
//! after an outage.

use crate::{
    Plan,
    broker::Broker,
    support::{Amqp, Message, message},
    transfer::{ACCOUNTS, Transfer},
};
use lapin::{Confirmation, options::BasicPublishOptions};
use std::{cell::Cell, time::Duration};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::{interval, sleep, timeout},
};

const BATCHES_A_SECOND: usize = 10;

pub struct Producer<'a> {
    broker: &'a Broker,
    queue: &'a str,
    plan: Plan,
    confirmed: Cell<usize>,
    finishing: Cell<bool>,
    publishing: Mutex<()>,
}

impl<'a> Producer<'a> {
    pub fn new(broker: &'a Broker, queue: &'a str, plan: Plan) -> Self {
        let (confirmed, finishing, publishing) = Default::default();
        Self { broker, queue, plan, confirmed, finishing, publishing }
    }

    /// The transfers from 0 up to this are confirmed.
    pub fn confirmed(&self) -> usize {
        self.confirmed.get()
    }

    pub fn finish(&self) {
        self.finishing.set(true);
    }

    pub async fn pause(&self) -> MutexGuard<'_, ()> {
        self.publishing.lock().await
    }

    pub async fn run(&self) {
        // A batch has no key twice, so that repeating it whole cannot reorder one.
        let size = (self.plan.rate / BATCHES_A_SECOND).clamp(1, ACCOUNTS);
        let (mut ticks, mut amqp) = (interval(Duration::from_secs(1) / BATCHES_A_SECOND as u32), None);
        while !self.finishing.get() {
            ticks.tick().await;
            let (_turn, first) = (self.publishing.lock().await, self.confirmed());
            let batch = (first..first + size).chain((first > 0).then(|| first - 1 - first.min(1000) / 2));
            loop {
                let connection = match amqp.take() {
                    Some(connection) => connection,
                    None => self.broker.connect().await,
                };
                if let Ok(Ok(true)) = timeout(Duration::from_secs(20), self.publish(&connection, batch.clone())).await {
                    amqp = Some(connection);
                    break;
                }
                sleep(Duration::from_millis(300)).await;
            }
            self.confirmed.set(first + size);
        }
    }

    async fn publish(&self, amqp: &Amqp, numbers: impl Iterator<Item = usize>) -> lapin::Result<bool> {
        let (mut confirms, mandatory) = (Vec::new(), BasicPublishOptions { mandatory: true, ..Default::default() });
        for n in numbers {
            let Message { properties, body } = message(n, Transfer::nth(self.plan.seed, n).json());
            confirms
                .push(amqp.channel.basic_publish("".into(), self.queue.into(), mandatory, &body, properties).await?);
        }
        let answers = futures_util::future::try_join_all(confirms).await?;
        Ok(answers.iter().all(|answer| matches!(answer, Confirmation::Ack(None))))
    }
}
