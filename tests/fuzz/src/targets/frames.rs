//! What the broker sends. The result is the same for any split of the stream, and for a stream that lapin's parser
//! reads, it is what that parser finds.

use super::at_once;
use crate::{
    budget::Budget,
    message::fields::Cursor,
    tap::{Returns, Routes, Tap},
};
use amq_protocol::{
    frame::{AMQPFrame, parse_frame},
    protocol::{AMQPClass, basic::AMQPMethod},
};
use std::{
    collections::HashMap,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};
use tokio::io::{AsyncRead, ReadBuf};

const HEARTBEAT: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0xCE];

#[derive(Debug, Default, PartialEq)]
struct Seen {
    passed: Vec<u8>,
    /// The tag, the routing key and the body.
    deliveries: Vec<(u64, Vec<u8>, Vec<u8>)>,
    returns: HashMap<Vec<u8>, String>,
}

pub fn check(input: &[u8]) {
    let Some((step, script)) = input.split_first() else { return };
    let stream = stream(Cursor(script));
    let whole = tapped(&stream, usize::MAX);
    assert_eq!(whole, tapped(&stream, usize::from(*step) + 1));
    if let Some(expected) = parsed(&stream) {
        assert_eq!(whole, Some(expected));
    }
}

/// Each step is a byte that chooses a channel and a beginning, and the rest of the frame with its length.
fn stream(mut script: Cursor) -> Vec<u8> {
    let mut stream = Vec::new();
    while let (Some([choice]), Some(rest)) = (script.array(), script.short_string()) {
        let (kind, start): (u8, &[u8]) = match choice & 7 {
            0 => (1, b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\0"),
            1 => (1, b"\0\x3c\0\x32\x01\x38"),
            2 => (2, b"\0\x3c\0\0\0\0\0\0\0\0\0"),
            3 => (3, b""),
            4 => (1, b""),
            5 => (2, b""),
            6 => (8, b""),
            _ => {
                stream.extend(rest);
                continue;
            }
        };
        let size = ((start.len() + rest.len()) as u32).to_be_bytes();
        stream.extend([&[kind, 0, choice >> 6][..], &size, start, rest, &[0xCE]].concat());
    }
    stream
}

struct Split<'a>(&'a [u8], usize);

impl AsyncRead for Split<'_> {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, buffer: &mut ReadBuf) -> Poll<std::io::Result<()>> {
        let count = self.0.len().min(self.1).min(buffer.remaining());
        buffer.put_slice(self.0.split_off(..count).unwrap());
        Poll::Ready(Ok(()))
    }
}

/// `None` if the tap refuses the stream.
fn tapped(stream: &[u8], step: usize) -> Option<Seen> {
    let ((sender, mut receiver), returns) = (tokio::sync::mpsc::unbounded_channel(), Returns::default());
    let routes = Routes { consumers: [(b"c".to_vec(), sender)].into(), publishers: [(1, returns.clone())].into() };
    let (tap, mut passed) = (Tap::new(Arc::new(Mutex::new(routes)), Budget::new(usize::MAX)), Vec::new());
    at_once(tap.run(Split(stream, step), &mut passed)).ok()?;
    let deliveries = std::iter::from_fn(|| receiver.try_recv().ok())
        .map(|delivery| (delivery.tag, delivery.message.routing_key.into(), delivery.message.payload.into()));
    let mut seen = Seen { deliveries: deliveries.collect(), returns: returns.lock().unwrap().clone(), passed: vec![] };
    // The tap adds heartbeats by the clock.
    let mut rest = &passed[..];
    while let [_, _, _, s0, s1, s2, s3, ..] = *rest {
        let frame = rest.split_off(..u32::from_be_bytes([s0, s1, s2, s3]) as usize + 8).expect("frames pass whole");
        seen.passed.extend(if frame == HEARTBEAT { &[] } else { frame });
    }
    Some(seen)
}

/// `None` unless these are whole frames, in an order in which a broker may send them.
fn parsed(mut stream: &[u8]) -> Option<Seen> {
    let (mut seen, mut arriving) = (Seen::default(), HashMap::new());
    while !stream.is_empty() {
        let (rest, frame) = parse_frame(stream).ok()?;
        let bytes = stream.split_off(..stream.len() - rest.len())?;
        let channel = match frame {
            AMQPFrame::Method(channel, AMQPClass::Basic(method @ (AMQPMethod::Deliver(_) | AMQPMethod::Return(_)))) => {
                arriving.insert(channel, (method, None, Vec::new())).is_none().then_some(channel)?
            }
            AMQPFrame::Header(channel, header) if header.body_size < 1 << 20 => {
                arriving.get_mut(&channel)?.1.replace(header).is_none().then_some(channel)?
            }
            AMQPFrame::Body(channel, part) => {
                let (_, header, body) = arriving.get_mut(&channel)?;
                body.extend(part);
                (body.len() as u64 <= header.as_ref()?.body_size).then_some(channel)?
            }
            AMQPFrame::Method(..) => {
                seen.passed.extend(bytes);
                continue;
            }
            AMQPFrame::Heartbeat if bytes == HEARTBEAT => continue,
            _ => return None,
        };
        let (_, header, body) = &arriving[&channel];
        if header.as_ref().is_none_or(|header| header.body_size > body.len() as u64) {
            continue;
        }
        match arriving.remove(&channel)? {
            (AMQPMethod::Deliver(method), _, body) if method.consumer_tag.as_str() == "c" => {
                seen.deliveries.push((method.delivery_tag, method.routing_key.as_str().into(), body));
            }
            (AMQPMethod::Return(method), header, _) => {
                // All that postbox publishes has an id, without a NUL.
                let id = header?.properties.message_id().clone().filter(|id| !id.as_str().contains('\0'))?;
                let reason = crate::text::escaped(method.reply_text.as_str().as_bytes());
                seen.returns
                    .extend((channel == 1).then(|| (id.as_str().into(), format!("{} {reason}", method.reply_code))));
            }
            _ => {}
        }
    }
    Some(seen)
}
