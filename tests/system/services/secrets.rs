use std::fs;

use rustix::process::Signal;

use super::infisical::{self, Infisical};
use super::{PRINT_SANDBOX, docker_objects, wait_until_gone};
use crate::lifecycle::probe::boxes;
use crate::support::{World, lab, wait_until};

/// Grants `app` and `db` to every project, and `deploy` to another project only.
pub fn connect(world: &mut World, settings: &str) -> Infisical {
    let server = Infisical::start();
    world.set_env("AWS_ACCESS_KEY_ID", infisical::ACCESS_KEY);
    world.set_env("AWS_SECRET_ACCESS_KEY", infisical::SECRET_KEY);
    world.set_env("AWS_SESSION_TOKEN", infisical::SESSION_TOKEN);
    world.set_env("AWS_REGION", "eu-west-1");
    let grants = [("app", "*"), ("db", "*"), ("deploy", "other")].map(|(name, project)| {
        format!(
            "[[secrets.grants]]\nname = '{name}'\nproject_id = 'p1'\nenvironment = 'ci'\npath = '/{name}'\n\
             projects = ['{project}']\ncallers = ['*']\n"
        )
    });
    let (url, identity) = (&server.url, infisical::IDENTITY);
    world.settings(&format!(
        "{settings}\n[secrets]\nurl = '{url}'\nidentity_id = '{identity}'\n{}",
        grants.concat()
    ));
    server
}

fn world() -> (World, Infisical) {
    let mut world = World::new();
    let server = connect(&mut world, "");
    server.put(
        "/app",
        &[("TOKEN", "open-sesame"), ("PATH", "/nowhere")],
        &[("REGION", "up-north")],
    );
    (world, server)
}

#[test]
fn a_job_gets_the_grants_that_it_names_and_prints_none_of_them() {
    let (world, server) = world();
    server.put("/db", &[("DB_PASSWORD", "two\nlines here")], &[]);

    let script = r#"
        [ "$TOKEN $REGION ${DB_PASSWORD-unset}" = "$(cat expected)" ] || exit 9
        printf 'in two: %.4s' "$TOKEN"; sleep 0.1; echo "${TOKEN#????}"
        printf %s "$TOKEN" | base64
        echo "$REGION" >&2
    "#;
    world.repo.write("expected", "open-sesame up-north unset");
    let ran = world.shell(&["-q", "--secrets", "app"], script).output();
    assert_eq!((ran.ok().as_str(), ran.stderr.as_str()), ("in two: ***\n***U=\n", "***\n"));
    assert_eq!(server.vault().reads, ["/app"]);

    let both = world
        .shell(&["-q", "--secrets", "app", "--secrets", "db"], r#"echo "<$TOKEN> <$DB_PASSWORD>""#);
    assert_eq!(both.output().ok(), "<***> <***>\n");
    world.repo.write("turbo.json", "{}");
    let cached = world.shell(&["-q", "--secrets", "app"], "echo ${TURBO_CACHE_DIR-unshared}");
    assert_eq!(cached.output().ok(), "unshared\n");
    let named = world.shell(&["-q", "--secrets", "app", "-e", "TOKEN=mine"], "echo $TOKEN");
    assert_eq!(named.output().ok(), "mine\n");
    assert_eq!(world.sh("echo ${TOKEN-unset}").ok(), "unset\n");
    wait_until("every token to be revoked", || server.vault().live_tokens.is_empty());
}

#[test]
fn a_job_cannot_name_a_grant_that_is_not_its_projects() {
    let (world, server) = world();
    for (grant, refusal) in
        [("deploy", "is not for project shop"), ("../app", "has no grant named")]
    {
        world.shell(&["--secrets", grant], "true").output().exits(125).says(refusal);
    }
    assert_eq!(server.vault().reads, [""; 0]);
}

#[test]
fn a_fleet_without_infisical_says_so() {
    let world = World::new();
    world
        .shell(&["--secrets", "app"], "true")
        .output()
        .exits(125)
        .says("this fleet has no Infisical");
}

#[test]
fn a_token_is_revoked_when_the_read_fails_and_when_the_job_is_cancelled() {
    let (world, server) = world();
    let missing = world.shell(&["--secrets", "db"], "true").output();
    missing
        .exits(125)
        .says(r#"cannot read the grant "db" from Infisical: 404 Not Found: Folder not found"#);

    server.vault().stalled = true;
    let mut job = world.shell(&["--secrets", "app"], "sleep 600").spawn();
    wait_until("the read", || server.vault().reads.len() > 1);
    assert_ne!(job.signal(Signal::INT).finish().code, 0);
    server.vault().stalled = false;
    wait_until("every token to be revoked", || server.vault().live_tokens.is_empty());
}

#[test]
fn infisical_being_down_fails_only_the_jobs_that_need_it() {
    let (world, server) = world();
    server.vault().login_failures = [429, 503].into();
    world.shell(&["--secrets", "app"], "true").output().ok();
    let before = boxes(&world);

    server.vault().login_failures = [503; 100].into();
    let (ran, report) = world.reported(&["--secrets", "app"], "echo ran");
    ran.exits(125).says("cannot log in to Infisical");
    assert_eq!((ran.stdout.as_str(), &report["outcome"]), ("", &"setup_failed".into()));

    let (ran, report) = world.reported(&[], "true");
    ran.ok();
    assert!(before.iter().any(|host| host.id() == report["box"]));
    assert_eq!(world.status()["boxes"][0]["vitals"]["unhealthy"], serde_json::Value::Null);
}

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn a_secret_is_found_nowhere_during_or_after_its_job() {
    let mut world = World::in_lab();
    let server = connect(&mut world, &format!("postgres_image = '{}'", lab::POSTGRES));
    let secret = format!("secret-{:x}", fastrand::u128(..));
    server.put("/app", &[("TOKEN", &secret)], &[]);

    // A failed statement is what a database would log.
    let script =
        format!(r#"{PRINT_SANDBOX}; echo "wrong $TOKEN" | psql; echo "it is $TOKEN"; read -r _"#);
    let flags = ["--image", lab::JOB, "--postgres", "--secrets", "app"];
    let mut job = world.shell(&flags, &script).open_stdin().spawn();
    let printed = job.wait_for_stdout("it is ***\n").stdout();
    let sandbox = printed.lines().next().unwrap();

    let mut folders = vec![world.path("")];
    let [containers, ..] = docker_objects(sandbox);
    assert_eq!(containers.len(), 2);
    for container in containers {
        assert!(!lab::docker(&["inspect", &container]).contains(&secret));
        let hosts = lab::docker(&["inspect", "--format", "{{.HostsPath}}", &container]);
        folders.push(std::path::Path::new(hosts.trim()).parent().unwrap().into());
    }
    let pattern = regex::bytes::Regex::new(&secret).unwrap();
    let search = || {
        let files = folders
            .iter()
            .flat_map(walkdir::WalkDir::new)
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        let arguments =
            fs::read_dir("/proc").unwrap().flatten().map(|process| process.path().join("cmdline"));
        for path in files.map(walkdir::DirEntry::into_path).chain(arguments) {
            let bytes = fs::read(&path).unwrap_or_default();
            assert!(!pattern.is_match(&bytes), "found in {}", path.display());
        }
    };
    search();

    job.send("\n").finish().ok();
    wait_until_gone(&world, sandbox);
    search();
    let stored = world.testbed(&["logs"]).output();
    assert!(stored.ok().contains("it is ***") && !stored.to_string().contains(&secret));
}
