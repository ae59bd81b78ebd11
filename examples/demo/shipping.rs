//! The second service. It keeps a note of each stock event that reaches its own inbox.

use crate::service::Service;
use anyhow::Result;
use sqlx::{query, query_as};

const SCHEMA: &str = "create table notes (id bigint generated always as identity, event jsonb not null)";
const SECTIONS: &str = r#"[inbox.shipping]
declare = { bindings = [{ exchange = "stock", routing_key = "stock.*", exchange_type = "topic" }] }
"#;

pub async fn start() -> Result<Service> {
    Service::start("shipping", SCHEMA, SECTIONS).await
}

/// Handles what is in the inbox now, and returns all the notes so far.
pub async fn take_notes(shipping: &Service) -> Result<Vec<(String,)>> {
    let mut transaction = shipping.db.begin().await?;
    let claim = query_as("select id, payload_json from postbox.claim('shipping', 100)");
    let messages: Vec<(i64, serde_json::Value)> = claim.fetch_all(&mut *transaction).await?;
    for (id, event) in messages {
        query("insert into notes (event) values ($1)").bind(event).execute(&mut *transaction).await?;
        query("select postbox.complete($1)").bind(id).execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    let notes = "select format('%s: %s of %s %s', event ->> 'reservation', event -> 'units', event ->> 'sku',
                               event ->> 'result')
                 from notes order by id";
    Ok(query_as(notes).fetch_all(&shipping.db).await?)
}
