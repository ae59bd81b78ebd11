//! The config file.

mod queues;
mod reader;
mod secret;

pub use queues::{Argument, Inbox, Outbox};
pub use secret::{Endpoint, Node, Secret, Tls};

use reader::{Item, Problems, Table};
use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tracing::Level;

const MIN_TOKEN_CHARS: usize = 16;

pub struct Config {
    pub database: Endpoint,
    pub engine: Engine,
    pub migrate: bool,
    pub connections: usize,
    pub broker: Endpoint,
    pub listen: SocketAddr,
    /// `/livez` fails when a loop has not turned for this long.
    pub stalled_after: Duration,
    pub admin: Option<Admin>,
    /// `None`: JSON, unless a terminal is watching.
    pub log_json: Option<bool>,
    pub log_level: Level,
    pub drain: Duration,
    pub inboxes: Vec<Arc<Inbox>>,
    pub outboxes: Vec<Arc<Outbox>>,
}

/// The kind of database. `Mysql` is also MariaDB.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Postgres,
    #[value(alias = "mariadb")]
    Mysql,
    Sqlite,
}

impl Engine {
    const SCHEMES: [&str; 5] = ["postgres", "postgresql", "mysql", "mariadb", "sqlite"];

    pub fn of(node: &Node) -> Self {
        match node.url.scheme() {
            "mysql" | "mariadb" => Self::Mysql,
            "file" => Self::Sqlite,
            _ => Self::Postgres,
        }
    }
}

#[derive(Clone)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

/// Whose secrets have to be present. An operator's commands run where the broker's are not.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Database,
    Everything,
}

impl Config {
    /// The error has one line for each problem.
    pub fn load(path: &Path, needs: Needs) -> Result<Self, String> {
        let source = secret::read_text(path)?;
        let file = path.display().to_string();
        let problems = Problems::default();
        let (document, errors) = toml::de::DeTable::parse_recoverable(&source);
        for error in &errors {
            let at = error.span().map_or(0, |span| span.start);
            problems.add(at, format!("{}{}", error.message(), invisible_cause(&source, at)));
        }
        // What the parser makes of a broken file would give misleading messages.
        let root = errors.is_empty().then(|| Table::new(String::new(), Some(document.get_ref()), 0..0, &problems));
        let config = root.map(|root| Self::read(root, path.parent().unwrap_or(path), needs));
        problems.report(&file, &source)?;
        Ok(config.expect("a file without problems has been read"))
    }

    fn read(mut root: Table, dir: &Path, needs: Needs) -> Self {
        let everything = needs == Needs::Everything;
        let (mut database, mut http, mut log) = (root.section("database"), root.section("http"), root.section("log"));
        let levels = [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
        let formats = [("auto", None), ("json", Some(true)), ("text", Some(false))];
        let hour = Duration::from_secs(3600);
        let endpoint = read_endpoint(&mut database, &Engine::SCHEMES, dir, true);
        let config = Self {
            engine: endpoint.nodes().ok().map_or(Engine::Postgres, |nodes| Engine::of(&nodes[0])),
            database: endpoint,
            migrate: database.get("migrate").and_then(|item| item.boolean()).unwrap_or(true),
            connections: database.get("connections").and_then(|item| item.integer(1..=100)).unwrap_or(4) as usize,
            broker: read_endpoint(&mut root.section("broker"), &["amqp", "amqps"], dir, everything),
            listen: http
                .get("listen")
                .and_then(|item| item.parsed(parse_address))
                .unwrap_or(([0, 0, 0, 0], 9464).into()),
            stalled_after: (http.get("stalled_after"))
                .and_then(|item| item.duration(Duration::from_secs(2)..=hour))
                .unwrap_or(Duration::from_secs(180)),
            admin: read_admin(root.section("admin"), dir, everything),
            log_json: log.get("format").and_then(|item| item.choice(&formats)).flatten(),
            log_level: log.get("level").and_then(|item| item.choice(&levels)).unwrap_or(Level::INFO),
            drain: (root.section("shutdown").get("drain"))
                .and_then(|item| item.duration(Duration::ZERO..=hour))
                .unwrap_or(Duration::from_secs(5)),
            inboxes: read_named(root.section("inbox"), Inbox::read),
            outboxes: read_named(root.section("outbox"), Outbox::read),
        };
        config.check_queues(root.section("inbox"));
        if everything && config.inboxes.is_empty() && config.outboxes.is_empty() {
            root.section("inbox").refuse("there is nothing to do: add an [inbox.NAME] or an [outbox.NAME]");
        }
        config
    }

    fn check_queues(&self, mut section: Table) {
        for (name, item) in section.all() {
            let Some(inbox) = self.inbox(name) else { continue };
            if let Some(first) =
                self.inboxes.iter().find(|other| other.queue == inbox.queue).filter(|other| other.name != name)
            {
                item.refuse::<()>(format!(
                    "inbox `{}` reads the same queue, so each would get only some messages",
                    first.name
                ));
            }
        }
    }

    pub fn inbox(&self, name: &str) -> Option<&Arc<Inbox>> {
        self.inboxes.iter().find(|inbox| inbox.name == name)
    }
}

/// Text pasted from a web page or a word processor brings characters that look right.
fn invisible_cause(source: &str, at: usize) -> &'static str {
    let start = source.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |newline| newline + 1);
    match source[start..].lines().next().unwrap_or_default() {
        line if line.contains(['“', '”', '‘', '’']) => " (the line has curly quotes: use straight ones)",
        line if line.contains('\u{a0}') => " (the line has a no-break space: use a plain one)",
        _ => "",
    }
}

fn read_named<T>(mut section: Table, read: fn(&str, &mut Table) -> T) -> Vec<Arc<T>> {
    let one = |(name, item): (&str, Item)| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.:-".contains(&byte);
        if !(1..=128).contains(&name.len()) || !name.bytes().all(allowed) {
            item.refuse::<()>("a name has 1 to 128 letters, digits or _ . : -");
        }
        if !item.value().is_table() {
            return item.refuse("expected a section with a name, such as [inbox.orders] or [outbox.events]");
        }
        Some(Arc::new(read(name, &mut item.table()?)))
    };
    section.all().into_iter().filter_map(one).collect()
}

/// A relative path starts from the config file's directory.
fn read_path(item: &Item, dir: &Path) -> Option<PathBuf> {
    // Errors name the path, so a URL with its password must not pass for one.
    let path = Some(item.string()?).filter(|path| !path.contains("://"));
    path.or_else(|| item.refuse("expected the path of a file, not a URL")).map(|path| dir.join(path))
}

/// `KEY`, which may be a list, or `KEY_file`.
fn read_secrets<'a>(table: &mut Table<'a>, keys: [&'a str; 2], dir: &Path) -> Option<(Item<'a>, Vec<Secret>)> {
    let (item, secrets): (_, Option<_>) = match keys.map(|key| table.get(key)) {
        [Some(_), Some(file)] => (file.clone(), file.refuse(format!("give either `{}` or `{}`", keys[0], keys[1]))),
        [Some(inline), None] => {
            (inline.clone(), inline.list().iter().map(|item| Some(Secret::Template(item.template()?.into()))).collect())
        }
        [None, Some(file)] => (file.clone(), read_path(&file, dir).map(|path| vec![Secret::File(path)])),
        [None, None] => return None,
    };
    Some((item, secrets.unwrap_or_default()))
}

fn read_endpoint(table: &mut Table, schemes: &'static [&'static str], dir: &Path, needed: bool) -> Endpoint {
    let urls = read_secrets(table, ["url", "url_file"], dir);
    let password = read_secrets(table, ["password", "password_file"], dir)
        .and_then(|(item, mut secrets)| secrets.pop().filter(|secret| !needed || item.check(secret.read()).is_some()));
    let tls = read_tls(table.section("tls"), dir, needed);
    let Some((item, urls)) = urls else {
        if needed {
            table.refuse(format!("needs a `url`, such as \"{}://user:password@host\", or a `url_file`", schemes[0]));
        }
        return Endpoint::default();
    };
    let endpoint = Endpoint { schemes, urls, password, tls, dir: dir.into() };
    if needed && !endpoint.urls.is_empty() {
        let nodes = item.check(endpoint.nodes()).unwrap_or_default();
        if endpoint.tls.is_some() && nodes.iter().any(|node| node.url.scheme() == "amqp") {
            item.refuse::<()>("has TLS settings, so the URL must start with amqps://");
        } else if nodes.iter().any(|node| Engine::of(node) != Engine::of(&nodes[0])) {
            item.refuse::<()>("the URLs are of different kinds of database");
        } else if nodes.len() > 1 && Engine::of(&nodes[0]) == Engine::Sqlite {
            item.refuse::<()>("SQLite takes one URL");
        }
    }
    endpoint
}

fn read_tls(mut table: Table, dir: &Path, needed: bool) -> Option<Tls> {
    let [ca_file, cert_file, key_file] = ["ca_file", "cert_file", "key_file"].map(|key| {
        let item = table.get(key)?;
        let path = read_path(&item, dir)?;
        if needed {
            item.check(secret::read_text(&path));
        }
        Some(path)
    });
    if cert_file.is_some() != key_file.is_some() {
        table.refuse("`cert_file` and `key_file` go together");
    }
    table.exists().then(|| Tls { ca_file, client_files: cert_file.zip(key_file) })
}

fn read_admin(mut table: Table, dir: &Path, needed: bool) -> Option<Admin> {
    let enabled = table.get("enabled").and_then(|item| item.boolean()).unwrap_or(true);
    let listen_item = table.get("listen");
    let listen =
        listen_item.as_ref().and_then(|item| item.parsed(parse_address)).unwrap_or(([127, 0, 0, 1], 9465).into());
    let token = read_secrets(&mut table, ["token", "token_file"], dir);
    match (&token, listen_item) {
        _ if !enabled || !needed => {}
        (Some((item, secrets)), _) => drop(secrets.last().map(|secret| item.check(read_token(secret)))),
        (None, Some(item)) if !listen.ip().is_loopback() => {
            item.refuse::<()>(
                "the page shows payloads and changes data, so off loopback it needs a `token` or a `token_file`",
            );
        }
        (None, _) => {}
    }
    enabled.then(|| Admin { listen, token: token.and_then(|(_, mut secrets)| secrets.pop()) })
}

pub fn read_token(secret: &Secret) -> Result<String, String> {
    let token = secret.read()?.trim().to_owned();
    match token.len() >= MIN_TOKEN_CHARS && token.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(token),
        false => Err(format!("the token needs at least {MIN_TOKEN_CHARS} printable ASCII characters, and no spaces")),
    }
}

fn parse_address(typed: &str) -> Result<SocketAddr, String> {
    let address = typed.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.ok_or_else(|| format!("`{typed}` is not an address and a port, such as \"127.0.0.1:9464\""))
}
