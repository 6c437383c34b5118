//! Which images the box has pulled, and when each was last used: Docker records neither.
//!
//! Each has a mark, an empty file with the image's name and the time of its last use. An image that came with the
//! box has none and is never given up, since the box may have no way to get it again.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use tokio::sync::Mutex;

use super::image::{PULL_TIMEOUT, is_image, with_tag};

#[derive(Clone)]
pub struct Pulled {
    folder: PathBuf,
    /// Held through a removal, so that a use comes either before it, and prevents it, or after it, and pulls again.
    removal: Arc<Mutex<()>>,
}

impl Pulled {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, removal: Arc::default() }
    }

    /// Comes before the pull, which Docker may finish without us.
    pub fn note_pull(&self, image: &str) {
        let Some(mark) = self.mark(image) else { return };
        if let Err(error) = fs::create_dir_all(&self.folder).and_then(|()| File::create(mark)) {
            tracing::warn!("the image {image} will never be evicted: {error}");
        }
    }

    /// Comes before Docker is asked for the image.
    pub async fn note_use(&self, image: &str) {
        if let Some(mark) = self.mark(image).filter(|mark| mark.exists()) {
            let _no_removal = self.removal.lock().await;
            File::open(mark).and_then(|mark| mark.set_modified(SystemTime::now())).ok();
        }
    }

    /// The mark and the last use of each image that no job has just asked for.
    pub fn idle(&self) -> impl Iterator<Item = (PathBuf, SystemTime)> {
        let marks = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        marks.filter_map(|mark| Some((mark.path(), idle_since(&mark.path())?)))
    }

    /// If the image of `mark` is still idle, hands its name to `remove`, which says whether it is gone.
    pub async fn give_up(
        &self,
        mark: &Path,
        remove: impl AsyncFnOnce(&str) -> Result<bool>,
    ) -> Result<bool> {
        let _no_use = self.removal.lock().await;
        let image = mark.file_name().unwrap_or_default().to_string_lossy().replace('+', "/");
        let gone = idle_since(mark).is_some() && remove(&image).await?;
        if gone {
            fs::remove_file(mark)?;
        }
        Ok(gone)
    }

    /// One path for all the ways in which clients spell an image.
    fn mark(&self, image: &str) -> Option<PathBuf> {
        let short = image.trim_start_matches("docker.io/").trim_start_matches("library/");
        is_image(short).then(|| self.folder.join(with_tag(short).replace('/', "+")))
    }
}

/// An image is in use for a while before any container shows it, and longest while it is being pulled.
fn idle_since(mark: &Path) -> Option<SystemTime> {
    let used = mark.metadata().ok()?.modified().ok()?;
    (used.elapsed().ok()? > PULL_TIMEOUT).then_some(used)
}
