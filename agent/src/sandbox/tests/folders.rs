//! Overlays and copies show a job the same files.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::SystemTime;

use super::*;

on_every_runtime!(layers_stack_and_stay_unchanged, a_bound_folder_is_shared_and_survives);

async fn layers_stack_and_stay_unchanged(rig: Rig) {
    let top = rig.folder("top", &[("a", "top"), ("b", "top"), ("x", "file"), ("dir/one", "1")]);
    let bottom = rig
        .folder("bottom", &[("b", "bottom"), ("c", "bottom"), ("x/hidden", ""), ("dir/two", "2")]);
    symlink("c", bottom.join("link")).unwrap();
    fs::set_permissions(bottom.join("c"), fs::Permissions::from_mode(0o750)).unwrap();
    fs::File::open(bottom.join("c"))
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1000))
        .unwrap();

    let sandbox = rig.bare().await;
    fs::write(sandbox.upper(WORKSPACE).unwrap().join("a"), "upper").unwrap();
    sandbox.mount(WORKSPACE, &[top.clone(), bottom.clone()]).await.unwrap();
    let look = "echo $(for f in a b link x dir/*; do cat $f; echo; done; readlink link; stat -c '%a %Y' c; pwd -P)";
    sandbox
        .start(script(&format!("set -e; {look}; echo new >b; rm c; mv dir moved")))
        .await
        .unwrap();
    let expected =
        format!("upper top bottom file 1 2 c 750 1000 {}\n", sandbox.inside(WORKSPACE).display());
    assert_eq!(finish(&sandbox).await.ok(), expected);

    let taken = rig.dir.path().join("taken");
    sandbox.take(WORKSPACE, &taken).await.unwrap();
    rig.sandboxes.destroy(sandbox.id()).await.unwrap();
    let read = |path: PathBuf| fs::read_to_string(path).unwrap();
    assert_eq!(
        [taken.join("b"), top.join("b"), bottom.join("c"), top.join("dir/one")].map(read),
        ["new\n", "top", "bottom", "1"]
    );
    assert_eq!(
        rig.bare().await.inside(WORKSPACE) == sandbox.inside(WORKSPACE),
        rig.sandboxes.has_fixed_path(&rig.spec)
    );
}

async fn a_bound_folder_is_shared_and_survives(rig: Rig) {
    let cache = rig.folder("cache", &[("kept", "kept")]);
    let sandbox = rig.bare().await;
    sandbox.mount(WORKSPACE, &[]).await.unwrap();
    sandbox.bind("cache", &cache).unwrap();
    sandbox.start(script("cp ../cache/kept ../cache/copy")).await.unwrap();
    finish(&sandbox).await.ok();
    rig.sandboxes.destroy(sandbox.id()).await.unwrap();
    assert!(cache.join("copy").exists() && cache.join("kept").exists());
}

#[tokio::test]
#[ignore = "needs Docker: cargo xtask test-full"]
async fn a_container_gets_a_copy_from_an_agent_that_may_not_mount() {
    let rig = Rig::docker().await.without_rights();
    rig.run(script("touch ~/file && ! mv /testbed/workspace /testbed/moved")).await.ok();
    layers_stack_and_stay_unchanged(rig).await;
}

#[tokio::test]
#[ignore = "needs root and XFS: cargo xtask test-full"]
async fn root_gets_overlays_and_namespaces() {
    let mut rig = Rig::docker().await;
    rig.spec.image = None;
    assert!(rig.sandboxes.can_mount());
    assert_eq!(rig.run(script("echo $PPID")).await.ok(), "1\n");
}
