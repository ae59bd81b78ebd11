//! The sidecar's log, on standard error.

use std::io::IsTerminal;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

pub fn init(json: Option<bool>, level: tracing::Level) {
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let format = match json.unwrap_or_else(|| !std::io::stderr().is_terminal()) {
        true => format.json().flatten_event(true).boxed(),
        false => format.boxed(),
    };
    // Only our own events: the libraries' repeat for every retry, and some quote connection parameters.
    tracing_subscriber::registry().with(format.with_filter(Targets::new().with_target("postbox", level))).init();
}
