//! postbox: a transactional inbox and outbox between RabbitMQ and an application's own database.
//!
//! docs/architecture.md is the map.

mod backoff;
mod broker;
mod cli;
mod config;
mod context;
mod daemon;
mod error;
mod failpoint;
mod health;
mod http;
mod identity;
mod inbox;
mod leases;
mod log;
mod message;
mod metrics;
mod operator;
mod outbox;
mod store;
mod text;
mod upkeep;

use clap::Parser;
use std::process::ExitCode;

/// The system's allocator takes a quarter of a busy relay's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let arguments = cli::Arguments::parse();
    // The work is waiting and copying. Large batches are examined on other threads.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(8).build();
    let runtime = runtime.expect("the system can start a runtime");
    let code = runtime.block_on(cli::run(arguments));
    runtime.shutdown_background();
    code
}

/// In Kubernetes, the pod's name.
fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}
