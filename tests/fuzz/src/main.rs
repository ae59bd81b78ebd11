//! Coverage-guided fuzzing of what postbox parses and encodes by itself. Run it with `scripts/fuzz`.
//!
//! postbox is only a binary, so its source files are compiled in here. `POSTBOX_FUZZ_TARGET` names the target.

#![no_main]
#![allow(dead_code, reason = "the targets use a part of each source file")]

#[path = "../../../src/broker/budget.rs"]
mod budget;
#[path = "../../../src/identity/mod.rs"]
mod identity;
#[path = "../../../src/message/mod.rs"]
mod message;
#[path = "../../../src/broker/publish.rs"]
mod publish;
#[path = "../../../src/broker/tap.rs"]
mod tap;
#[path = "../../../src/text.rs"]
mod text;

mod stubs;
mod targets;

use std::sync::LazyLock;
use stubs::{config, connection, error};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("POSTBOX_FUZZ_TARGET").as_deref() {
    Ok("json") => targets::json::check,
    Ok("properties") => targets::properties::check,
    Ok("identity") => targets::identity::check,
    Ok("frames") => targets::frames::check,
    Ok("headers") => targets::headers::check,
    other => panic!("POSTBOX_FUZZ_TARGET names no target: {other:?}"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
