//! The first service: the example worker, with the examples' own schema and config.

use crate::service::{Service, until};
use anyhow::{Context, Result};
use lapin::{BasicProperties, Channel};
use serde_json::json;
use sqlx::query_scalar;

const SCHEMA: &str = include_str!("../schema.sql");
const CONFIG: &str = include_str!("../postbox.toml");

pub struct Reservation {
    pub id: &'static str,
    pub sku: &'static str,
    pub units: i32,
}

pub async fn start() -> Result<Service> {
    let sections = CONFIG.find("[inbox.").context("examples/postbox.toml has no inbox")?;
    let mut warehouse = Service::start("warehouse", SCHEMA, &CONFIG[sections..]).await?;
    warehouse.start_worker()?;
    Ok(warehouse)
}

pub async fn stock(warehouse: &Service) -> Result<String> {
    let levels = query_scalar("select string_agg(sku || ' has ' || units, ', ' order by sku) from stock");
    Ok(levels.fetch_one(&warehouse.db).await?)
}

/// The worker sends one event with each result.
pub async fn events_sent(warehouse: &Service) -> Result<usize> {
    let count: i64 = query_scalar("select count(*) from reservations").fetch_one(&warehouse.db).await?;
    Ok(count.try_into()?)
}

/// Publishes the reservation, and says what became of it.
pub async fn deliver(warehouse: &Service, broker: &Channel, reservation: &Reservation) -> Result<String> {
    let before = Intake::of(warehouse).await?;
    let body = json!({ "sku": reservation.sku, "units": reservation.units }).to_string();
    let properties = BasicProperties::default().with_delivery_mode(2).with_message_id(reservation.id.into());
    broker.basic_publish("".into(), "reservations".into(), Default::default(), body.as_bytes(), properties).await?;
    let changed = async || Ok(Some(Intake::of(warehouse).await?).filter(|now| *now != before));
    let after = until("the sidecar has stored the message", changed).await?;

    let outcome = if after.duplicates > before.duplicates {
        "select format('a duplicate: acked and counted, and the inbox has %s row for it', count(*))
         from postbox.inbox_messages where message_id = $1"
    } else if after.quarantined > before.quarantined {
        "select format('quarantined as a %s, for an operator', reason)
         from postbox.quarantined_messages where message_id = $1"
    } else {
        "select case m.state when 'done' then format('done: the worker recorded \"%s\", and sent an event', r.result)
                else format('dead after %s attempts, each rolled back, with the error kept', m.attempts) end
         from postbox.inbox_messages m left join reservations r on r.message_id = m.message_id
         where m.message_id = $1 and m.state in ('done', 'dead')"
    };
    let settled = async || Ok(query_scalar(outcome).bind(reservation.id).fetch_optional(&warehouse.db).await?);
    until("the worker has finished with the message", settled).await
}

/// The sidecar's counts of deliveries. A duplicate leaves no other trace.
#[derive(PartialEq)]
struct Intake {
    accepted: u64,
    duplicates: u64,
    quarantined: u64,
}

impl Intake {
    async fn of(service: &Service) -> Result<Self> {
        Ok(Self {
            accepted: service.count("outcome=\"accepted\"").await?,
            duplicates: service.count("outcome=\"duplicate\"").await?,
            quarantined: service.count("postbox_inbox_quarantined_total").await?,
        })
    }
}
