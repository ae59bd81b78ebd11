//! The application's verbs, as each database's documentation spells them. The inbox is `orders`, the outbox `events`.

use super::{Db, Engine, Row, until};
use serde_json::{Value, json};

#[derive(Debug, Clone)]
pub struct Claim {
    pub id: i64,
    pub attempt: i32,
    pub message_id: String,
    pub key: Option<String>,
    pub json: Value,
    pub row: Row,
}

impl Db {
    /// For MySQL and SQLite: commits an attempt, and returns its ticket as SQL. `None`: there is certainly no work.
    pub async fn next(&self, inbox: &str, max_rows: usize) -> sqlx::Result<Option<String>> {
        if self.engine == Engine::Mysql {
            let ticket = self.attempt(&format!("call postbox_next('{inbox}', {max_rows})")).await?;
            return Ok(ticket[0].named::<Option<String>>("ticket").map(|ticket| self.quote(&ticket)));
        }
        let ticket = format!("'{:x}'", fastrand::u128(..));
        self.attempt(&format!("insert into postbox_next values ('{inbox}', {max_rows}, {ticket})")).await?;
        Ok(Some(ticket))
    }

    /// The statements that claim a ticket.
    pub fn claiming(&self, ticket: &str) -> String {
        match self.engine {
            Engine::Mysql => format!("call postbox_claim({ticket})"),
            _ => format!("insert into postbox_claim values ({ticket}); select * from postbox_claimed"),
        }
    }

    /// `begin` is as PostgreSQL spells it, and may go on with other statements.
    pub fn beginning(&self, begin: &str) -> String {
        let (first, rest) = begin.split_once(';').map_or((begin, String::new()), |(a, b)| (a, format!(";{b}")));
        match (self.engine, first.strip_prefix("begin isolation")) {
            (Engine::Mysql, Some(level)) => format!("set transaction isolation{level}; begin{rest}"),
            (Engine::Sqlite, _) => format!("begin immediate{rest}"),
            _ => begin.into(),
        }
    }

    /// Begins a transaction and claims. The transaction stays open only if there was something.
    pub async fn try_claim(&self, begin: &str, max_rows: usize) -> sqlx::Result<Vec<Claim>> {
        let claim = match self.engine {
            Engine::Postgres => format!("select * from postbox.claim('orders', {max_rows})"),
            _ => match self.next("orders", max_rows).await? {
                Some(ticket) => self.claiming(&ticket),
                None => return Ok(Vec::new()),
            },
        };
        let rows = self.attempt(&format!("{}; {claim}", self.beginning(begin))).await?;
        if rows.is_empty() {
            self.attempt("rollback").await?;
        }
        let read = |row: Row| Claim {
            id: row.named("id"),
            attempt: row.named("attempt"),
            message_id: row.named("message_id"),
            key: row.named("ordering_key"),
            json: row.named::<Option<_>>("payload_json").unwrap_or_default(),
            row,
        };
        Ok(rows.into_iter().map(read).collect())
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

    /// The statement that completes these ids: `complete` for one, and `complete_all` for more.
    pub fn completing(&self, ids: &[i64]) -> String {
        let rows = || ids.iter().map(|id| format!("({id})")).collect::<Vec<_>>().join(",");
        match (self.engine, ids) {
            (Engine::Postgres, [id]) => format!("select postbox.complete({id})"),
            (Engine::Postgres, _) => format!("select postbox.complete_all(array{ids:?}::bigint[])"),
            (Engine::Mysql, [id]) => format!("call postbox_complete({id})"),
            (Engine::Mysql, _) => format!("call postbox_complete_all('{ids:?}')"),
            (Engine::Sqlite, []) => "insert into postbox_complete select value from json_each('[]')".into(),
            (Engine::Sqlite, _) => format!("insert into postbox_complete values {}", rows()),
        }
    }

    /// And commits.
    pub async fn complete(&self, claim: &Claim) {
        self.run(&format!("{}; commit", self.completing(&[claim.id]))).await;
    }

    /// Claims and completes the next message.
    pub async fn handle(&self) -> Claim {
        let claim = self.claim().await;
        self.complete(&claim).await;
        claim
    }

    /// Claims and completes what there is now, and returns the message ids.
    pub async fn handle_now(&self, max_rows: usize) -> Vec<String> {
        let batch = self.claim_now(max_rows).await;
        if !batch.is_empty() {
            let ids: Vec<_> = batch.iter().map(|claim| claim.id).collect();
            self.run(&format!("{}; commit", self.completing(&ids))).await;
        }
        batch.into_iter().map(|claim| claim.message_id).collect()
    }

    /// The statements for fail, reject or defer.
    pub fn reporting(&self, verb: &str, claim: &Claim, argument: &str) -> String {
        let arguments = format!("({}, {}, {argument})", claim.id, claim.attempt);
        match self.engine {
            Engine::Postgres => format!("select postbox.{verb}{arguments}"),
            Engine::Mysql => format!("call postbox_{verb}{arguments}"),
            Engine::Sqlite => {
                format!("insert into postbox_{verb} values {arguments}; select in_time from postbox_reported")
            }
        }
    }

    pub async fn report(&self, verb: &str, claim: &Claim, argument: &str) -> bool {
        self.value(&self.reporting(verb, claim, argument)).await
    }

    /// Claims the next message, and makes it dead with this error.
    pub async fn kill_next(&self, error: &str) -> Claim {
        let claim = self.claim().await;
        self.run("rollback").await;
        assert!(self.report("reject", &claim, &self.quote(error)).await);
        claim
    }

    /// The statement that sends. `arguments` are `send`'s, by name; `outbox` and `payload` have defaults, and `bytes`
    /// makes it `send_bytes`.
    pub fn sending(&self, arguments: Value) -> String {
        let Value::Object(mut named) = arguments else { panic!("{arguments} is no object") };
        let sql = |value: &Value| match value {
            Value::Null => "null".into(),
            Value::String(text) => self.quote(text),
            other => self.quote(&other.to_string()),
        };
        let outbox = sql(&named.remove("outbox").unwrap_or(json!("events")));
        let (verb, payload) = match named.remove("bytes") {
            Some(bytes) => ("send_bytes", self.bytes(&serde_json::from_value::<Vec<u8>>(bytes).unwrap())),
            None => ("send", sql(&named.remove("payload").unwrap_or(json!("{}")))),
        };
        let each = |spell: &dyn Fn(&str, String) -> String| -> String {
            named.iter().map(|(name, value)| spell(name, sql(value))).collect()
        };
        match self.engine {
            Engine::Postgres => {
                format!(
                    "select postbox.{verb}({outbox}, {payload}{})",
                    each(&|name, value| format!(", {name} => {value}"))
                )
            }
            Engine::Mysql if named.is_empty() => format!("call postbox_{verb}({outbox}, {payload}, null)"),
            Engine::Mysql => format!("call postbox_{verb}({outbox}, {payload}, {})", sql(&Value::Object(named))),
            Engine::Sqlite => {
                let (columns, values) = (each(&|name, _| format!(", {name}")), each(&|_, value| format!(", {value}")));
                format!("insert into postbox_{verb} (outbox, payload{columns}) values ({outbox}, {payload}{values})")
            }
        }
    }

    pub async fn send(&self, arguments: Value) {
        self.run(&self.sending(arguments)).await;
    }

    /// One INSERT of rows that are numbered by their message id. `key` and `routing_key` are SQL over `n`.
    pub async fn fill(&self, ids: std::ops::Range<usize>, key: &str, routing_key: &str) {
        self.fill_with(ids, "payload, ordering_key, routing_key", &format!("'{{}}', {key}, {routing_key}")).await;
    }

    pub async fn fill_with(&self, ids: std::ops::Range<usize>, columns: &str, values: &str) {
        let numbers = self.numbers(ids);
        self.run(&format!(
            "insert into postbox.outbox (outbox, message_id, {columns}) select 'events', n, {values} from {numbers} \
             order by n"
        ))
        .await;
    }

    /// A table with one column, `n`.
    pub fn numbers(&self, range: std::ops::Range<usize>) -> String {
        let (first, count) = (range.start, range.len());
        if self.engine == Engine::Postgres {
            return format!("generate_series({first}, {}) n", range.end - 1);
        }
        let digit = (0..10).map(|d| format!("select {d} as d")).collect::<Vec<_>>().join(" union all ");
        let places = 0..count.to_string().len();
        let sum = places.clone().map(|place| format!("d{place}.d * {}", 10usize.pow(place as u32)));
        let digits = places.map(|place| format!("({digit}) d{place}")).collect::<Vec<_>>().join(", ");
        let sum = sum.collect::<Vec<_>>().join(" + ");
        format!("(select {first} + {sum} as n from {digits} where {sum} < {count}) numbers")
    }

    /// SQL for this many bytes of text.
    pub fn filler(&self, bytes: usize) -> String {
        match self.engine {
            Engine::Sqlite => format!("printf('%.*c', {bytes}, 'x')"),
            _ => format!("repeat('x', {bytes})"),
        }
    }

    /// "state/attempts"
    pub async fn state_of(&self, message_id: &str) -> String {
        let sql = format!("select state, attempts from postbox.inbox_messages where message_id = '{message_id}'");
        self.row::<String>(&sql).await.join("/")
    }

    pub async fn until_state(&self, message_id: &str, state: &str) {
        until(&format!("{message_id} is {state}"), async || self.state_of(message_id).await == state).await;
    }

    /// The message ids in the inbox, in order of arrival.
    pub async fn stored<T: super::Column>(&self) -> Vec<T> {
        self.column("select message_id from postbox.inbox_messages order by id").await
    }
}
