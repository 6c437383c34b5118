use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use bollard::models::ImageSummary;
use clap::Parser;
use serde_json::json;
use testbed_protocol::limits::MIB;

use super::*;
use crate::Verb;
use crate::sandbox::testing;
use crate::settings::Settings;

/// Files named for their age in hours.
struct Files(PathBuf);

fn ages(folder: &Path) -> Vec<u64> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut ages: Vec<u64> = names.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    ages.sort();
    ages
}

impl Cache for Files {
    fn evictable(&self) -> Result<Vec<Evictable>> {
        let item = |age: u64| Evictable {
            path: self.0.join(age.to_string()),
            kind: EvictableKind::Built,
            last_used: SystemTime::now() - Duration::from_hours(age),
        };
        Ok(ages(&self.0).into_iter().map(item).collect())
    }

    fn evict(&self, item: &Evictable) -> Result<bool> {
        const IN_USE: &str = "99";
        const BROKEN: &str = "98";
        anyhow::ensure!(!item.path.ends_with(BROKEN));
        Ok(!item.path.ends_with(IN_USE) && fs::remove_file(&item.path).is_ok())
    }
}

/// What is left of 1 MiB files after a sweep.
async fn swept(budget: u64, files: &[u64]) -> Vec<u64> {
    let folder = tempfile::tempdir().unwrap();
    let mut noise = vec![0; MIB as usize];
    fastrand::fill(&mut noise);
    for age in files {
        let path = folder.path().join(age.to_string());
        fs::write(&path, &noise).unwrap();
    }
    let scope = Scope::Budget { folder: folder.path().into(), bytes: budget * MIB };
    let guard = Guard::new(scope, vec![Arc::new(Files(folder.path().into()))], None);
    guard.sweep().await;
    assert_eq!(guard.refusal(), None);
    let left = ages(folder.path());
    guard.sweep().await;
    assert_eq!(ages(folder.path()), left, "a second sweep finds nothing to do");
    left
}

#[tokio::test]
async fn with_room_to_spare_even_the_stale_stay() {
    assert_eq!(swept(5, &[1, 2, 500]).await, [1, 2, 500]);
}

#[tokio::test]
async fn the_oldest_go_until_there_is_room() {
    assert_eq!(swept(5, &[1, 2, 3, 4, 5]).await, [1, 2, 3]);
}

#[tokio::test]
async fn all_the_stale_go_once_cleaning_starts() {
    assert_eq!(swept(5, &[1, 2, 400, 500]).await, [1, 2]);
}

#[tokio::test]
async fn what_is_in_use_or_cannot_be_removed_is_passed_over() {
    assert_eq!(swept(5, &[1, 2, 98, 99]).await, [1, 98, 99]);
    assert_eq!(swept(1, &[1, 98, 99]).await, [98, 99]);
}

fn settings(flags: &[&str]) -> Settings {
    let flags = [&["run", "--image=job:1", "--postgres-image=db:1"], flags].concat();
    let Verb::Run(settings) = Verb::parse_from(flags) else { unreachable!() };
    settings
}

/// What a sweep of a full disk changes in Docker, for an agent with these further flags.
async fn swept_docker(flags: &[&str]) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let (sender, changes) = std::sync::mpsc::channel();
    let images = Arc::new(parking_lot::Mutex::new(vec!["baked:1".to_owned()]));
    let docker = move |request: &str| {
        let inspected =
            request.strip_prefix("GET /images/").and_then(|it| it.strip_suffix("/json"));
        if let Some(name) = inspected {
            // Those that differ only in their tags are one image.
            let id = name.split(':').next();
            let status = if images.lock().iter().any(|it| it == name) { 200 } else { 404 };
            return (status, json!({ "Id": id, "message": "" }));
        }
        if let Some(query) = request.strip_prefix("POST /images/create?fromImage=") {
            images.lock().extend(query.split('&').next().map(str::to_owned));
            return (200, json!({}));
        }
        if request.starts_with("GET /containers/json?all=true") {
            return (200, json!([{ "ImageID": "running" }]));
        }
        if request == "GET /images/json" {
            let listed = |id: &str, tags: &[&str], digests: &[&str]| ImageSummary {
                id: id.into(),
                repo_tags: tags.iter().map(ToString::to_string).collect(),
                repo_digests: digests.iter().map(ToString::to_string).collect(),
                ..Default::default()
            };
            let pinned = listed("pinned", &[], &["pinned@sha256:00"]);
            return (
                200,
                json!([listed("baked", &["baked:1"], &[]), pinned, listed("dangling", &[], &[])]),
            );
        }
        sender.send(request.to_owned()).unwrap();
        (200, if request.starts_with("DELETE") { json!([]) } else { json!({}) })
    };
    let sandboxes = testing::with_fake_docker(dir.path(), docker).await;

    let newest_first = [
        "new:1",
        "acme/old:1",
        "used-again:1",
        "running:1",
        "job:1",
        "job:alias",
        "db:1",
        "baked:1",
    ];
    for image in newest_first {
        sandboxes.image_digest(image).await.unwrap();
    }
    for mark in fs::read_dir(dir.path().join("jobs/.pulled")).unwrap().flatten() {
        let rank = newest_first.iter().position(|it| mark.file_name() == *it.replace('/', "+"));
        let used = SystemTime::now() - Duration::from_hours(1 + rank.unwrap() as u64);
        fs::File::open(mark.path()).unwrap().set_modified(used).unwrap();
    }
    sandboxes.image_digest("used-again:1").await.unwrap();

    fs::write(dir.path().join("ballast"), "more than the budget").unwrap();
    let full = Scope::Budget { folder: dir.path().into(), bytes: 1 };
    let guard = Guard::new(full, Vec::new(), OwnDocker::of(&settings(flags), &sandboxes));
    // A volume is known to be full before the sweep has measured anything.
    guard.spent.store(1, Ordering::Relaxed);
    guard.sweep().await;
    changes.try_iter().collect()
}

#[tokio::test]
async fn pulled_images_go_oldest_first_but_not_the_boxs_own_nor_those_in_use() {
    assert_eq!(
        swept_docker(&[]).await,
        [
            r#"POST /containers/prune?filters={"label!":["testbed.box"]}"#,
            "DELETE /images/dangling",
            "DELETE /images/acme/old:1",
            "DELETE /images/new:1",
        ]
    );
}

#[tokio::test]
async fn local_mode_takes_nothing_from_the_users_docker() {
    assert_eq!(swept_docker(&["--socket=api.sock", "--box-id=heavy-1"]).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn docker_gives_up_a_pulled_image_once_its_last_container_has_gone() {
    let dir =
        tempfile::tempdir_in(std::env::var("TESTBED_LAB_XFS").expect("the lab is up")).unwrap();
    let sandboxes = testing::sandboxes(dir.path()).await;
    let docker =
        |args: &[&str]| Command::new("docker").args(args).output().unwrap().status.success();
    let name = format!("pulled-{:x}", fastrand::u64(..));
    let image = format!("acme/{name}");
    assert!(docker(&["create", "--name", &name, "--network=none", "testbed-lab/busybox", "true"]));
    assert!(docker(&["commit", &name, &image]) && docker(&["rm", &name]));
    assert!(docker(&["create", "--name", &name, "--network=none", &image, "true"]));
    sandboxes.pulled().note_pull(&image);
    let mark = dir.path().join(format!("jobs/.pulled/acme+{name}:latest"));
    fs::File::open(mark).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();

    let own = OwnDocker::of(&settings(&[]), &sandboxes).unwrap();
    let item = own.evictable().unwrap().pop().unwrap();
    let evict = || tokio::task::block_in_place(|| own.evict(&item).unwrap());
    assert!(!evict());
    assert!(docker(&["rm", &name]));
    assert!(evict() && !docker(&["image", "inspect", &image]));
    assert_eq!(own.evictable().unwrap(), []);
}
