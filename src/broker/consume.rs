//! One consumer on a channel of its own, so that one ack covers a whole batch.

use super::{
    connection::{Connection, classify},
    tap::Delivery,
};
use crate::error::{Error, Result};
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicRejectOptions};
use std::sync::Arc;
use tokio::sync::mpsc;

/// A batch is full once it has reached this, however few its messages.
const BATCH_BYTES: usize = 1 << 20;

pub struct Subscription {
    connection: Arc<Connection>,
    channel: lapin::Channel,
    tag: String,
    /// Yields no delivery, because the tap takes those, but ends with the subscription.
    consumer: lapin::Consumer,
    deliveries: mpsc::UnboundedReceiver<Delivery>,
    /// The next batch so far, and its bytes.
    gathered: (Vec<Delivery>, usize),
    cancelled: bool,
}

impl Subscription {
    pub async fn open(connection: Arc<Connection>, queue: &str, prefetch: u16) -> Result<Self> {
        let channel = connection.channel().await?;
        connection.call(channel.basic_qos(prefetch, Default::default())).await?;
        let tag = format!("postbox-{:016x}", fastrand::u64(..));
        let (sender, deliveries) = mpsc::unbounded_channel();
        {
            let consumers = &mut connection.routes.lock().unwrap().consumers;
            consumers.retain(|_, sender| !sender.is_closed());
            consumers.insert(tag.clone().into_bytes(), sender);
        }
        let consume = channel.basic_consume(queue.into(), tag.as_str().into(), Default::default(), Default::default());
        let consumer = connection.call(consume).await?;
        Ok(Self { connection, channel, tag, consumer, deliveries, gathered: Default::default(), cancelled: false })
    }

    /// Waits for one delivery, or for a `full` batch, and adds those that have arrived as well. Safe to abandon.
    /// `None`: all that came before the answer to [`Self::cancel`] has been returned. Waiting for a full one never ends
    /// in that, or in an error.
    pub async fn batch(&mut self, max_count: usize, full: bool) -> Result<Option<Vec<Delivery>>> {
        let (batch, bytes) = &mut self.gathered;
        while batch.len() < max_count && *bytes < BATCH_BYTES {
            let delivery = match self.deliveries.try_recv() {
                Ok(delivery) => delivery,
                Err(_) if !full && !batch.is_empty() => break,
                Err(_) => tokio::select! {
                    biased;
                    Some(delivery) = self.deliveries.recv() => delivery,
                    end = self.consumer.next(), if !full => return match end {
                        Some(Err(error)) => Err(classify(&error)),
                        _ if self.cancelled => Ok(None),
                        _ => Err(Error::Unavailable("the broker ended the subscription: is the queue gone?".into())),
                    },
                    () = self.connection.ended(), if !full => return Err(self.connection.lost()),
                    else => std::future::pending().await,
                },
            };
            *bytes += delivery.message.size();
            batch.push(delivery);
        }
        Ok(Some(std::mem::take(&mut self.gathered).0))
    }

    /// How many deliveries have arrived and not been returned yet.
    pub fn waiting(&self) -> usize {
        self.deliveries.len() + self.gathered.0.len()
    }

    pub fn is_open(&self) -> bool {
        self.connection.is_open() && self.channel.status().connected()
    }

    /// Sends one delivery to the queue's dead-letter exchange.
    pub async fn reject(&self, tag: u64) -> Result<()> {
        Ok(self.connection.call(self.channel.basic_reject(tag, BasicRejectOptions { requeue: false })).await?)
    }

    pub async fn ack_up_to(&self, tag: u64) -> Result<()> {
        Ok(self.connection.call(self.channel.basic_ack(tag, BasicAckOptions { multiple: true })).await?)
    }

    /// Asks for no more deliveries. It does not wait, because the answer comes behind those already on their way.
    pub fn cancel(&mut self) {
        if !std::mem::replace(&mut self.cancelled, true) {
            let (channel, tag) = (self.channel.clone(), self.tag.as_str().into());
            tokio::spawn(async move { channel.basic_cancel(tag, Default::default()).await });
        }
    }

    /// Hands back all that is unacked. The consumer outlives the channel: dropping it first would send a cancel, which
    /// lets a successor overtake the messages still held here.
    pub async fn close(&mut self) {
        self.deliveries.close();
        self.gathered = Default::default();
        while self.deliveries.try_recv().is_ok() {}
        self.connection.close_channel(&self.channel).await;
    }
}

impl Drop for Subscription {
    /// Only a panic drops an open subscription, and lapin's cancel must not reach the broker then either.
    fn drop(&mut self) {
        if self.is_open() {
            self.connection.abort();
        }
    }
}
