//! Both sides together, over a socket pair and real git repositories.

mod conversation;
mod history;
mod hostile;
mod properties;
mod results;
mod store;
mod traffic;
mod worktree;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::Serialize;
use tempfile::TempDir;

use crate::wire::Wire;
use crate::{Mode, ScanOptions, Sent, Snapshot, Store, Tree, Worktree};

type Files = BTreeMap<PathBuf, (Mode, Vec<u8>)>;

/// A caller with one repository, and a box.
struct World {
    folder: TempDir,
    repo: Repo,
    store: Store,
    options: ScanOptions,
}

impl World {
    /// With no commit yet.
    fn unborn(init: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let repo = Repo(folder.path().join("a répo"));
        fs::create_dir(&repo.0).unwrap();
        repo.sh(&format!("git init -q -b main {init}"));
        let store = Store::open(&folder.path().join("store"), None).unwrap();
        Self { folder, repo, store, options: ScanOptions::default() }
    }

    /// With one commit of what `script` makes.
    fn new(script: &str) -> Self {
        let world = Self::unborn("");
        world.repo.commit(script);
        world
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn empty_folder(&self) -> PathBuf {
        TempDir::new_in(&self.folder).unwrap().keep()
    }

    fn restart(&mut self) {
        self.store = Store::open(&self.path("store"), None).unwrap();
    }

    fn try_scan(&self, repo: &Repo) -> anyhow::Result<Snapshot> {
        Worktree::discover(&repo.0)?.scan(&self.path("state"), &self.options)
    }

    fn scan(&self) -> Snapshot {
        self.try_scan(&self.repo).unwrap()
    }

    fn try_send(&self, snapshot: &Snapshot) -> (anyhow::Result<Tree>, anyhow::Result<Sent>) {
        let (near, far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let sent = scope.spawn(move || snapshot.send(near, |_| {}));
            (self.store.receive(&"shop".parse().unwrap(), far), sent.join().unwrap())
        })
    }

    fn send(&self, snapshot: &Snapshot) -> (Tree, Sent) {
        match self.try_send(snapshot) {
            (Ok(tree), Ok(sent)) if tree.id() == snapshot.id() => (tree, sent),
            (tree, sent) => panic!("box: {:?}\ncaller: {sent:?}", tree.map(|tree| tree.id())),
        }
    }

    fn sync(&self) -> (Tree, Sent) {
        self.send(&self.scan())
    }

    /// What the box makes of a caller that says `bytes`.
    fn hear(&self, bytes: &[u8]) -> anyhow::Result<Tree> {
        self.store.receive(&"shop".parse().unwrap(), Script::new(bytes))
    }

    fn copy(&self, tree: &Tree) -> Repo {
        let workspace = self.empty_folder();
        tree.copy_to(&workspace).unwrap();
        Repo(workspace)
    }

    /// The workspace that a job would get from `repo` now.
    fn job_of(&self, repo: &Repo) -> Repo {
        self.copy(&self.send(&self.try_scan(repo).unwrap()).0)
    }

    fn job(&self) -> Repo {
        self.job_of(&self.repo)
    }

    /// The upper folder of `tree`, then its lowers.
    fn stage(&self, tree: &Tree, layers: &[PathBuf]) -> Vec<PathBuf> {
        let upper = self.empty_folder();
        let lowers = tree.stage(&upper, layers).unwrap().lowers;
        [vec![upper], lowers].concat()
    }
}

struct Repo(PathBuf);

impl Repo {
    /// The trimmed stdout of a script that must succeed.
    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("GIT_CONFIG_NOSYSTEM", "1");
        for role in ["AUTHOR", "COMMITTER"] {
            shell
                .env(format!("GIT_{role}_NAME"), "A")
                .env(format!("GIT_{role}_EMAIL"), "a@example.com");
        }
        let output = shell.args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
    }

    fn commit(&self, script: &str) {
        self.sh(&format!(
            "{script}\ngit add -A; git -c maintenance.auto=false commit -q --allow-empty -m commit"
        ));
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.join(path)).unwrap().trim_end().to_owned()
    }

    fn files(&self) -> Files {
        overlay(std::slice::from_ref(&self.0))
    }

    fn names(&self) -> String {
        names(&self.files())
    }
}

fn names(files: &Files) -> String {
    files.keys().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// What an overlay of `folders`, topmost first, shows outside `.git`. An empty folder counts as a file.
fn overlay(folders: &[PathBuf]) -> Files {
    let mut found: BTreeMap<_, Vec<PathBuf>> = BTreeMap::new();
    for entry in folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap()).map(Result::unwrap)
    {
        found.entry(entry.file_name()).or_default().push(entry.path());
    }
    found.remove(std::ffi::OsStr::new(".git"));
    let mut files = Files::new();
    for (name, stack) in found {
        let top = stack[0].symlink_metadata().unwrap();
        let file = if top.is_dir() {
            let merged: Vec<_> =
                stack.into_iter().take_while(|path| path.is_dir() && !path.is_symlink()).collect();
            let inside = overlay(&merged);
            let empty = inside.is_empty().then(|| (Mode::Folder, Vec::new()));
            files
                .extend(inside.into_iter().map(|(path, file)| (Path::new(&name).join(path), file)));
            empty
        } else if top.is_symlink() {
            Some((Mode::Symlink, fs::read_link(&stack[0]).unwrap().into_os_string().into_vec()))
        } else if top.file_type().is_char_device() {
            None
        } else {
            let mode =
                if top.permissions().mode() & 0o100 == 0 { Mode::File } else { Mode::Executable };
            Some((mode, fs::read(&stack[0]).unwrap()))
        };
        files.extend(file.map(|file| (name.into(), file)));
    }
    files
}

/// A peer that says fixed bytes, whatever it hears.
struct Script<'a> {
    says: &'a [u8],
    heard: Vec<u8>,
}

impl<'a> Script<'a> {
    fn new(says: &'a [u8]) -> Self {
        Self { says, heard: Vec::new() }
    }
}

impl Read for Script<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.says.read(buffer)
    }
}

impl Write for Script<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.heard.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `messages` as they are on the wire.
fn said(messages: impl IntoIterator<Item: Serialize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut wire = Wire::new(&mut bytes);
    messages.into_iter().for_each(|message| wire.send(&message).unwrap());
    wire.flush().unwrap();
    bytes
}

/// One compressed block, of any size.
fn block(bytes: &[u8]) -> Vec<u8> {
    let block = zstd::bulk::compress(bytes, 1).unwrap();
    [&(block.len() as u32).to_le_bytes(), &block[..]].concat()
}

/// `plain` as a block with bits flipped, after it is compressed or before.
fn mangled(plain: &[u8], flips: &[(usize, u8)], compressed: bool) -> Vec<u8> {
    let flip = |mut bytes: Vec<u8>| {
        let length = bytes.len();
        flips.iter().for_each(|(at, bits)| bytes[at % length] ^= bits);
        bytes
    };
    if compressed { flip(block(plain)) } else { block(&flip(plain.to_vec())) }
}

/// Bytes that do not compress.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Waits until the stat cache may trust what was just written.
fn settle() {
    std::thread::sleep(Duration::from_millis(120));
}

#[track_caller]
fn assert_fails<T>(result: anyhow::Result<T>, words: &str) {
    let error = format!("{:#}", result.err().expect("it should fail"));
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}
