//! The failing tests in a job's artifacts.
//!
//! JUnit has no standard, and runners nest and name their suites as they like. So this looks for
//! the one thing that they agree on: a `testcase` that holds a `failure` or an `error`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use testbed_protocol::limits::MIB;

use crate::ui::text;

const READ_BYTES: u64 = 64 * MIB;
const LINE_BYTES: usize = 160;

/// A line for each failing test. A file that is not JUnit has none.
pub fn failures(artifacts: &[PathBuf]) -> Vec<String> {
    let is_xml = |path: &&PathBuf| path.extension().is_some_and(|suffix| suffix == "xml");
    let files = artifacts.iter().filter(is_xml).filter(|path| !path.is_symlink());
    let files = files.flat_map(File::open);
    files.flat_map(|file| read(BufReader::new(file.take(READ_BYTES)))).collect()
}

fn read(xml: impl BufRead) -> Vec<String> {
    let (mut reader, mut buffer) = (Reader::from_reader(xml), Vec::new());
    let (mut failures, mut test) = (Vec::new(), None);
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer) {
            Ok(Event::Start(tag)) if tag.name().0 == "testcase" => test = Some(name(&tag)),
            Ok(Event::Start(tag) | Event::Empty(tag))
                if matches!(tag.name().0, "failure" | "error") =>
            {
                let line = test.take().map(|test| match attribute(&tag, "message") {
                    Some(message) => format!("{test}: {message}"),
                    None => test,
                });
                failures.extend(line.map(|line| text::shortened(&line, LINE_BYTES)));
            }
            Ok(Event::End(tag)) if tag.name().0 == "testcase" => test = None,
            // A runner that was killed leaves half a file, and that half still helps.
            Ok(Event::Eof) | Err(_) => return failures,
            Ok(_) => {}
        }
    }
}

fn name(test: &BytesStart) -> String {
    let name = attribute(test, "name").unwrap_or_default();
    match attribute(test, "classname") {
        Some(class) if !name.contains(&class) => format!("{class} > {name}"),
        _ => name,
    }
}

/// The first line of an attribute that is not blank.
fn attribute(tag: &BytesStart, name: &str) -> Option<String> {
    let found = tag.try_get_attribute(name).ok()??;
    let value = quick_xml::escape::unescape(&found.value).ok()?;
    value.trim().lines().next().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_are_found_however_the_suites_nest() {
        let xml = r#"<?xml version="1.0"?>
            <testsuite><testsuite name="inner">
              <testcase classname="cart" name="passes"/>
              <testcase classname="cart" name="is flaky"><flakyFailure message="once"/></testcase>
              <testcase classname="cart" name="adds &lt;2&gt;">
                <failure message="expected 3&#10;got 4">trace</failure><failure message="again"/>
              </testcase>
              <testcase classname="pay" name="pay refunds"><error/></testcase>
              <testcase name="is skipped"><skipped/></testcase>
              <error message="outside any test"/>
            </testsuite><testcase name="is cut sh"#;
        assert_eq!(read(xml.as_bytes()), ["cart > adds <2>: expected 3", "pay refunds"]);
        assert!(read(&b"\xff not xml"[..]).is_empty());
    }
}
