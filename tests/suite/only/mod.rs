//! What is particular to some databases. `scripts/test` picks those that apply.

mod mysql;
mod postgres;
mod servers;
mod sqlite;
