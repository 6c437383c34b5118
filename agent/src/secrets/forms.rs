//! The forms in which a program is likely to print a secret by accident.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// Anything shorter is left alone: masking every `1` or `}` would shred the log, and the holes
/// would spell the value anyway.
const SHORTEST: usize = 4;

/// Every text to hide for one value.
pub fn of(value: &str) -> Vec<String> {
    let value = value.trim();
    if value.len() < SHORTEST {
        return Vec::new();
    }
    let json = serde_json::Value::from(value).to_string();
    let mut forms = vec![
        value.to_owned(),
        value.replace('\n', "\r\n"), // as a terminal sends it
        json[1..json.len() - 1].to_owned(),
        percent_encoded(value),
    ];
    // Test runners indent or prefix each line.
    forms.extend(value.lines().map(|line| line.trim().to_owned()));
    forms.extend((0..3).flat_map(|offset| base64_at(offset, value)));
    forms.retain(|form| form.len() >= SHORTEST);
    forms
}

/// The characters that `value` alone decides when it starts `offset` bytes into a group of three.
fn base64_at(offset: usize, value: &str) -> [String; 2] {
    let shifted = [&[0; 2][..offset], value.as_bytes()].concat();
    let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
    [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|engine| engine.encode(&shifted)[own.clone()].to_owned())
}

/// As JavaScript's `encodeURIComponent` writes it.
fn percent_encoded(value: &str) -> String {
    value
        .bytes()
        .map(|byte| {
            if byte.is_ascii_alphanumeric() || b"-_.!~*'()".contains(&byte) {
                char::from(byte).to_string()
            } else {
                format!("%{byte:02X}")
            }
        })
        .collect()
}
