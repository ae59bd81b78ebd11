//! The real binary against a real database and a real RabbitMQ. Run it with `scripts/test`.
//!
//! Every test runs on every database, except those in `only`.

mod support;

mod bodies;
mod check;
mod claims;
mod commands;
mod config;
mod http;
mod identity;
mod intake;
mod only;
mod ordering;
mod outages;
mod outbox;
mod producers;
mod retention;
mod schema;
mod send;
mod traps;
