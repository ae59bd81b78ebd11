//! `cargo bench [-- PART...]`: postbox beside its ceilings and baselines, on the same servers in one run.
//! docs/speed.md has the method.

mod baselines;
mod broker;
mod operator;
mod report;
mod sql;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;
mod timing;
mod workload;

use std::{os::unix::process::CommandExt, process::Command};

const USUAL: [&str; 6] = ["ingest", "relay", "claim", "send", "latency", "idle"];
/// These take minutes each, and up to 5 GB of disk.
const LONG: [&str; 4] = ["sizes", "strain", "operator", "takeover"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut parts: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = parts.iter().find(|part| !USUAL.iter().chain(&LONG).any(|known| known == part)) {
        eprintln!("no part `{unknown}`; the usual ones are {USUAL:?}, and the long ones {LONG:?}");
        std::process::exit(2);
    }
    if std::env::var_os("POSTBOX_TEST_DIR").is_none() {
        let with_servers = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-servers");
        panic!("{}", Command::new(with_servers).args(std::env::args()).exec());
    }
    if parts.is_empty() {
        parts = USUAL.map(String::from).into();
    }
    for part in parts {
        match part.as_str() {
            "ingest" => broker::ingest().await,
            "relay" => broker::relay().await,
            "claim" => sql::claim().await,
            "send" => sql::send().await,
            "takeover" => timing::takeover().await,
            "latency" => timing::latency().await,
            "idle" => timing::idle().await,
            "sizes" => broker::sizes().await,
            "strain" => sql::strain().await,
            _ => operator::commands().await,
        }
    }
}
