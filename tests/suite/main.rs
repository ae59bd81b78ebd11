//! The real binary against a real PostgreSQL and a real RabbitMQ. Run it with `scripts/test`.

mod support;

mod access;
mod bodies;
mod check;
mod claims;
mod commands;
mod config;
mod faults;
mod http;
mod identity;
mod intake;
mod ordering;
mod outages;
mod outbox;
mod retention;
mod schema;
mod send;
mod tls;
