use rustix::process::Signal;

use super::{CLIENTS, PRINT_SANDBOX, docker_objects, wait_until_gone, world_with_postgres};
use crate::lifecycle::probe;
use crate::support::{Call, World, lab};

/// A job with a Docker socket, in whose script `$BOX` is a small image.
fn job(world: &World, flags: &[&str], script: &str) -> Call {
    let script = format!("set -e; BOX={}\n{script}", lab::BUSYBOX);
    world.shell(&[&["-q", "--image", CLIENTS, "--docker"], flags].concat(), &script)
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn testcontainers_works_and_a_cancel_leaves_nothing() {
    let world = world_with_postgres("");
    world.repo.write("suite.mjs", include_str!("testcontainers.mjs"));
    let script =
        format!("{PRINT_SANDBOX}; docker run --rm -v kept:/kept $BOX true; node suite.mjs");
    let mut running = job(&world, &["--postgres"], &script).spawn();
    let printed = running.wait_for_stdout("ready\n").stdout();
    let (sandbox, answers) = printed.split_once('\n').unwrap();
    assert_eq!(answers, "query: 42\nmapped port: hello\nalias: hello\nready\n");

    let [containers, networks, volumes] = docker_objects(sandbox);
    assert_eq!([containers.len(), networks.len(), volumes.len()], [4, 2, 1]);
    let mounts = containers
        .iter()
        .map(|id| lab::docker(&["inspect", "-f", "{{range .Mounts}}{{.Name}} {{end}}", id]));
    let unlabelled: String = mounts.collect();
    assert!(!unlabelled.trim().is_empty(), "the Postgres image declares a volume");

    assert_ne!(running.signal(Signal::INT).finish().code, 0);
    wait_until_gone(&world, sandbox);
    let left = lab::docker(&["volume", "ls", "--quiet"]);
    assert!(unlabelled.split_whitespace().all(|volume| !left.contains(volume)));
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn the_docker_client_works_and_is_told_what_it_may_not_do() {
    let world = World::in_lab();
    let script = r#"
        echo piped | docker run --rm -i $BOX sh -c 'cat; exit 3' || echo "status $?"
        docker run -d --name web -v data:/data $BOX sleep 600 >/dev/null
        docker cp -q README.md web:/data/
        echo again | docker exec -i web cat /data/README.md -
        docker rename web site
        docker ps --format '{{.Names}} {{.Networks}} {{.Mounts}}'
        docker pull -q $BOX | sed s,docker.io/,,
        for refused in "run --privileged $BOX" "run --network host $BOX" "run -v /srv:/srv $BOX" \
            "volume create -o type=tmpfs" "tag $BOX mine" "commit site" "load -i README.md" "rmi mine"; do
          docker $refused 2>&1 | grep -o 'testbed refuses.*'
        done
    "#;
    insta::assert_snapshot!(job(&world, &[], script).output().ok(), @r"
    piped
    status 3
    A shop.
    again
    site bridge data
    testbed-lab/busybox:latest
    testbed refuses Privileged: a job's containers get no extra privileges
    testbed refuses the network mode host: a job's containers share no namespace; publish a port instead
    testbed refuses to mount /srv: a job cannot mount the box's paths; copy the files in, or use a named volume
    testbed refuses DriverOpts: a job gets the default driver, without options
    testbed refuses POST /images/testbed-lab/busybox/tag: the box's images are shared, so a job may only pull and run them
    testbed refuses POST /commit: the box's images are shared, so a job may only pull and run them
    testbed refuses POST /images/load: the box's images are shared, so a job may only pull and run them
    testbed refuses DELETE /images/mine: the box's images are shared, so a job may only pull and run them
    ");
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn two_jobs_use_the_same_names_and_ports_and_see_only_their_own() {
    let world = World::in_lab();
    // Any blocked address turns on the firewall that boxes have on EC2.
    world.settings("blocked = ['192.0.2.1']");
    probe::one_box(&world, &[]);
    let serve = |page: &str| {
        format!(
            r#"docker network create net >/dev/null
            docker run -d --name web -p 8080:80 -v data:/data $BOX sh -c 'echo {page} >/data/index.html; httpd -f -h /data'
            until curl -fs $TESTBED_DOCKER_ADDRESS:8080; do sleep 0.1; done"#
        )
    };
    let script = format!(
        "{}; echo $TESTBED_DOCKER_ADDRESS; echo ready; read -r _; curl -fs web",
        serve("first")
    );
    let mut first = job(&world, &["--heavy"], &script).open_stdin().spawn();
    let printed = first.wait_for_stdout("ready\n").stdout();
    let [theirs, "first", address, "ready"] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("{printed}")
    };
    assert_eq!(lab::docker(&["port", theirs, "80"]), format!("{address}:8080\n"));

    let script = format!(
        r#"{}
        docker ps --all --format '{{{{.Names}}}}'; docker network ls --format '{{{{.Name}}}}'; docker volume ls --quiet
        for id in {theirs} $(hostname); do docker container inspect $id 2>&1 | grep -c 'No such container'; done
        curl -s --max-time 1 {address}:8080 || echo unreachable"#,
        serve("second"),
    );
    let second = job(&world, &["--light"], &script).output().ok();
    assert_eq!(second.split_once('\n').unwrap().1, "second\nweb\nnet\ndata\n1\n1\nunreachable\n");
    assert!(first.send("\n").finish().ok().ends_with("ready\nfirst\n"));
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn what_a_job_starts_shares_its_memory() {
    let world = World::in_lab();
    world.settings("[policy]\nlight_mib = 256");
    // Either fits alone. Files in a tmpfs are memory that nothing can reclaim.
    let script = r#"
        fill='dd if=/dev/zero of=/dev/shm/fill bs=1M count=150'
        docker run --rm --shm-size 1g $BOX $fill; echo alone
        $fill
        docker run --rm --shm-size 1g $BOX $fill; echo together
    "#;
    let ran = job(&world, &["--light"], script).output();
    assert_ne!(ran.code, 0);
    assert_eq!(ran.stdout, "alone\n");
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn the_socket_and_its_containers_outlive_the_agent() {
    let world = world_with_postgres("");
    let host = probe::one_box(&world, &[]);
    let script = format!(
        "{PRINT_SANDBOX}; docker run -d --name web $BOX sleep 600 >/dev/null; echo ready; read -r _
        until docker exec web echo still here; do sleep 0.2; done; psql -Atc 'select 1'"
    );
    let mut running = job(&world, &["--heavy", "--postgres"], &script).open_stdin().spawn();
    running.wait_for_stdout("ready\n");
    probe::kill(&host.pid_file());

    let printed = running.send("\n").finish().ok();
    let (sandbox, answers) = printed.split_once('\n').unwrap();
    assert_eq!(answers, "ready\nstill here\n1\n");
    wait_until_gone(&world, sandbox);
}
