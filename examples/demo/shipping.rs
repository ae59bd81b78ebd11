//! The second service. It keeps a note of each stock event that reaches its own inbox.

use crate::{database::Database, service::Service, worker::Message};
use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

const SCHEMA: &str = "create table notes (id bigint primary key, note text not null)";
const SECTIONS: &str = r#"[inbox.shipping]
declare = { bindings = [{ exchange = "stock", routing_key = "stock.*", exchange_type = "topic" }] }
"#;

#[derive(Deserialize)]
struct Event {
    reservation: String,
    sku: String,
    units: i32,
    result: String,
}

pub async fn start() -> Result<Service> {
    Service::start("shipping", [SCHEMA; 3], SECTIONS).await
}

pub async fn take_note(db: &mut Database, message: &Message) -> Result<()> {
    let Event { reservation, sku, units, result } = serde_json::from_str(&message.payload)?;
    let note = format!("{reservation}: {units} of {sku} {result}");
    db.run("insert into notes values (?, ?)", &[json!(message.id), json!(note)]).await
}

pub async fn notes(shipping: &Service) -> Result<Vec<String>> {
    Ok(shipping.connect().await?.read("select note from notes order by id", &[], ["note"]).await?.concat())
}
