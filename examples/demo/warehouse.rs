//! The first service: it reserves stock as the example workers do, with their schema and config.

use crate::{
    database::Database,
    service::{Service, until},
    worker::{self, Message},
};
use anyhow::{Context, Result};
use lapin::{BasicProperties, Channel};
use serde::Deserialize;
use serde_json::json;

const SCHEMAS: [&str; 3] =
    [include_str!("../schema.sql"), include_str!("../schema_mysql.sql"), include_str!("../schema_sqlite.sql")];
const CONFIG: &str = include_str!("../postbox.toml");

pub struct Reservation {
    pub id: &'static str,
    pub sku: &'static str,
    pub units: i32,
}

pub async fn start() -> Result<Service> {
    let sections = CONFIG.find("[inbox.").context("examples/postbox.toml has no inbox")?;
    Service::start("warehouse", SCHEMAS, &CONFIG[sections..]).await
}

/// Too little stock is a result like any other. Only what cannot be handled is an error.
pub async fn reserve(db: &mut Database, message: &Message) -> Result<()> {
    #[derive(Deserialize)]
    struct Wanted {
        sku: String,
        units: i32,
    }
    let Wanted { sku, units } = serde_json::from_str(&message.payload)?;
    // The inbox hands out one message at a time for each SKU, so nothing changes this stock in between.
    let enough = "select 1 from stock where sku = ? and units >= ?";
    let result =
        if db.read(enough, &[json!(sku), json!(units)], []).await?.is_empty() { "refused" } else { "reserved" };
    if result == "reserved" {
        db.run("update stock set units = units - ? where sku = ?", &[json!(units), json!(sku)]).await?;
    }
    let record = "insert into reservations (message_id, sku, units, result) values (?, ?, ?, ?)";
    db.run(record, &[json!(message.message_id), json!(sku), json!(units), json!(result)]).await?;
    let event = json!({ "reservation": message.message_id, "sku": sku, "units": units, "result": result });
    worker::send(db, "stock-events", &event, &sku).await
}

pub async fn stock(warehouse: &Service) -> Result<String> {
    let levels = warehouse.connect().await?.read("select * from stock order by sku", &[], ["sku", "units"]).await?;
    Ok(levels.iter().map(|level| level.join(" has ")).collect::<Vec<_>>().join(", "))
}

/// The worker sends one event with each result.
pub async fn events_sent(warehouse: &Service) -> Result<usize> {
    Ok(warehouse.connect().await?.read("select 1 from reservations", &[], []).await?.len())
}

/// Publishes the reservation, and says what became of it.
pub async fn deliver(warehouse: &Service, broker: &Channel, reservation: &Reservation) -> Result<String> {
    let before = Intake::of(warehouse).await?;
    let body = json!({ "sku": reservation.sku, "units": reservation.units }).to_string();
    let properties = BasicProperties::default().with_delivery_mode(2).with_message_id(reservation.id.into());
    broker.basic_publish("".into(), "reservations".into(), Default::default(), body.as_bytes(), properties).await?;
    let changed = async || Ok(Some(Intake::of(warehouse).await?).filter(|now| *now != before));
    let after = until("the sidecar has stored the message", changed).await?;

    let (mut db, id) = (warehouse.connect().await?, [json!(reservation.id)]);
    if after.duplicates > before.duplicates {
        let rows = db.read("select 1 from postbox.inbox_messages where message_id = ?", &id, []).await?.len();
        return Ok(format!("a duplicate: acked and counted, and the inbox has {rows} row for it"));
    } else if after.quarantined > before.quarantined {
        let reason =
            db.read("select * from postbox.quarantined_messages where message_id = ?", &id, ["reason"]).await?;
        return Ok(format!("quarantined as a {}, for an operator", reason.concat().concat()));
    }
    let end = "select state, attempts from postbox.inbox_messages where message_id = ? and state in ('done', 'dead')";
    let ended = async || Ok(db.read(end, &id, ["state", "attempts"]).await?.pop());
    let [state, attempts] = until("the worker has finished with the message", ended).await?;
    if state == "dead" {
        return Ok(format!("dead after {attempts} attempts, each rolled back, with the error kept"));
    }
    let result = db.read("select * from reservations where message_id = ?", &id, ["result"]).await?;
    Ok(format!("done: the worker recorded \"{}\", and sent an event", result.concat().concat()))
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
