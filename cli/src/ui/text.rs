//! Values as people read them. Text that came from anybody else passes through [`printable`].

use std::time::Duration;

use comfy_table::{Table, presets};
use jiff::Timestamp;

/// `text` on one line, with all that could steer a terminal or reorder the line spelled out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The same JSON, with the control characters that JSON itself allows in a string escaped too.
pub fn inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\u{7f}'..='\u{9f}' => inert += &format!("\\u{:04x}", u32::from(c)),
            _ => inert.push(c),
        }
    }
    inert
}

/// `text`, or its start and an ellipsis, in at most `limit` bytes.
pub fn shortened(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(limit - 3)])
}

pub fn bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string().replace(".00", "")
}

/// The two largest units, such as `0.4s`, `3m 20s` or `2d`.
pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let ((large, large_unit), (small, small_unit)) = match seconds {
        0..10 => return format!("{:.1}s", duration.as_secs_f32()).replace(".0s", "s"),
        10..60 => return format!("{seconds}s"),
        60..3600 => ((seconds / 60, 'm'), (seconds % 60, 's')),
        3600..86400 => ((seconds / 3600, 'h'), (seconds / 60 % 60, 'm')),
        _ => ((seconds / 86400, 'd'), (seconds / 3600 % 24, 'h')),
    };
    match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit} {small}{small_unit}"),
    }
}

/// The time from `start` to `end`. Two clocks may disagree, so it is never negative.
pub fn between(start: Timestamp, end: Timestamp) -> String {
    duration(end.duration_since(start).try_into().unwrap_or_default())
}

/// Such as `1 file` or `2 files`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Aligned columns with no rules.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_steers_a_terminal_survives() {
        assert_eq!(printable("é\x1b[2J\u{9b}\r\n\u{202e}"), r"é\u{1b}[2J\u{9b}\r\n\u{202e}");
    }

    #[test]
    fn text_is_shortened_between_characters() {
        assert_eq!(shortened("ééé", 6), "ééé");
        assert_eq!(shortened("éééé", 6), "é...");
    }

    #[test]
    fn durations_keep_two_units() {
        let shown = [400, 2_000, 59_900, 200_000, 1_800_000, 3_660_000, 90_000_000]
            .map(|ms| duration(Duration::from_millis(ms)));
        assert_eq!(shown, ["0.4s", "2s", "59s", "3m 20s", "30m", "1h 1m", "1d 1h"]);
    }
}
