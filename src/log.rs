//! The sidecar's log, on standard error.

use crate::config::Config;
use std::io::IsTerminal;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

pub fn init(config: &Config) {
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let format = match config.log_json.unwrap_or_else(|| !std::io::stderr().is_terminal()) {
        true => format.json().flatten_event(true).boxed(),
        false => format.boxed(),
    };
    // Only our own events: the libraries' repeat for every retry, and some quote connection parameters.
    tracing_subscriber::registry()
        .with(format.with_filter(Targets::new().with_target("postbox", config.log_level)))
        .init();
}
