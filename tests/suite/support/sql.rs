//! One database connection, used as an application would.

use super::until;
use sqlx::{AssertSqlSafe, Connection, Decode, PgConnection, Postgres, Row, Type, postgres::PgRow};
use tokio::sync::Mutex;

pub struct Db {
    pub url: String,
    connection: Mutex<PgConnection>,
}

#[derive(Debug, Clone)]
pub struct Claim {
    pub id: i64,
    pub attempt: i32,
    pub message_id: String,
    pub key: Option<String>,
    pub json: serde_json::Value,
}

pub trait Column: for<'r> Decode<'r, Postgres> + Type<Postgres> {}
impl<T: for<'r> Decode<'r, Postgres> + Type<Postgres>> Column for T {}

impl Db {
    pub async fn connect(url: &str) -> Self {
        Self::try_connect(url).await.unwrap()
    }

    pub async fn try_connect(url: &str) -> sqlx::Result<Self> {
        let options = url.parse::<sqlx::postgres::PgConnectOptions>()?.extra_float_digits(None);
        Ok(Self { url: url.into(), connection: Mutex::new(PgConnection::connect_with(&options).await?) })
    }

    pub async fn attempt(&self, sql: &str) -> sqlx::Result<Vec<PgRow>> {
        sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut *self.connection.lock().await).await
    }

    pub async fn run(&self, sql: &str) -> Vec<PgRow> {
        self.attempt(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// Asserts that it fails with this phrase.
    pub async fn refuses(&self, sql: &str, phrase: &str) {
        let error = self.attempt(sql).await.err().unwrap_or_else(|| panic!("{sql} did not fail")).to_string();
        assert!(error.contains(phrase), "{sql}: no {phrase:?} in {error:?}");
    }

    pub async fn column<T: Column>(&self, sql: &str) -> Vec<T> {
        self.run(sql).await.iter().map(|row| row.get(0)).collect()
    }

    pub async fn value<T: Column>(&self, sql: &str) -> T {
        self.column(sql).await.pop().unwrap_or_else(|| panic!("{sql} returned no row"))
    }

    /// The rows of a table or view, with an optional `where`.
    pub async fn count(&self, from: &str) -> i64 {
        self.value(&format!("select count(*) from {from}")).await
    }

    pub async fn until(&self, condition: &str) {
        let sql = format!("select ({condition}) is true");
        until(condition, async || self.value(&sql).await).await;
    }

    /// Begins a transaction and claims from `orders`. The transaction stays open only if there was something.
    pub async fn try_claim(&self, begin: &str, max_rows: usize) -> sqlx::Result<Vec<Claim>> {
        let columns = "id, attempt, message_id, ordering_key, coalesce(payload_json, 'null')";
        let rows = self.attempt(&format!("{begin}; select {columns} from postbox.claim('orders', {max_rows})")).await?;
        if rows.is_empty() {
            self.attempt("rollback").await?;
        }
        let read = |row: &PgRow| Claim {
            id: row.get(0),
            attempt: row.get(1),
            message_id: row.get(2),
            key: row.get(3),
            json: row.get(4),
        };
        Ok(rows.iter().map(read).collect())
    }

    pub async fn claim_now(&self, max_rows: usize) -> Vec<Claim> {
        self.try_claim("begin", max_rows).await.unwrap()
    }

    /// Waits for a message, and leaves its transaction open.
    pub async fn claim(&self) -> Claim {
        let mut claimed = Vec::new();
        until("a message can be claimed", async || {
            claimed = self.claim_now(1).await;
            !claimed.is_empty()
        })
        .await;
        claimed.remove(0)
    }

    pub async fn complete(&self, claim: &Claim) {
        self.run(&format!("select postbox.complete({}); commit", claim.id)).await;
    }

    /// Claims and completes the next message.
    pub async fn handle(&self) -> Claim {
        let claim = self.claim().await;
        self.complete(&claim).await;
        claim
    }

    /// Calls fail, reject or defer.
    pub async fn report(&self, verb: &str, claim: &Claim, argument: &str) -> bool {
        self.value(&format!("select postbox.{verb}({}, {}, {argument})", claim.id, claim.attempt)).await
    }

    /// Claims the next message, and makes it dead with this error.
    pub async fn kill_next(&self, error: &str) -> Claim {
        let claim = self.claim().await;
        self.run("rollback").await;
        assert!(self.report("reject", &claim, &format!("$error${error}$error$")).await);
        claim
    }

    /// "state/attempts"
    pub async fn state_of(&self, message_id: &str) -> String {
        self.value(&format!(
            "select state || '/' || attempts from postbox.inbox_messages where message_id = '{message_id}'"
        ))
        .await
    }

    pub async fn until_state(&self, message_id: &str, state: &str) {
        until(&format!("{message_id} is {state}"), async || self.state_of(message_id).await == state).await;
    }
}
