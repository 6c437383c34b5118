use std::fs;
use std::path::Path;

use testbed_protocol::limits::MIB;

use super::*;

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
    let noise: Vec<u8> = (0..MIB).map(|_| fastrand::u8(..)).collect();
    for age in files {
        let path = folder.path().join(age.to_string());
        fs::write(&path, &noise).unwrap();
    }
    let scope = Scope::Budget { folder: folder.path().into(), bytes: budget * MIB };
    let guard = Guard::new(scope, vec![Arc::new(Files(folder.path().into()))]);
    guard.sweep(None).await;
    assert_eq!(guard.refusal(), None);
    let left = ages(folder.path());
    guard.sweep(None).await;
    assert_eq!(ages(folder.path()), left, "a second sweep finds nothing to do");
    left
}

#[tokio::test]
async fn pruning_spares_the_containers_of_sandboxes_and_tagged_images() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("s");
    let (seen, mut requests) = tokio::sync::mpsc::unbounded_channel();
    let engine = axum::Router::new().fallback(async move |uri: http::Uri| {
        let url = reqwest::Url::parse("http://docker").unwrap().join(&uri.to_string()).unwrap();
        let filters = url.query_pairs().find(|(key, _)| key == "filters");
        let object = url.path().rsplit('/').nth(1).unwrap().to_owned();
        seen.send((object, filters.map(|(_, value)| value.into_owned()))).unwrap();
        "{}"
    });
    tokio::spawn(
        axum::serve(tokio::net::UnixListener::bind(&socket).unwrap(), engine).into_future(),
    );

    prune(&Docker::connect_with_host(&format!("unix://{}", socket.display())).unwrap()).await;
    let unowned = r#"{"label!":["testbed.box"]}"#;
    assert_eq!(requests.try_recv(), Ok(("containers".into(), Some(unowned.into()))));
    assert_eq!(requests.try_recv(), Ok(("images".into(), None)));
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
