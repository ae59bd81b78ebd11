//! Values that come from the environment or from files, and are never printed.

use crate::error::Error;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::path::{Path, PathBuf};
use url::Url;

/// Read each time that it is needed, so that a rotated file takes effect at the next connection.
#[derive(Clone)]
pub enum Secret {
    Template(String),
    File(PathBuf),
}

impl Secret {
    pub fn read(&self) -> Result<String, String> {
        match self {
            Self::Template(template) => expand(template),
            Self::File(path) => Ok(read_text(path)?.trim_end_matches(['\r', '\n']).to_owned()),
        }
    }
}

pub fn read_text(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = crate::text::storable(&bytes);
    let text = text.ok_or_else(|| format!("{} is not UTF-8: save it with that encoding", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Replaces `${NAME}` with that environment variable, and `$${` with `${`.
/// In the credentials of a URL the value is percent-encoded, so that any password works there.
pub fn expand(template: &str) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let is_name =
            |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let (name, after) = (after.split_once('}').filter(|(name, _)| is_name(name)))
            .ok_or("`${` starts a variable, such as ${NAME}; write `$${` for the characters themselves")?;
        let value = std::env::var(name).map_err(|_| format!("the environment variable {name} is not set"))?;
        let value = value.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if template[..template.len() - after.len()].contains("://") && after.contains('@') {
            expanded.extend(utf8_percent_encode(value, NON_ALPHANUMERIC));
        } else {
            expanded.push_str(value);
        }
        rest = after;
    }
    Ok(expanded + rest)
}

/// A database or a broker: one or more nodes, tried in order.
#[derive(Clone, Default)]
pub struct Endpoint {
    pub schemes: &'static [&'static str],
    pub urls: Vec<Secret>,
    pub password: Option<Secret>,
    pub tls: Option<Tls>,
    /// Where a relative path starts.
    pub dir: PathBuf,
}

#[derive(Clone, Default)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    /// A certificate chain and its key.
    pub client_files: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone)]
pub struct Node {
    /// For SQLite, a `file:` URL.
    pub url: Url,
    /// Wins over the URL's.
    pub password: Option<String>,
}

impl Node {
    /// For messages: no credentials.
    pub fn address(&self) -> String {
        if let Some(path) = self.path() {
            return path.display().to_string();
        }
        let host = self.url.host_str().unwrap_or("localhost");
        self.url.port().map_or_else(|| host.into(), |port| format!("{host}:{port}"))
    }

    /// Names what may have slipped into a password that a server has refused. A password may really be like that.
    pub fn explain(&self, error: Error) -> Error {
        let is_refusal = ["authentication failed", "Access denied", "ACCESS_REFUSED"];
        let oddity = match self.password.as_deref() {
            _ if !is_refusal.iter().any(|words| error.to_string().contains(words)) => return error,
            Some("") => "is empty",
            Some(given) if given.trim() != given => "starts or ends with a space",
            Some(given) if given.starts_with(['"', '\'']) && given.ends_with(['"', '\'']) => "is in quotes",
            _ => return error,
        };
        error.context(format!("the password {oddity}"))
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.url.to_file_path().ok().filter(|_| self.url.scheme() == "file")
    }

    pub fn names_ca(&self) -> bool {
        self.url.query_pairs().any(|(name, _)| matches!(&*name, "sslrootcert" | "ssl-root-cert" | "ssl-ca" | "sslca"))
    }
}

impl Endpoint {
    pub fn nodes(&self) -> Result<Vec<Node>, String> {
        let password = self.password.as_ref().map(Secret::read).transpose()?;
        let mut nodes = Vec::new();
        for secret in &self.urls {
            for line in secret.read()?.lines().map(str::trim).filter(|line| !line.is_empty()) {
                nodes.push(Node { url: self.parse(line)?, password: password.clone() });
            }
        }
        if nodes.is_empty() { Err("the URL is empty".into()) } else { Ok(nodes) }
    }

    fn parse(&self, typed: &str) -> Result<Url, String> {
        const ENCODE: &str =
            "if the password has / ? or #, percent-encode it, or give it as `password` or `password_file`";
        if let Some(rest) = typed.strip_prefix("sqlite:").filter(|_| self.schemes.contains(&"sqlite")) {
            return self.parse_file(rest.trim_prefix("//"));
        }
        if !self.schemes.iter().any(|scheme| typed.strip_prefix(scheme).is_some_and(|rest| rest.starts_with("://"))) {
            let hint = match typed.chars().next() {
                Some('$') => "; a variable is written ${NAME}",
                Some('"' | '\'') => ", without quotes around it",
                _ => "",
            };
            return Err(format!("the URL must start with {}://{hint}", self.schemes.join(":// or ")));
        }
        if typed.matches("://").count() > 1 && typed.contains([',', ' ']) {
            return Err("give several URLs as a TOML list, or one on each line".into());
        }
        let url = Url::parse(typed).map_err(|error| format!("the URL is not valid ({error}); {ENCODE}"))?;
        // Such a password ends the host early, and the rest of it would turn up in an error as a database's name.
        let in_name = |pair: &str| pair.split('=').next().is_some_and(|name| name.contains('@'));
        if url.path().contains('@')
            || url.fragment().is_some()
            || url.query().is_some_and(|query| query.split('&').any(in_name))
        {
            return Err(format!("the URL is ambiguous; {ENCODE}"));
        }
        Ok(url)
    }

    fn parse_file(&self, typed: &str) -> Result<Url, String> {
        let (path, query) = typed.split_once('?').map_or((typed, None), |(path, query)| (path, Some(query)));
        if path.is_empty() || path.contains(":memory:") {
            return Err("SQLite needs a file that the application shares, as in sqlite:///data/app.db".into());
        } else if query.is_some_and(|query| !matches!(query, "mode=rw" | "mode=rwc")) {
            return Err("a SQLite URL takes only ?mode=rwc, which creates the file".into());
        }
        let path = std::path::absolute(self.dir.join(&*percent_decode_str(path).decode_utf8_lossy()));
        let mut url = path.ok().and_then(|path| Url::from_file_path(path).ok()).ok_or("the path is not valid")?;
        url.set_query(query);
        Ok(url)
    }
}
