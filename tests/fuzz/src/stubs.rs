//! What the source files import from the rest of postbox, without its dependencies.

pub mod config {
    use crate::message::selector::Selector;
    use std::collections::BTreeMap;

    #[derive(Default)]
    pub struct Inbox {
        pub identity: [Vec<Selector>; 5],
        pub message_type: Vec<Selector>,
        pub fingerprint: Vec<Selector>,
        pub senders: Option<BTreeMap<String, Vec<String>>>,
        pub max_size: usize,
    }

    impl Inbox {
        pub fn identity_selectors(&self) -> [(&'static str, &[Selector]); 5] {
            let parts = ["message_id", "tenant", "source", "revision", "ordering_key"];
            std::array::from_fn(|index| (parts[index], &self.identity[index][..]))
        }
    }

    pub struct Outbox {
        pub exchange: String,
        pub routing_key: String,
    }
}

pub mod error {
    pub type Error = String;
    pub type Result<T, E = Error> = std::result::Result<T, E>;
}

/// No target connects to anything.
pub mod connection {
    use super::error::{Error, Result};

    pub const ACCESS_REFUSED: u16 = 403;
    pub const PRECONDITION_FAILED: u16 = 406;

    pub struct Connection {
        pub amqp: lapin::Connection,
        pub routes: std::sync::Mutex<crate::tap::Routes>,
    }

    impl Connection {
        pub async fn channel(&self) -> Result<lapin::Channel> {
            unreachable!()
        }

        pub async fn call(&self, _: impl Future) -> Result<()> {
            unreachable!()
        }

        pub async fn close_channel(&self, _: &lapin::Channel) {}
    }

    pub fn classify(_: &lapin::Error) -> Error {
        unreachable!()
    }

    pub fn reply_code(_: &lapin::Error) -> Option<u16> {
        unreachable!()
    }
}
