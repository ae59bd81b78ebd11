//! Reads the broker's frames before lapin does, and takes out deliveries and returns.
//!
//! lapin would end the connection at a message that it cannot parse, buffer deliveries without bound, and hand a
//! return to the wrong publish. It still sees every other frame.

use super::budget::{Budget, Charge};
use crate::{
    message::{
        Incoming,
        fields::{Cursor, Properties},
    },
    text,
};
use bytes::{Bytes, BytesMut};
use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT_FRAME: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0xCE];
const BASIC_RETURN: [u8; 4] = [0, 60, 0, 50];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// The broker sends a message's properties in one frame, whatever `frame_max` says.
const MAX_FRAME_BYTES: usize = 128 << 20;
/// The most that RabbitMQ can be configured to accept.
const MAX_BODY_BYTES: u64 = 512 << 20;
const READ_BYTES: usize = 64 << 10;
/// What a delivery costs beyond its own bytes, so that the budget also bounds a flood of empty ones.
const DELIVERY_OVERHEAD_BYTES: usize = 512;

pub struct Delivery {
    pub tag: u64,
    pub message: Incoming,
    _charge: Charge,
}

/// The broker's reasons for returning messages, by message id.
pub type Returns = Arc<Mutex<HashMap<Vec<u8>, String>>>;

#[derive(Default)]
pub struct Routes {
    pub consumers: HashMap<Vec<u8>, mpsc::UnboundedSender<Delivery>>,
    pub publishers: HashMap<u16, Returns>,
}

pub struct Tap {
    routes: Arc<Mutex<Routes>>,
    budget: Arc<Budget>,
    /// By channel, because the frames of different channels may interleave.
    arriving: HashMap<u16, Arriving>,
}

struct Arriving {
    purpose: Purpose,
    message: Incoming,
    body: Vec<u8>,
    /// Known once the header frame has come.
    body_bytes: Option<usize>,
}

enum Purpose {
    Deliver { to: Option<mpsc::UnboundedSender<Delivery>>, tag: u64 },
    Return { reason: String },
}

impl Tap {
    pub fn new(routes: Arc<Mutex<Routes>>, budget: Arc<Budget>) -> Self {
        Self { routes, budget, arriving: HashMap::new() }
    }

    /// Runs until the connection ends. Stops reading while the deliveries in hand exceed the budget.
    pub async fn run(
        mut self,
        mut broker: impl AsyncRead + Unpin,
        mut lapin: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut buffer, mut passed, mut last_passed) = (BytesMut::new(), Vec::new(), Instant::now());
        loop {
            if self.budget.has_room() || tokio::time::timeout(Duration::from_secs(1), self.budget.room()).await.is_ok()
            {
                buffer.reserve(READ_BYTES);
                if broker.read_buf(&mut buffer).await? == 0 {
                    return Ok(());
                }
                self.consume(&mut buffer, &mut passed)
                    .ok_or_else(|| io::Error::other("the answer is not AMQP 0-9-1"))?;
            }
            // lapin takes silence for a dead broker, and would hear nothing during a run of deliveries or a pause.
            if passed.is_empty() && last_passed.elapsed() >= Duration::from_secs(1) {
                passed.extend(HEARTBEAT_FRAME);
            }
            if !passed.is_empty() {
                lapin.write_all(&passed).await?;
                passed.clear();
                last_passed = Instant::now();
            }
        }
    }

    /// Handles the complete frames at the start of `buffer`, and appends lapin's to `passed`. `None`: malformed.
    fn consume(&mut self, buffer: &mut BytesMut, passed: &mut Vec<u8>) -> Option<()> {
        let mut rest = &buffer[..];
        while let [kind, c0, c1, s0, s1, s2, s3, ..] = *rest {
            let size = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
            if size > MAX_FRAME_BYTES || !matches!(kind, METHOD | HEADER | BODY | 8) {
                return None;
            }
            let Some(frame) = rest.split_off(..size + 8) else { break };
            if frame[size + 7] != 0xCE {
                return None;
            }
            if !self.divert(kind, u16::from_be_bytes([c0, c1]), Cursor(&frame[7..size + 7]))? {
                passed.extend_from_slice(frame);
            }
        }
        let used = buffer.len() - rest.len();
        bytes::Buf::advance(buffer, used);
        Some(())
    }

    /// Whether the frame was ours. What is kept is copied, so that a small message does not pin a large buffer.
    fn divert(&mut self, kind: u8, channel: u16, mut frame: Cursor) -> Option<bool> {
        let arriving = match kind {
            METHOD => {
                let purpose = match frame.array()? {
                    BASIC_DELIVER => {
                        let to = self.routes.lock().unwrap().consumers.get(frame.short_string()?).cloned();
                        let tag = u64::from_be_bytes(frame.array()?);
                        frame.take(1)?;
                        Purpose::Deliver { to, tag }
                    }
                    BASIC_RETURN => {
                        let code = u16::from_be_bytes(frame.array()?);
                        Purpose::Return { reason: format!("{code} {}", text::escaped(frame.short_string()?)) }
                    }
                    _ => return Some(false),
                };
                let [exchange, routing_key] =
                    [frame.short_string()?, frame.short_string()?].map(Bytes::copy_from_slice);
                let message = Incoming { exchange, routing_key, ..Incoming::default() };
                self.arriving.insert(channel, Arriving { purpose, message, body: Vec::new(), body_bytes: None });
                return Some(true);
            }
            HEADER => {
                let arriving = self.arriving.get_mut(&channel).filter(|arriving| arriving.body_bytes.is_none())?;
                frame.take(4)?;
                let size = Some(u64::from_be_bytes(frame.array()?)).filter(|size| *size <= MAX_BODY_BYTES)? as usize;
                arriving.body.reserve_exact(size);
                arriving.body_bytes = Some(size);
                arriving.message.properties = Bytes::copy_from_slice(frame.0);
                arriving
            }
            BODY => {
                let arriving = self.arriving.get_mut(&channel)?;
                arriving.body_bytes?.checked_sub(arriving.body.len() + frame.0.len())?;
                arriving.body.extend_from_slice(frame.0);
                arriving
            }
            _ => return Some(false),
        };
        if arriving.body_bytes == Some(arriving.body.len()) {
            let Arriving { purpose, message, body, .. } = self.arriving.remove(&channel)?;
            self.hand_over(channel, purpose, Incoming { payload: body.into(), ..message })?;
        }
        Some(true)
    }

    fn hand_over(&self, channel: u16, purpose: Purpose, message: Incoming) -> Option<()> {
        match purpose {
            // Without a receiver the channel is closing, and the broker will take the message back.
            Purpose::Deliver { to: None, .. } => {}
            Purpose::Deliver { to: Some(to), tag } => {
                let charge = self.budget.charge(message.size() + DELIVERY_OVERHEAD_BYTES);
                let _ = to.send(Delivery { tag, message, _charge: charge });
            }
            // Recorded before lapin sees the confirm that follows it.
            Purpose::Return { reason } => {
                let id = Properties::parse(&message.properties)?.text("message_id")?.as_bytes().to_vec();
                if let Some(returns) = self.routes.lock().unwrap().publishers.get(&channel) {
                    returns.lock().unwrap().insert(id, reason);
                }
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::fields::tests::{encode, random_properties};
    use lapin::protocol::{AMQPClass, basic, gen_class};

    fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
        [&[kind][..], &channel.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), payload, &[0xCE]].concat()
    }

    fn delivery_frames(channel: u16, tag: u64, properties: &[u8], body: &[u8]) -> Vec<Vec<u8>> {
        let method = [&BASIC_DELIVER[..], b"\x01c", &tag.to_be_bytes(), b"\0\0\x01\xff"].concat();
        let header = [&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), properties].concat();
        let start = [frame(METHOD, channel, &method), frame(HEADER, channel, &header)];
        start.into_iter().chain(body.chunks(7).map(|part| frame(BODY, channel, part))).collect()
    }

    fn tap() -> (Tap, mpsc::UnboundedReceiver<Delivery>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let routes = Routes { consumers: [(b"c".to_vec(), sender)].into(), ..Routes::default() };
        (Tap::new(Arc::new(Mutex::new(routes)), Budget::new(1 << 20)), receiver)
    }

    #[test]
    fn interleaved_deliveries_survive_any_split_and_other_frames_pass() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..1000 {
            let sent: Vec<_> =
                (0..3).map(|_| (random_properties(&mut rng), vec![rng.u8(..); rng.usize(..30)])).collect();
            let mut lines: Vec<_> =
                (0..3).map(|n| delivery_frames(n as u16 + 1, n as u64, &sent[n].0, &sent[n].1)).collect();
            let others = vec![HEARTBEAT_FRAME.to_vec(), frame(METHOD, 9, &[0, 60, 0, 80, 1])];
            lines.push(others.clone());
            let mut stream = Vec::new();
            while !lines.is_empty() {
                let line = rng.usize(..lines.len());
                stream.extend(lines[line].remove(0));
                lines.retain(|line| !line.is_empty());
            }

            let ((mut whole, mut deliveries), mut buffer, mut passed) = (tap(), BytesMut::new(), Vec::new());
            for part in stream.chunks(rng.usize(1..40)) {
                buffer.extend_from_slice(part);
                whole.consume(&mut buffer, &mut passed).unwrap();
            }
            assert_eq!((passed, deliveries.len()), (others.concat(), 3));
            while let Ok(Delivery { tag, message, .. }) = deliveries.try_recv() {
                assert_eq!((message.properties.to_vec(), message.payload.to_vec()), sent[tag as usize]);
            }

            // A damaged stream may be refused, but must not panic.
            let at = rng.usize(..stream.len());
            stream[at] = rng.u8(..);
            let _ = tap().0.consume(&mut stream[..].into(), &mut Vec::new());
        }
    }

    #[test]
    fn a_return_that_lapin_encodes_is_recorded_under_its_own_id_and_channel() {
        let mut rng = fastrand::Rng::with_seed(13);
        for _ in 0..300 {
            let (mut tap, mut stream) = (tap().0, Vec::new());
            let (recorded, mut expected) = ([(); 2].map(|()| Returns::default()), [(); 2].map(|()| HashMap::new()));
            tap.routes.lock().unwrap().publishers.extend((1..).zip(recorded.clone()));
            for id in 0..rng.usize(1..6) {
                let (channel, reply_code, body) = (rng.u16(1..=2), rng.u16(..), vec![0xCE; rng.usize(..20)]);
                let [reply_text, exchange, routing_key] = ["NO_ROUTE", "x", "key"].map(Into::into);
                let method = basic::AMQPMethod::Return(basic::Return { reply_code, reply_text, exchange, routing_key });
                let method = gen_class(&AMQPClass::Basic(method))(Vec::new().into()).unwrap().write;
                let properties = encode(&lapin::BasicProperties::default().with_message_id(id.to_string().into()));
                stream.extend(frame(METHOD, channel, &method));
                stream.extend(delivery_frames(channel, 0, &properties, &body)[1..].concat());
                expected[usize::from(channel) - 1]
                    .insert(id.to_string().into_bytes(), format!("{reply_code} NO_ROUTE"));
            }
            let (mut buffer, mut passed) = (BytesMut::new(), Vec::new());
            for part in stream.chunks(rng.usize(1..40)) {
                buffer.extend_from_slice(part);
                tap.consume(&mut buffer, &mut passed).unwrap();
            }
            assert_eq!((recorded.map(|returns| returns.lock().unwrap().clone()), passed), (expected, Vec::new()));
        }
    }
}
