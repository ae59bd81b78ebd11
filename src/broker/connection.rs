//! One connection to one node.

use super::{
    budget::Budget,
    tap::{Routes, Tap},
    transport,
};
use crate::{
    config::{Endpoint, Node},
    error::{Error, Result, within},
};
use futures_util::TryFutureExt;
use lapin::uri::AMQPUri;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::io::BufReader;
use tokio_util::sync::CancellationToken;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const CALL_LIMIT: Duration = Duration::from_secs(10);
/// Short, because the broker hands a silent consumer's messages to its successor only after two or three of these.
const HEARTBEAT_SECONDS: u16 = 5;
const PIPE_BYTES: usize = 256 << 10;
/// Received and not yet stored, over all inboxes.
const DELIVERY_BUDGET_BYTES: usize = 12 << 20;

pub struct Connection {
    pub address: String,
    pub(super) amqp: lapin::Connection,
    pub(super) routes: Arc<Mutex<Routes>>,
    ended: CancellationToken,
    cause: Arc<Mutex<Option<String>>>,
}

impl Connection {
    /// Tries each node, starting from the `first`.
    pub async fn open(endpoint: &Endpoint, first: usize, purpose: &str) -> Result<Self> {
        let nodes = endpoint.nodes().map_err(Error::NeedsOperator)?;
        let mut failure: Option<Error> = None;
        for node in nodes.iter().cycle().skip(first % nodes.len()).take(nodes.len()) {
            match within(CONNECT_LIMIT, "it", Self::open_node(endpoint, node, purpose)).await {
                Ok(connection) => return Ok(connection),
                Err(error) => {
                    let error =
                        node.explain(error).context(format!("cannot connect to the broker at {}", node.address()));
                    failure = Some(failure.into_iter().fold(error, Error::context));
                }
            }
        }
        Err(failure.expect("an endpoint has at least one node"))
    }

    async fn open_node(endpoint: &Endpoint, node: &Node, purpose: &str) -> Result<Self> {
        let mut uri: AMQPUri = node.url.as_str().parse().map_err(Error::NeedsOperator)?;
        uri.query.heartbeat = uri.query.heartbeat.or(Some(HEARTBEAT_SECONDS));
        if let Some(password) = &node.password {
            uri.authority.userinfo.password = password.clone();
        }
        // People end a URL with a slash and mean the default virtual host.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        let tls = endpoint.tls.clone().unwrap_or_default();
        let socket = transport::dial(&uri, &tls).await.map_err(|error| match error.to_string() {
            text if text.contains("InvalidContentType") => Error::NeedsOperator("that port does not speak TLS".into()),
            text => Error::Unavailable(text),
        })?;

        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        let (routes, cause, ended) =
            (Arc::<Mutex<Routes>>::default(), Arc::new(Mutex::new(None)), CancellationToken::new());
        let tap = Tap::new(routes.clone(), Budget::new(DELIVERY_BUDGET_BYTES));
        let (pump_ended, pump_cause) = (ended.clone(), cause.clone());
        tokio::spawn(async move {
            let _end = pump_ended.drop_guard_ref();
            let ((from_broker, mut to_broker), (from_lapin, to_lapin)) =
                (tokio::io::split(socket), tokio::io::split(ours));
            let mut from_lapin = BufReader::with_capacity(PIPE_BYTES, from_lapin);
            let result = tokio::select! {
                biased;
                () = pump_ended.cancelled() => Ok(()),
                result = tokio::io::copy_buf(&mut from_lapin, &mut to_broker) => result.map(drop),
                result = tap.run(from_broker, to_lapin) => result,
            };
            *pump_cause.lock().unwrap() = result.err().map(|error| error.to_string());
        });

        let abandoned = ended.clone().drop_guard();
        let name = format!("postbox {purpose} on {}", crate::host_name());
        let amqp = transport::handshake(uri, theirs, &name).await;
        let amqp =
            amqp.map_err(|error| cause.lock().unwrap().take().map_or_else(|| classify(&error), Error::Unavailable))?;
        abandoned.disarm();
        Ok(Self { address: node.address(), amqp, routes, ended, cause })
    }

    pub fn is_open(&self) -> bool {
        !self.ended.is_cancelled() && self.amqp.status().connected()
    }

    /// By a memory or disk alarm. lapin then writes nothing at all.
    pub fn is_blocked(&self) -> bool {
        self.amqp.status().blocked()
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub fn lost(&self) -> Error {
        let cause = self.cause.lock().unwrap().clone().unwrap_or_else(|| "it was closed, or fell silent".into());
        Error::Unavailable(format!("lost the connection to the broker at {}: {cause}", self.address))
    }

    /// Drops the socket, which makes the broker take back all that is unacked.
    pub fn abort(&self) {
        self.ended.cancel();
    }

    pub async fn close(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.amqp.close(200, "stopping".into())).await;
        self.abort();
    }

    /// No answer may only mean that one queue is stuck, so the connection is left to the others. Heartbeats judge it.
    pub(super) async fn call<T>(&self, call: impl Future<Output = lapin::Result<T>>) -> Result<T, CallError> {
        let silent = || Error::Unavailable("no answer from the broker in 10 seconds".into());
        match tokio::time::timeout(CALL_LIMIT, call).await {
            Ok(result) => result.map_err(|error| CallError { code: reply_code(&error), error: classify(&error) }),
            Err(_) => Err(CallError { code: None, error: if self.is_blocked() { blocked() } else { silent() } }),
        }
    }

    /// Dropping it closes it, once the broker gets round to that.
    pub(super) async fn channel(&self) -> Result<lapin::Channel, CallError> {
        let channel = self.amqp.create_channel().inspect_err(|error| {
            if matches!(error.kind(), lapin::ErrorKind::ChannelsLimitReached) {
                self.abort(); // frees those that stuck calls have left behind
            }
        });
        self.call(channel).await
    }

    pub(super) async fn close_channel(&self, channel: &lapin::Channel) {
        if channel.status().connected() && !self.is_blocked() {
            let _ = self.call(channel.close(200, "done".into())).await;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.abort();
    }
}

pub(super) struct CallError {
    pub code: Option<u16>,
    pub error: Error,
}

impl From<CallError> for Error {
    fn from(failure: CallError) -> Self {
        failure.error
    }
}

pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
pub(super) const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

pub fn blocked() -> Error {
    Error::Unavailable("the broker has blocked publishing: it is low on memory or disk".into())
}

pub(super) fn reply_code(error: &lapin::Error) -> Option<u16> {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(reply) => Some(reply.get_id()),
        _ => None,
    }
}

pub(super) fn classify(error: &lapin::Error) -> Error {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(reply) => match reply.get_id() {
            ACCESS_REFUSED | NOT_FOUND | PRECONDITION_FAILED | NOT_ALLOWED => {
                Error::NeedsOperator(reply.get_message().to_string())
            }
            _ => Error::Unavailable(reply.get_message().to_string()),
        },
        _ => Error::Unavailable(error.to_string()),
    }
}
