//! Lets tests stop a debug build of the agent at each point where a crash or a race could matter.
//!
//! `TESTBED_CRASH_PLAN` names a file. If it holds a number, each point counts it down, and at zero
//! the agent kills itself. If it holds a point's name, that point waits until the file goes.
//! Either way the point's name is first written beside it, with the extension `reached`.

use std::fs;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

static PLAN: LazyLock<Option<Mutex<PathBuf>>> = LazyLock::new(|| {
    let plan = std::env::var_os("TESTBED_CRASH_PLAN").filter(|_| cfg!(debug_assertions))?;
    Some(Mutex::new(plan.into()))
});

pub fn point(name: &str) {
    let Some(Ok(turn)) = PLAN.as_ref().map(Mutex::lock) else {
        return;
    };
    let plan = turn.clone();
    let Ok(order) = fs::read_to_string(&plan) else {
        return;
    };
    let reached = || fs::write(plan.with_extension("reached"), name).ok();
    match order.parse::<u32>() {
        Ok(0) => {
            fs::remove_file(&plan).ok();
            reached();
            kill_process(getpid(), Signal::KILL).ok();
        }
        Ok(left) => drop(fs::write(&plan, (left - 1).to_string())),
        Err(_) if order == name => {
            drop(turn);
            reached();
            tokio::task::block_in_place(|| {
                while plan.exists() {
                    std::thread::sleep(Duration::from_millis(10));
                }
            });
        }
        Err(_) => {}
    }
}
