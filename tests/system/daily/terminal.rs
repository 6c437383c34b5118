//! On a real terminal: `-t`, and progress that redraws itself.

use rustix::process::Signal;

use crate::command::noise;
use crate::support::gateway::{Fault, Gateway};
use crate::support::{Terminal, World, wait_until};

#[test]
fn the_job_gets_the_size_the_keys_and_ctrl_c() {
    let (world, terminal) = (World::new(), Terminal::new(30, 100));
    let script = "trap 'echo interrupted; exit 7' INT; trap 'stty size' WINCH
        stty size; echo $TERM; read name; echo hello $name; while :; do sleep 0.1; done";
    let mut running = world.shell(&["-t"], script).spawn_on(&terminal);
    running.wait_for_stdout("30 100\r\nxterm\r\n");
    assert!(!terminal.is_cooked());
    running.send("ana\r").wait_for_stdout("hello ana");
    terminal.resize(40, 120);
    running.wait_for_stdout("40 120");
    running.send("\x03").wait_for_stdout("interrupted").finish().exits(7);
    assert!(terminal.is_cooked());
}

#[test]
fn a_job_starts_with_the_size_that_the_window_got_in_the_queue() {
    let (world, terminal) = (World::new(), Terminal::new(30, 100));
    let mut holder = world.occupy_the_heavy_slot();
    let mut running = world.shell(&["-t", "--heavy"], "stty size").spawn_on(&terminal);
    running.wait_for_stdout("in the queue");
    terminal.resize(40, 120);
    holder.close_stdin();
    running.wait_for_stdout("40 120").finish().ok();
}

#[test]
fn a_resize_during_set_up_reaches_the_job() {
    let (world, terminal) = (World::new(), Terminal::new(30, 100));
    let gate = world.gate("set-up");
    world.repo.write("testbed.toml", format!("setup.run = \"echo installing; {}\"", gate.wait()));
    let script = "until stty size | grep '40 120'; do sleep 0.05; done";
    let mut running = world.shell(&["-t"], script).spawn_on(&terminal);
    running.wait_for_stdout("installing");
    terminal.resize(40, 120);
    gate.open();
    running.wait_for_stdout("40 120").finish().ok();
}

#[test]
fn the_terminal_is_restored_when_testbed_is_told_to_stop() {
    let (world, terminal) = (World::new(), Terminal::new(24, 80));
    let mut running = world.shell(&["-t"], "echo ready; exec sleep 600").spawn_on(&terminal);
    running.wait_for_stdout("ready").signal(Signal::TERM).finish().exits(143);
    assert!(terminal.is_cooked());
}

#[test]
fn without_t_lines_reach_the_job_and_ctrl_c_cancels_it() {
    let (world, terminal) = (World::new(), Terminal::new(24, 80));
    let script = "test -t 1 || echo no terminal; read name; echo hello $name; exec sleep 600";
    let mut running = world.shell(&[], script).spawn_on(&terminal);
    running.wait_for_stdout("no terminal").send("ana\r").wait_for_stdout("hello ana");
    running.send("\x03").wait_for_stdout("is cancelled").finish().exits(130);
}

#[test]
fn the_place_in_the_queue_is_one_line_that_goes_away() {
    let (world, terminal) = (World::new(), Terminal::new(24, 120));
    let mut holder = world.occupy_the_heavy_slot();
    let mut running = world.shell(&["--heavy"], "echo served").spawn_on(&terminal);
    running.wait_for_stdout("is number 1 in the queue");
    holder.close_stdin();
    let screen = running.finish().ok();
    let (waiting, _) = screen.split_once(" on heavy-").unwrap();
    assert!(!waiting.contains('\n'), "{screen:?}");
    let (_, left_on_the_line) = waiting.rsplit_once("\x1b[2K").unwrap();
    assert!(!left_on_the_line.contains("queue"), "{screen:?}");
}

#[test]
fn a_long_sync_shows_a_bar() {
    let (world, terminal) = (World::new(), Terminal::new(24, 120));
    world.repo.write("large", noise(24 << 20));
    let gateway = Gateway::before(&world);
    gateway.conditions().faults.push_back(Fault::StallUp(100_000));
    let mut running = gateway.route(world.shell(&[], "true")).spawn_on(&terminal);
    running.wait_for_stdout("sending the worktree [").wait_for_stdout(" of 24.");
}

#[test]
fn status_watch_redraws_as_the_fleet_changes() {
    let (world, terminal) = (World::new(), Terminal::new(40, 160));
    let mut holder = world.occupy_the_heavy_slot();
    let mut watching = world.testbed(&["status", "--watch"]).spawn_on(&terminal);
    watching.wait_for_stdout("echo holding");
    holder.close_stdin();
    wait_until("the slot to show as free", || {
        let screens = watching.stdout();
        screens.rsplit("\x1b[2J").next().unwrap().contains("heavy  free")
    });
}
