//! The loop of docs/workers.md, with postbox's verbs as PostgreSQL, MySQL and SQLite spell them.

use crate::{database::Database, service::Service};
use anyhow::Result;
use serde_json::{Value, json};

const COMPLETE: [&str; 3] =
    ["select postbox.complete(?)", "call postbox_complete(?)", "insert into postbox_complete values (?)"];
const FAIL: [&str; 3] =
    ["select postbox.fail(?, ?, ?)", "call postbox_fail(?, ?, ?)", "insert into postbox_fail values (?, ?, ?)"];
const SEND: [&str; 3] = [
    "select postbox.send(?, ?, ordering_key => ?)",
    "call postbox_send(?, ?, json_object('ordering_key', ?))",
    "insert into postbox_send (outbox, payload, ordering_key) values (?, ?, ?)",
];

pub struct Message {
    pub id: i64,
    attempt: i32,
    pub message_id: String,
    pub payload: String,
}

/// Handles each message of the inbox in a transaction of its own.
pub async fn work(
    service: &Service,
    inbox: &str,
    handle: impl AsyncFn(&mut Database, &Message) -> Result<()>,
) -> Result<()> {
    let db = &mut service.connect().await?;
    loop {
        let Some(message) = begin_and_claim(db, inbox).await? else {
            db.script("commit").await?;
            service.get(&format!("/inboxes/{inbox}/wait?timeout=5")).await?;
            continue;
        };
        let handled = async {
            handle(db, &message).await?;
            db.run(db.pick(COMPLETE), &[json!(message.id)]).await?;
            db.script("commit").await
        };
        if let Err(error) = handled.await {
            db.script("rollback").await?;
            db.run(db.pick(FAIL), &[json!(message.id), json!(message.attempt), json!(error.to_string())]).await?;
        }
    }
}

pub async fn send(db: &mut Database, outbox: &str, event: &Value, ordering_key: &str) -> Result<()> {
    db.run(db.pick(SEND), &[json!(outbox), json!(event.to_string()), json!(ordering_key)]).await
}

/// On MySQL and SQLite, `next` commits the attempt before the transaction begins.
async fn begin_and_claim(db: &mut Database, inbox: &str) -> Result<Option<Message>> {
    let columns = ["id", "attempt", "message_id", "payload_text"];
    let mut claimed = match db {
        Database::Postgres(_) => {
            db.script("begin").await?;
            db.read("select * from postbox.claim(?)", &[json!(inbox)], columns).await?
        }
        Database::Mysql(_) => {
            let ticket = db.read("call postbox_next(?, 1)", &[json!(inbox)], ["ticket"]).await?.concat().concat();
            if ticket.is_empty() {
                return Ok(None);
            }
            db.script("begin").await?;
            db.read("call postbox_claim(?)", &[json!(ticket)], columns).await?
        }
        Database::Sqlite(_) => {
            let ticket = json!(uuid::Uuid::new_v4().to_string());
            db.run("insert into postbox_next values (?, 1, ?)", &[json!(inbox), ticket.clone()]).await?;
            db.script("begin immediate").await?;
            db.run("insert into postbox_claim values (?)", &[ticket]).await?;
            db.read("select * from postbox_claimed", &[], columns).await?
        }
    };
    let Some([id, attempt, message_id, payload]) = claimed.pop() else {
        return Ok(None);
    };
    Ok(Some(Message { id: id.parse()?, attempt: attempt.parse()?, message_id, payload }))
}
