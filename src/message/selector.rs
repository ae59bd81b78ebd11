//! Where in a message a value is found.

use super::fields::PROPERTY_NAMES;
use crate::text;
use std::{fmt, str::FromStr};

#[derive(Debug, Clone, PartialEq)]
pub enum Selector {
    Property(String),
    Header(String),
    /// The steps of a JSON pointer.
    Json(Vec<String>),
    RoutingKey,
    BodyHash,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let properties = || PROPERTY_NAMES.into_iter().filter(|name| *name != "headers");
        match typed.split_once(':') {
            None if typed == "routing_key" => Ok(Self::RoutingKey),
            None if typed == "body_hash" => Ok(Self::BodyHash),
            Some(("property", name)) if properties().any(|known| known == name) => Ok(Self::Property(name.into())),
            Some(("property", name)) => {
                Err(format!("AMQP has no property `{name}`{}", text::suggestion(name, properties())))
            }
            Some(("header", name)) if name.trim() != name => {
                Err(format!("remove the space around the name in `{typed}`"))
            }
            Some(("header", name)) if (1..=255).contains(&name.len()) => Ok(Self::Header(name.into())),
            Some(("json", pointer)) if pointer.is_empty() || pointer.starts_with('/') => Ok(Self::Json(
                pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect(),
            )),
            Some(("json", path)) => Err(format!(
                "a JSON pointer starts with a slash; did you mean `json:/{}`?",
                path.trim_start_matches(['$', '.', ' ']).replace('.', "/")
            )),
            _ => Err(format!(
                "`{typed}` is not a selector: use property:NAME, header:NAME, json:/pointer, routing_key or body_hash"
            )),
        }
    }
}

/// This spelling is stored in the database, and compared there.
impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Property(name) => write!(out, "property:{name}"),
            Self::Header(name) => write!(out, "header:{name}"),
            Self::Json(path) => {
                out.write_str("json:")?;
                path.iter().try_for_each(|step| write!(out, "/{}", step.replace('~', "~0").replace('/', "~1")))
            }
            Self::RoutingKey => out.write_str("routing_key"),
            Self::BodyHash => out.write_str("body_hash"),
        }
    }
}

/// "a or b"
pub fn either(selectors: &[Selector]) -> String {
    selectors.iter().map(Selector::to_string).collect::<Vec<_>>().join(" or ")
}
