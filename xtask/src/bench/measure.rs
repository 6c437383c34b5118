//! Clocks, and the table that they fill.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

/// One finished run. Times are in milliseconds.
pub struct Timed {
    pub first_byte: f64,
    pub whole: f64,
    /// On the wall clock, which a job on this machine shares.
    pub first_byte_at: f64,
    pub ended_at: f64,
    /// The start of its stdout, and the length of it all.
    pub output: String,
    pub bytes: u64,
    pub peak_megabytes: f64,
}

impl Timed {
    /// The time that the run printed last, by `date +%s.%N`.
    pub fn printed_time(&self) -> Result<f64> {
        let seconds: f64 = self
            .output
            .lines()
            .last()
            .unwrap_or_default()
            .parse()
            .context("the job printed no time")?;
        Ok(seconds * 1000.0)
    }
}

/// Runs `command`, which must succeed.
pub fn time(command: &mut Command) -> Result<Timed> {
    ensure!(!crate::lab::INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    let errors = tempfile::NamedTempFile::new()?;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(errors.reopen()?);
    let started_at = millis(UNIX_EPOCH.elapsed()?);
    let started = Instant::now();
    let mut child = command.spawn()?;
    let mut stdout = child.stdout.take().context("no pipe")?;
    let (mut buffer, mut output, mut bytes, mut first_byte) =
        (vec![0; 1 << 20], Vec::new(), 0, None);
    while let length @ 1.. = stdout.read(&mut buffer)? {
        first_byte.get_or_insert_with(|| millis(started.elapsed()));
        output.extend_from_slice(&buffer[..length.min(4096 - output.len())]);
        bytes += length as u64;
    }
    let mut status = 0;
    // SAFETY: zeros are a valid `rusage`, and both pointers outlive the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        usage
    };
    let whole = millis(started.elapsed());
    ensure!(status == 0, "{command:?} failed:\n{}", fs::read_to_string(errors.path())?);
    let first_byte = first_byte.unwrap_or(whole);
    Ok(Timed {
        first_byte,
        whole,
        first_byte_at: started_at + first_byte,
        ended_at: started_at + whole,
        output: String::from_utf8_lossy(&output).into_owned(),
        bytes,
        peak_megabytes: usage.ru_maxrss as f64 / 1000.0,
    })
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// Lets the last run's clean-up finish, so that neither side pays for the other's.
pub fn rest() {
    const LOOK: Duration = Duration::from_millis(300);
    // In hundredths of a second: user, nice and system.
    let busy = || -> u64 {
        let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
        stat.split_whitespace().skip(1).take(3).filter_map(|ticks| ticks.parse::<u64>().ok()).sum()
    };
    for _ in 0..10 {
        let before = busy();
        sleep(LOOK);
        if busy() - before <= 3 {
            return;
        }
    }
}

/// Samples by name, printed in the order in which the names first came.
#[derive(Default)]
pub struct Samples(Vec<(String, Vec<f64>)>);

impl Samples {
    pub fn add(&mut self, name: &str, value: f64) {
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, values)) => values.push(value),
            None => self.0.push((name.to_owned(), vec![value])),
        }
    }

    pub fn add_phases(&mut self, phases: BTreeMap<String, f64>) {
        phases.into_iter().for_each(|(name, ms)| self.add(&format!("phase: {name}, ms"), ms));
    }

    pub fn median(&self, name: &str) -> f64 {
        let found = self.0.iter().find(|(known, _)| known == name);
        found.map_or(f64::NAN, |(_, values)| percentile(values, 50))
    }

    /// Adds the ratio of two medians.
    pub fn add_ratio(&mut self, name: &str, above: &str, below: &str) {
        self.add(name, self.median(above) / self.median(below));
    }

    pub fn print(&self, title: &str) {
        println!("\n{title:<56}{:>10}{:>10}{:>6}", "median", "p95", "runs");
        for (name, values) in &self.0 {
            let median = percentile(values, 50);
            match values.len() {
                1 => println!("  {name:<54}{median:>10.1}"),
                runs => {
                    println!("  {name:<54}{median:>10.1}{:>10.1}{runs:>6}", percentile(values, 95))
                }
            }
        }
    }
}

/// By nearest rank, so it is always a value that was seen.
fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let values: Vec<_> = (1..=20).rev().map(f64::from).collect();
        assert_eq!([50, 95].map(|percent| percentile(&values, percent)), [10.0, 19.0]);
        assert_eq!(percentile(&[3.0, 1.0, 2.0], 50), 2.0);
    }
}
