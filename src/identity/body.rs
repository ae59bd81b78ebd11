//! The payload as selectors and applications see it: decompressed, and without a byte order mark.

use crate::message::{
    examined::{Reason, Refusal},
    fields::Properties,
};
use bytes::Bytes;
use bytesize::ByteSize;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use std::io::Read;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// `None`: the payload is the body.
pub fn decode(payload: &Bytes, properties: &Properties, max_size: usize) -> Result<Option<Bytes>, Refusal> {
    let too_large =
        |what: &str| Reason::TooLarge.because(format!("{what} is over max_size, {}", ByteSize(max_size as u64)));
    if payload.len() > max_size {
        return Err(too_large("the body"));
    }
    let mut body = None;
    if is_compressed(properties) && !payload.is_empty() {
        // The flag does not say which: kombu's "gzip" is zlib.
        let decoder: Box<dyn Read> = match payload.starts_with(b"\x1f\x8b") {
            true => Box::new(MultiGzDecoder::new(&payload[..])),
            false => Box::new(ZlibDecoder::new(&payload[..])),
        };
        let mut plain = Vec::new();
        let read = decoder.take(max_size as u64 + 1).read_to_end(&mut plain);
        read.map_err(|error| {
            Reason::Undecodable.because(format!("it is marked as compressed, but is not gzip or zlib: {error}"))
        })?;
        if plain.len() > max_size {
            return Err(too_large("the decompressed body"));
        }
        body = Some(Bytes::from(plain));
    }
    let plain = body.as_ref().unwrap_or(payload);
    Ok(if plain.starts_with(BYTE_ORDER_MARK) { Some(plain.slice(BYTE_ORDER_MARK.len()..)) } else { body })
}

/// Spring writes "gzip, UTF-8" or "gzip:UTF-8" as the encoding. kombu uses a header.
fn is_compressed(properties: &Properties) -> bool {
    let flags = [properties.text("content_encoding"), properties.header("compression").text()];
    let mut words = flags.into_iter().flatten().flat_map(|flag| flag.split([',', ':', ' ', '/']));
    words.any(|word| ["gzip", "x-gzip", "zlib", "deflate"].iter().any(|known| word.eq_ignore_ascii_case(known)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::fields::tests::encode;
    use flate2::{Compression, read};

    #[test]
    fn a_body_comes_out_as_it_went_in_up_to_the_limit_and_never_in_part() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..500 {
            let body: Vec<u8> = (0..rng.usize(..300)).map(|_| rng.u8(b'a'..=b'b')).collect();
            let (plain, mut payload) = ([if rng.bool() { BYTE_ORDER_MARK } else { b"" }, &body].concat(), Vec::new());
            let flag = rng.choice(["UTF-8", "gzip", "GZIP:UTF-8", "deflate, UTF-8", "application/x-gzip"]).unwrap();
            let mut encoder: Box<dyn Read> = match (flag, rng.bool()) {
                ("UTF-8", _) => Box::new(&plain[..]),
                (_, true) => Box::new(read::GzEncoder::new(&plain[..], Compression::fast())),
                (_, false) => Box::new(read::ZlibEncoder::new(&plain[..], Compression::fast())),
            };
            encoder.read_to_end(&mut payload).unwrap();
            let encoded = encode(&lapin::BasicProperties::default().with_content_encoding(flag.into()));
            let decoded = |payload: &[u8], max_size| {
                let payload = Bytes::copy_from_slice(payload);
                let body = decode(&payload, &Properties::parse(&encoded).unwrap(), max_size);
                body.map(|body| body.unwrap_or(payload).to_vec()).map_err(|refusal| refusal.reason)
            };
            let size = plain.len().max(payload.len());
            assert_eq!(decoded(&payload, size), Ok(body));
            assert!(size == 0 || decoded(&payload, size - 1) == Err(Reason::TooLarge));
            if flag != "UTF-8" {
                assert_eq!(decoded(&payload[..rng.usize(1..payload.len())], size), Err(Reason::Undecodable));
            }
        }
    }
}
