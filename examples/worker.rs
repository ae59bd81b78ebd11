//! Reserves stock for each message of the inbox `reservations`, and sends the result. See docs/workers.md.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use sqlx::{
    Acquire, PgConnection, Row,
    postgres::{PgListener, PgRow},
    query,
    types::Json,
};
use std::{env, time::Duration};
use tokio::time::{sleep, timeout};

#[derive(Deserialize)]
struct Reservation {
    sku: String,
    units: i32,
}

/// Too little stock is a result like any other. Only what cannot be handled is an error.
async fn reserve(db: &mut PgConnection, message: &PgRow) -> sqlx::Result<()> {
    let message_id: &str = message.try_get("message_id")?;
    let Json(Reservation { sku, units }) = message.try_get("payload_json")?;
    let take = query("update stock set units = units - $1 where sku = $2 and units >= $1").bind(units).bind(&sku);
    let result = if take.execute(&mut *db).await?.rows_affected() > 0 { "reserved" } else { "refused" };
    let record = query("insert into reservations (message_id, sku, units, result) values ($1, $2, $3, $4)");
    record.bind(message_id).bind(&sku).bind(units).bind(result).execute(&mut *db).await?;
    let event = json!({ "reservation": message_id, "sku": sku, "units": units, "result": result });
    query("select postbox.send('stock-events', $1, ordering_key => $2)").bind(event).bind(&sku).execute(db).await?;
    Ok(())
}

/// Returns whether there was a message.
async fn handle_next(db: &mut PgConnection) -> sqlx::Result<bool> {
    let mut transaction = db.begin().await?;
    let claim = query("select * from postbox.claim('reservations')");
    let Some(message) = claim.fetch_optional(&mut *transaction).await? else {
        transaction.commit().await?;
        return Ok(false);
    };
    let (id, attempt): (i64, i32) = (message.try_get("id")?, message.try_get("attempt")?);
    let handled = async {
        reserve(&mut transaction, &message).await?;
        query("select postbox.complete($1)").bind(id).execute(&mut *transaction).await?;
        transaction.commit().await
    };
    // An error has dropped the transaction, which rolls it back.
    if let Err(error) = handled.await {
        let error = error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into());
        eprintln!("{} failed: {error}", message.try_get::<&str, _>("message_id")?);
        query("select postbox.fail($1, $2, $3)").bind(id).bind(attempt).bind(error).execute(db).await?;
    }
    Ok(true)
}

async fn work(url: &str, poll: Duration) -> sqlx::Result<()> {
    let mut listener = PgListener::connect(url).await?;
    listener.listen("postbox").await?;
    loop {
        // The claim answers every notification so far. One that comes during it is kept, and ends the wait at once.
        while listener.next_buffered().is_some() {}
        if !handle_next(listener.acquire().await?).await? {
            timeout(poll, listener.try_recv()).await.unwrap_or(Ok(None))?;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = env::var("DATABASE_URL").context("set DATABASE_URL")?;
    let poll = env::var("POLL_SECONDS").map_or(Ok(5), |seconds| seconds.parse()).context("POLL_SECONDS")?;
    loop {
        if let Err(error) = work(&url, Duration::from_secs(poll)).await {
            eprintln!("reconnecting: {error}");
            sleep(Duration::from_secs(1)).await;
        }
    }
}
