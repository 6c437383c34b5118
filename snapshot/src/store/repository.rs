//! A project's git objects on the box, and the `.git` that a job gets from them.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use testbed_protocol::limits::MIB;

use super::checkout::Checkout;
use crate::folders::children;
use crate::git::{Git, ObjectFormat, Oid};
use crate::message::{History, Target};
use crate::node::Tally;
use crate::wire::Wire;

/// Every new commit adds a pack, and each slows git a little.
const PACKS: usize = 24;

/// A bare repository with packs and no refs. Nothing is ever pruned from it.
pub struct Repository(PathBuf);

/// How a job's `.git` gets the packs.
#[derive(Clone, Copy)]
pub enum Packs {
    /// Under an overlay, which keeps the job from writing to them.
    Linked,
    Copied,
}

impl Repository {
    pub fn of(project: &Path, format: ObjectFormat) -> Self {
        Self(project.join(format!("git-{}", format.name())))
    }

    pub fn create(&self, format: ObjectFormat, scratch: &super::Scratch) -> Result<()> {
        if self.0.exists() {
            return Ok(());
        }
        scratch.build(&self.0, |folder| {
            fs::create_dir_all(folder.join("objects/pack"))?;
            fs::create_dir(folder.join("refs"))?;
            fs::write(folder.join("HEAD"), "ref: refs/heads/none\n")?;
            Ok(fs::write(folder.join("config"), config(format, "protectNTFS = false"))?)
        })
    }

    pub fn git(&self) -> Git {
        Git::bare(&self.0)
    }

    /// Stores the pack that `wire` brings in pieces, if there is one.
    pub fn receive(&self, wire: &mut Wire<impl Read>) -> Result<()> {
        let mut piece = wire.receive_piece(MIB)?;
        if piece.is_empty() {
            return Ok(());
        }
        let mut git = self.git().args(["index-pack", "--stdin", "--fix-thin"]).spawn()?;
        let mut stdin = git.stdin();
        let mut tally = Tally::default();
        let mut written = Ok(());
        while !piece.is_empty() && written.is_ok() {
            tally.add(Tally { files: 0, bytes: piece.len() as u64 })?;
            written = stdin.write_all(&piece);
            piece = wire.receive_piece(MIB)?;
        }
        drop(stdin);
        // Git's own words say more than a broken pipe.
        git.output()?;
        Ok(written?)
    }

    /// The packs that are whole, without their extension.
    fn packs(&self) -> Result<Vec<PathBuf>> {
        let files = children(&self.0.join("objects/pack")).unwrap_or_default().into_iter();
        let indexed = files.filter(|file| file.extension().is_some_and(|ending| ending == "idx"));
        Ok(indexed.map(|file| file.with_extension("")).collect())
    }

    /// Merges the small packs when there are many.
    pub fn repack(&self) -> Result<()> {
        if self.packs()?.len() > PACKS {
            let merge = [
                "repack",
                "-d",
                "-q",
                "-n",
                "--geometric=2",
                "--window=0",
                "--no-write-bitmap-index",
            ];
            self.git().args(merge).output()?;
        }
        Ok(())
    }

    /// Writes a whole `.git` into the root of `checkout`.
    pub fn write_dot_git(
        &self,
        checkout: &Checkout,
        history: &History,
        index: &[u8],
        packs: Packs,
    ) -> Result<()> {
        let write =
            |name: &[u8], bytes: &[u8]| checkout.write_bytes(&[b".git/", name].concat(), bytes);
        for folder in ["objects/pack", "objects/info", "refs/heads", "refs/tags", "hooks", "info"] {
            checkout.make_folder(format!(".git/{folder}").as_bytes())?;
        }
        // An overlay gives files other inodes and ctimes than the index could know.
        let settings = "checkStat = minimal\n\ttrustctime = false\n\tlogAllRefUpdates = true\n\
                        [gc]\n\tauto = 0\n[maintenance]\n\tauto = false";
        write(b"config", config(history.format, settings).as_bytes())?;
        write(b"index", index)?;
        if !history.commits.shallow.is_empty() {
            write(b"shallow", Oid::lines("", &history.commits.shallow).as_bytes())?;
        }
        for reference in &history.refs {
            let target = match &reference.target {
                Target::Object(oid) => format!("{oid}\n").into_bytes(),
                Target::Ref(name) => [b"ref: ", name.as_bytes(), b"\n"].concat(),
            };
            write(reference.name.as_bytes(), &target)?;
        }
        let into = checkout.root.join(".git/objects/pack");
        for from in self
            .packs()?
            .iter()
            .flat_map(|pack| ["pack", "idx"].map(|ending| pack.with_extension(ending)))
        {
            let to = into.join(from.file_name().unwrap_or_default());
            match packs {
                Packs::Linked => fs::hard_link(&from, &to)?,
                Packs::Copied => drop(reflink_copy::reflink_or_copy(&from, &to)?),
            }
            fs::set_permissions(&to, std::os::unix::fs::PermissionsExt::from_mode(0o444))?;
        }
        Ok(())
    }
}

/// Refuses refs that would be written over other parts of a `.git`.
pub fn check_refs(history: &History) -> Result<()> {
    for name in history.refs.iter().map(|reference| &reference.name) {
        ensure!(
            name.as_bytes() == b"HEAD" || name.is_under(b"refs"),
            "{name} is not the name of a ref"
        );
    }
    Ok(())
}

fn config(format: ObjectFormat, core: &str) -> String {
    match format {
        ObjectFormat::Sha1 => format!("[core]\n\trepositoryformatversion = 0\n\t{core}\n"),
        ObjectFormat::Sha256 => {
            format!(
                "[extensions]\n\tobjectFormat = sha256\n[core]\n\trepositoryformatversion = 1\n\t{core}\n"
            )
        }
    }
}
