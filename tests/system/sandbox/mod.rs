//! The two runtimes, as a user meets them. Their finer points are tested in the agent, below the binary.

mod docker;
mod host;
mod unprivileged;

use std::fs;

use rustix::process::Pid;

/// The processes of the machine whose arguments hold `words`, which are separated by spaces.
fn processes_with(words: &str) -> Vec<Pid> {
    let matching = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let arguments = fs::read(entry.path().join("cmdline")).ok()?;
        String::from_utf8_lossy(&arguments).replace('\0', " ").contains(words).then_some(pid)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(matching).collect()
}
