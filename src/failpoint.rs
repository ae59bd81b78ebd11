//! Named crash windows, for tests. A release build has none.
//!
//! `POSTBOX_FAILPOINT=NAME=ACTION[*N]` acts the Nth time (by default the first) that the window is reached.
//! ACTION is `kill`, `hang` or `panic`.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering},
};

struct Failpoint {
    name: String,
    action: String,
    passes_left: AtomicU64,
}

static ARMED: LazyLock<Option<Failpoint>> = LazyLock::new(|| {
    let setting = std::env::var("POSTBOX_FAILPOINT").ok()?;
    let (name, action) = setting.split_once('=')?;
    let (action, count) = action.split_once('*').unwrap_or((action, "1"));
    Some(Failpoint { name: name.into(), action: action.into(), passes_left: AtomicU64::new(count.parse().ok()?) })
});

pub async fn reach(name: &str) {
    if cfg!(debug_assertions)
        && let Some(armed) = ARMED.as_ref().filter(|armed| armed.name == name)
        && armed.passes_left.fetch_sub(1, Ordering::Relaxed) == 1
    {
        match armed.action.as_str() {
            "kill" => drop(signal_hook::low_level::raise(signal_hook::consts::SIGKILL)),
            "hang" => std::future::pending().await,
            _ => panic!("failpoint {name}"),
        }
    }
}
