//! The worktree that both sides run: a clone of one commit, so the original is never edited.

use std::cell::Cell;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, command};

pub struct Repo {
    pub root: PathBuf,
    pub dependencies: bool,
    /// Tracked text files. The first is the one that each run edits.
    sources: Vec<String>,
    edits: Cell<u32>,
}

/// A shell script, and what it must print first if it ran after the edit.
pub struct Edit {
    pub script: String,
    pub mark: String,
}

impl Repo {
    pub fn new(
        folder: &Path,
        source: Option<&Path>,
        files: u32,
        dependencies: bool,
    ) -> Result<Self> {
        let generated = folder.join("generated");
        if source.is_none() {
            generate(&generated, files)?;
        }
        let root = folder.join("worktree");
        let url = format!("file://{}", source.unwrap_or(&generated).display());
        git(folder, &["clone", "--quiet", "--depth=1", &url]).arg(&root).run()?;
        git(&root, &["checkout", "--quiet", "-B", "main"]).run()?;
        let kinds = ["ls-files", "-z", "*.ts", "*.js", "*.rs", "*.py", "*.go", "*.c", "*.md"];
        let sources = git(&root, &kinds).read()?;
        let is_plain =
            |path: &&str| root.join(path).symlink_metadata().is_ok_and(|file| file.is_file());
        let mut sources: Vec<_> = sources.split('\0').filter(is_plain).map(str::to_owned).collect();
        let middle = sources.len() / 2;
        sources.rotate_left(middle);
        let repo = Self { root, dependencies, sources, edits: 0.into() };
        repo.name_project("bench")?;
        Ok(repo)
    }

    pub fn git(&self, args: &[&str]) -> Command {
        git(&self.root, args)
    }

    pub fn file_count(&self) -> Result<usize> {
        Ok(self.git(&["ls-files"]).read()?.lines().count())
    }

    /// Neither side runs the project's lifecycle scripts.
    pub fn name_project(&self, name: &str) -> Result<()> {
        let enabled = self.dependencies;
        let config = format!(
            "project = {name:?}\n[setup]\nenabled = {enabled}\nlifecycle_scripts = false\n"
        );
        Ok(fs::write(self.root.join("testbed.toml"), config)?)
    }

    pub fn edit(&self) -> Result<Edit> {
        self.edit_in(&self.root)
    }

    /// Adds a line to one file. The script prints that line, and then the time.
    pub fn edit_in(&self, worktree: &Path) -> Result<Edit> {
        let file = self.sources.first().context("the repository has no source file to edit")?;
        let mark = self.append(&worktree.join(file), "//")?;
        let script = format!("tail -n1 {} && exec date +%s.%N", shlex::try_quote(file)?);
        Ok(Edit { script, mark })
    }

    /// Adds a comment that no file has held before, and returns it.
    pub fn append(&self, file: &Path, comment: &str) -> Result<String> {
        let mark = format!("{comment} edit {}", self.edits.replace(self.edits.get() + 1));
        File::options().append(true).open(file)?.write_all(format!("\n{mark}\n").as_bytes())?;
        Ok(mark)
    }

    /// Checks out a new branch from `main`, with one commit that changes a source file in fifty.
    pub fn switch_branch(&self) -> Result<()> {
        let name = format!("branch-{}", self.edits.get());
        self.git(&["checkout", "--quiet", "--force", "-b", &name, "main"]).run()?;
        for file in self.sources.iter().step_by(50) {
            self.append(&self.root.join(file), "//")?;
        }
        self.git(&["commit", "--quiet", "--all", "--message", &name]).run()
    }
}

fn git(folder: &Path, args: &[&str]) -> Command {
    let settings =
        ["user.name=bench", "user.email=bench@example.invalid", "maintenance.auto=false"];
    let mut git = command("git", &settings.map(|setting| ["-c", setting]).concat());
    git.args(args).current_dir(folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
    git
}

/// Packages of ten folders of ten files, each of about 1.5 KB that compress as source does.
fn generate(root: &Path, files: u32) -> Result<()> {
    for number in 0..files {
        let folder =
            root.join(format!("packages/package-{}/src/part-{}", number / 100, number / 10 % 10));
        fs::create_dir_all(&folder)?;
        let mut text = String::new();
        for word in blake3::hash(&number.to_le_bytes()).to_hex().as_bytes().windows(6).step_by(3) {
            let word = str::from_utf8(word)?;
            writeln!(
                text,
                "export function check_{word}(value: number) {{\n  return value > 0x{word};\n}}"
            )?;
        }
        fs::write(folder.join(format!("module-{number}.ts")), text)?;
    }
    git(root, &["init", "--quiet", "--initial-branch=main"]).run()?;
    git(root, &["add", "--all"]).run()?;
    git(root, &["commit", "--quiet", "--message=Generate"]).run()
}
