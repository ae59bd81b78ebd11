//! The page's files, built into the binary.

macro_rules! files {
    ($($name:literal),+) => { [$(($name, include_str!($name))),+] };
}

/// Names and contents.
pub const FILES: &[(&str, &str)] = &files!(
    "index.html",
    "icon.svg",
    "style.css",
    "actions.js",
    "api.js",
    "changes.js",
    "charts.js",
    "dom.js",
    "groups.js",
    "json.js",
    "list.js",
    "main.js",
    "message.js",
    "overview.js",
    "parts.js",
    "patch.js",
    "payload.js",
    "poll.js",
    "routes.js",
    "text.js",
    "token.js"
);
