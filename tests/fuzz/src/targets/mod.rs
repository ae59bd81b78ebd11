//! Each target asserts properties of one input.

pub mod frames;
pub mod headers;
pub mod identity;
pub mod json;
pub mod properties;

use crate::message::json::Json;
use std::task::{Context, Poll, Waker};

/// For a future that has nothing to wait for.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("it waits"),
    }
}

/// A JSON object that every database takes.
fn storable(json: &str) -> serde_json::Value {
    assert!(Json::parse(json).unwrap().unwrap().fits_jsonb, "{json}");
    let value = serde_json::from_str(json).unwrap();
    assert!(!has_nul(&value) && value.is_object(), "{json}");
    value
}

fn has_nul(value: &serde_json::Value) -> bool {
    match value {
        serde_json::Value::String(text) => text.contains('\0'),
        serde_json::Value::Array(items) => items.iter().any(has_nul),
        serde_json::Value::Object(members) => members.iter().any(|(name, value)| name.contains('\0') || has_nul(value)),
        _ => false,
    }
}
