//! The real binary against a real PostgreSQL and a real RabbitMQ. Run it with `scripts/test`.

mod support;

mod bodies;
mod claims;
mod identity;
mod intake;
mod ordering;
mod outbox;
mod retention;
mod send;
