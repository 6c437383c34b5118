//! Stdin, stdout and stderr: exact, apart, and bounded whatever the reader does.

use std::io::{self, PipeReader, Read};

use rustix::process::Signal;

use super::noise;
use crate::support::{Running, World, wait_until};

const MIB: usize = 1 << 20;

/// A job whose stdout is a pipe that the test reads when it pleases.
fn piped(world: &World, flags: &[&str], script: &str) -> (Running, PipeReader) {
    let (mut reader, writer) = io::pipe().unwrap();
    let running = world.shell(flags, script).stdout(writer).spawn();
    reader.read_exact(&mut [0]).unwrap();
    (running, reader)
}

fn peak_memory_mib(running: &Running) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() / 1024
}

#[test]
fn binary_data_goes_in_and_comes_out_exactly_on_each_stream() {
    let world = World::new();
    let data = noise(3 * MIB + 1);
    let run = world.shell(&["-q"], "cat > in; cat in; tail -c 70000 in >&2");
    let ran = run.stdin(data.clone()).output();
    assert!(ran.exits(0).stdout_bytes == data);
    assert!(ran.stderr_bytes == data[data.len() - 70_000..]);
}

#[test]
fn a_job_ends_though_its_stdin_is_open_or_unread() {
    let world = World::new();
    assert_eq!(world.shell(&["-q"], "echo done").open_stdin().output().ok(), "done\n");
    let flooded = world.shell(&["-q"], "head -c 3").stdin(vec![b'y'; 16 * MIB]);
    assert_eq!(flooded.output().ok(), "yyy");
}

#[test]
fn stdin_flows_while_the_job_runs() {
    let world = World::new();
    let mut running =
        world.shell(&["-q"], "while read a; do echo \"got $a\"; done").open_stdin().spawn();
    running.send("one\n").wait_for_stdout("got one");
    running.send("two\n").close_stdin();
    assert_eq!(running.finish().ok(), "got one\ngot two\n");
}

#[test]
fn a_reader_that_leaves_cancels_the_job_quietly() {
    let world = World::new();
    let (mut running, reader) = piped(&world, &["-q"], "exec yes");
    drop(reader);
    assert_eq!(running.finish().exits(141).stderr, "");
    world.wait_until_idle();
}

#[test]
fn output_that_cannot_be_written_is_no_success() {
    let world = World::new();
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let ran = world.shell(&["-q"], "echo lost").stdout(full).output();
    ran.exits(125).says("error: cannot write the output: No space left");
}

#[test]
fn a_stalled_reader_holds_the_job_back_and_loses_nothing() {
    let world = World::new();
    let (total, filled) = (200 * MIB, world.path("filled"));
    let script = format!(
        "head -c {0} /dev/zero; touch {1}; head -c {2} /dev/zero; exit 9",
        40 * MIB,
        filled.display(),
        total - 40 * MIB,
    );
    let (mut running, mut reader) = piped(&world, &["-q"], &script);
    wait_until("the job to fill the pipes", || filled.exists());

    let most = (total - MIB) as u64;
    assert_eq!(io::copy(&mut (&mut reader).take(most), &mut io::sink()).unwrap(), most);
    assert!(peak_memory_mib(&running) < 100);
    assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), MIB as u64 - 1);
    running.finish().exits(9);
}

#[test]
fn cancel_works_while_the_reader_is_stalled() {
    let world = World::new();
    let filled = world.path("filled");
    let script = format!("head -c {} /dev/zero; touch {}; exec yes", 40 * MIB, filled.display());
    let (mut running, _reader) = piped(&world, &["-q"], &script);
    wait_until("the job to fill the pipes", || filled.exists());
    running.signal(Signal::TERM).finish().exits(143);
    world.wait_until_idle();
}
