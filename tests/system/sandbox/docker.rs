use crate::support::lab::{self, BUSYBOX, JOB};
use crate::support::{World, wait_for};

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn each_job_gets_a_fresh_container_with_only_the_variables_named() {
    let world = World::in_lab();
    let script =
        "set -e; for f in /tmp/left ~/left /dev/shm/left left; do test ! -e $f; touch $f; done
        echo $(whoami) $CI $PWD [$NAMED] [$UNNAMED]; git status --porcelain";
    for _ in 0..2 {
        let job = world
            .shell(&["--image", JOB, "-e", "NAMED"], script)
            .env("NAMED", "yes")
            .env("UNNAMED", "no");
        assert_eq!(job.output().ok(), "testbed 1 /testbed/workspace [yes] []\n?? left\n");
    }
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_container_is_named_for_its_job_and_goes_with_its_network() {
    let world = World::in_lab();
    let mut job = world.shell(&["--image", BUSYBOX], "echo $TESTBED_JOB; cat").open_stdin().spawn();
    let name = format!("name=-job-{}", job.wait_for_stdout("\n").stdout().trim());
    let sandbox = wait_for("a container with the job's name", || {
        let label =
            lab::docker(&["ps", "--filter", &name, "--format", "{{.Label \"testbed.sandbox\"}}"]);
        (!label.trim().is_empty()).then(|| format!("label=testbed.sandbox={}", label.trim()))
    });
    let count = || {
        [&["ps", "-aq"][..], &["network", "ls", "-q"]]
            .map(|list| lab::docker(&[list, &["--filter", &sandbox]].concat()).lines().count())
    };
    assert_eq!(count(), [1, 1]);
    job.close_stdin().finish().ok();
    wait_for("both to go", || (count() == [0, 0]).then_some(()));
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn only_the_kernels_count_makes_an_outcome_out_of_memory() {
    let world = World::in_lab();
    world.settings("policy.light_mib = 64");
    let (ran, report) =
        world.reported(&["--image", BUSYBOX], "dd if=/dev/zero of=/dev/null bs=200M count=1");
    ran.exits(137).says("64 MiB").says("--heavy");
    assert_eq!(report["outcome"], "out_of_memory");

    let (ran, report) = world.reported(&["--image", BUSYBOX], "kill -9 $$");
    ran.exits(137);
    assert_eq!(report["outcome"], "exited");
}
