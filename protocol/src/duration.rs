//! Durations as text, such as `1h 30m`, from a user or from the other end of a channel.
//! It serves `#[serde(with)]` too.

use std::time::Duration;

pub use humantime_serde::serialize;
use serde::de::{Deserialize, Deserializer, Error};

/// humantime panics on a sum of exactly 2^64 seconds. These keep a sum far below that.
const MOST_BYTES: usize = 100;
const MOST_DIGITS: usize = 9;

pub fn parse(text: &str) -> Option<Duration> {
    let mut numbers = text.split(char::is_alphabetic);
    let is_small = |number: &str| number.matches(char::is_numeric).count() <= MOST_DIGITS;
    if text.len() > MOST_BYTES || !numbers.all(is_small) {
        return None;
    }
    humantime_serde::re::humantime::parse_duration(text).ok()
}

pub fn deserialize<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    parse(&String::deserialize(value)?).ok_or_else(|| Error::custom("expected a duration"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_that_overflows_is_no_duration() {
        assert_eq!(parse("1h 30m 5ms"), Some(Duration::from_millis(5_400_005)));
        assert_eq!(parse("18446744073709551615s 1000ms"), None);
        // humantime skips the spaces inside a number.
        assert_eq!(parse("18446744 07370 9551615s 1000ms"), None);
    }
}
