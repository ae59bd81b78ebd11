//! What is particular to some databases. `scripts/test` picks those that apply.

mod mysql;
mod postgres;
mod postgres_reads;
mod servers;
mod sqlite;
