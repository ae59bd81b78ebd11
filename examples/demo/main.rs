//! Publishes reservations to one service, and follows them to a second. Run it with scripts/demo.

mod database;
mod service;
mod shipping;
mod warehouse;
mod worker;

use anyhow::Result;
use futures_util::StreamExt;
use service::{Service, built, setting, until};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use std::{
    env,
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};
use warehouse::Reservation;

const DELIVERIES: [(Reservation, &str); 5] = [
    (Reservation { id: "EVT-47", sku: "SKU-47", units: 7 }, "a new event"),
    (Reservation { id: "EVT-47", sku: "SKU-47", units: 7 }, "the same again"),
    (Reservation { id: "EVT-47", sku: "SKU-47", units: 9 }, "the same id, with other units"),
    (Reservation { id: "EVT-48", sku: "SKU-47", units: 40 }, "more than there is"),
    (Reservation { id: "EVT-49", sku: "SKU-90", units: -3 }, "poison: it fails after changing the stock"),
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    tokio::select! {
        biased;
        _ = signals.next() => Ok(()),
        result = run(env::args().any(|argument| argument == "--stay")) => result,
    }
}

async fn run(stay: bool) -> Result<()> {
    let database = match env::var("POSTBOX_DATABASE").as_deref() {
        Ok("sqlite") => "SQLite",
        Ok("mysql") => "MySQL",
        Ok("mariadb") => "MariaDB",
        _ => "PostgreSQL",
    };
    heading(&format!("Two services, each with its own {database} database and its own postbox sidecar"));
    println!("  reservations -> RabbitMQ -> warehouse -> RabbitMQ -> shipping");
    let shipping = shipping::start().await?;
    let warehouse = warehouse::start().await?;
    tokio::select! {
        result = tell(&warehouse, &shipping, stay) => result,
        result = worker::work(&warehouse, "reservations", warehouse::reserve) => result,
        result = worker::work(&shipping, "shipping", shipping::take_note) => result,
    }
}

async fn tell(warehouse: &Service, shipping: &Service, stay: bool) -> Result<()> {
    heading("The warehouse gets reservations");
    println!("  Stock: {}", warehouse::stock(warehouse).await?);
    let broker = lapin::Connection::connect(&setting("AMQP_URL")?, Default::default()).await?;
    let channel = broker.create_channel().await?;
    for (reservation, remark) in &DELIVERIES {
        println!("\n  {} reserves {} of {} ({remark})", reservation.id, reservation.units, reservation.sku);
        println!("    -> {}", warehouse::deliver(warehouse, &channel, reservation).await?);
        println!("       {}", warehouse::stock(warehouse).await?);
    }

    heading("Shipping gets the warehouse's events through its own inbox");
    let sent = warehouse::events_sent(warehouse).await?;
    let arrived = async || Ok(Some(shipping::notes(shipping).await?).filter(|notes| notes.len() >= sent));
    for note in until("shipping has every event", arrived).await? {
        println!("  {note}");
    }

    for words in ["status", "list dead", "list quarantine"] {
        heading(&format!("warehouse$ postbox {words}"));
        warehouse.command(words).await?.lines().for_each(|line| println!("  {line}"));
    }

    if stay {
        invite(warehouse)?;
        // A signal to the script alone does not reach this process, but makes the script remove the demo's files.
        while warehouse.config.exists() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        return Ok(());
    }
    println!("\nStopping. `scripts/demo --stay` keeps it running, with the operator's page.");
    Ok(())
}

fn invite(warehouse: &Service) -> Result<()> {
    let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    heading("The warehouse is still running");
    println!("  The operator's page:  http://{}/", warehouse.admin_address);
    println!(
        "  In another terminal:  {} --config {} show EVT-47",
        quoted(&built("postbox")?),
        quoted(&warehouse.config)
    );
    println!("\nCtrl-C stops everything, and removes its data.");
    Ok(())
}

fn heading(text: &str) {
    if io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none() {
        println!("\n\x1b[1m{text}\x1b[0m");
    } else {
        println!("\n{text}");
    }
}
