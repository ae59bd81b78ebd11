//! What is particular to some databases. `scripts/test` picks those that apply.

mod mysql;
mod postgres;
mod postgres_reads;
mod postgres_upkeep;
mod servers;
mod sqlite;
