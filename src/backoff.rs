//! How long to wait before trying again: for a message, and for a connection.

use std::time::Duration;

/// A message's attempts. The wait doubles from `first` up to `max`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Retry {
    pub max_attempts: u32,
    pub first: Duration,
    pub max: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self { max_attempts: 15, first: Duration::from_secs(1), max: Duration::from_secs(600) }
    }
}

impl Retry {
    /// The wait after this many failed attempts, or `None` when they are used up.
    pub fn wait_after(&self, attempts: u32) -> Option<Duration> {
        (attempts < self.max_attempts).then(|| self.waits().take(attempts.max(1) as usize).last().unwrap_or(self.max))
    }

    /// The wait after each attempt, as far as they differ. The last one repeats.
    pub fn waits(&self) -> impl Iterator<Item = Duration> {
        let max = self.max;
        let next = move |wait: &Duration| (!wait.is_zero() && *wait < max).then(|| wait.saturating_mul(2).min(max));
        std::iter::successors(Some(self.first.min(max)), next)
    }
}

/// Waits between tries at a dependency, jittered so that replicas do not return in step.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);
    const MAX: Duration = Duration::from_secs(5);

    pub fn next(&mut self) -> Duration {
        let ceiling = (Self::FIRST * (1 << self.failures.min(8))).min(Self::MAX);
        self.failures += 1;
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_end_with_the_attempts() {
        let retry = Retry { max_attempts: 6, first: Duration::from_secs(1), max: Duration::from_secs(5) };
        let waits: Vec<_> = (1..=6).map(|attempts| retry.wait_after(attempts).map(|wait| wait.as_secs())).collect();
        assert_eq!(waits, [Some(1), Some(2), Some(4), Some(5), Some(5), None]);
        assert_eq!(Retry { first: Duration::ZERO, ..retry }.waits().count(), 1);
    }
}
