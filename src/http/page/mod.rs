//! The page's files, built into the binary.

macro_rules! files {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("page/", $name)))),+] };
}

/// Names and contents.
pub const FILES: &[(&str, &str)] = &files!("index.html");
