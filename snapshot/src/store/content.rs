//! Bytes by their hash. The hash is always computed here, never taken from the sender.
//!
//! What one turn of a sync brings goes into one segment file, which ends with its table of contents.
//! A file per object would double the time of a first sync and the inodes that a project takes.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use blake3::Hash;
use tempfile::NamedTempFile;

use super::{Scratch, lock};
use crate::folders::children;
use crate::wire::pump;

/// Objects this large start on a block, so that the kernel can copy them by reflink.
const LARGE: u64 = 64 << 10;
const BLOCK: u64 = 4096;

/// Each object's hash, offset and size.
type Table = Vec<(Hash, u64, u64)>;

#[derive(Clone, Copy)]
struct Place {
    segment: u64,
    offset: u64,
    size: u64,
}

pub struct Content {
    folder: PathBuf,
    scratch: Scratch,
    places: Mutex<HashMap<Hash, Place>>,
    next_segment: AtomicU64,
}

impl Content {
    pub fn open(folder: PathBuf, scratch: Scratch) -> Result<Self> {
        fs::create_dir_all(&folder)?;
        let content = Self { folder, scratch, places: Mutex::default(), next_segment: 0.into() };
        for segment in content.segments()? {
            content.next_segment.fetch_max(segment + 1, Ordering::Relaxed);
            match read_table(&content.path(segment)) {
                Ok(table) => content.index(segment, table),
                Err(error) => tracing::warn!(segment, "ignoring a damaged segment: {error:#}"),
            }
        }
        Ok(content)
    }

    fn path(&self, segment: u64) -> PathBuf {
        self.folder.join(segment.to_string())
    }

    fn segments(&self) -> Result<Vec<u64>> {
        let number = |path: PathBuf| path.file_name()?.to_str()?.parse().ok();
        Ok(children(&self.folder)?.into_iter().filter_map(number).collect())
    }

    fn index(&self, segment: u64, table: Table) {
        let mut places = lock(&self.places);
        for (hash, offset, size) in table {
            places.entry(hash).or_insert(Place { segment, offset, size });
        }
    }

    pub fn segments_made(&self) -> u64 {
        self.next_segment.load(Ordering::Relaxed)
    }

    pub fn size(&self, hash: &Hash) -> Option<u64> {
        lock(&self.places).get(hash).map(|place| place.size)
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { content: self, open: None }
    }

    /// Stores the objects that `fill` adds. If it fails the whole ones are still kept, so a sync that
    /// was cut goes on where it stopped.
    pub fn add<T>(&self, fill: impl FnOnce(&mut Segment) -> Result<T>) -> Result<T> {
        let mut segment =
            Segment { scratch: &self.scratch, file: None, length: 0, table: Vec::new() };
        let filled = fill(&mut segment);
        if let Some(mut file) = segment.file.filter(|_| !segment.table.is_empty()) {
            let table = postcard::to_stdvec(&segment.table)?;
            file.write_all(&table)?;
            file.write_all(&(table.len() as u64).to_le_bytes())?;
            let number = self.next_segment.fetch_add(1, Ordering::Relaxed);
            file.into_inner().map_err(|error| error.into_error())?.persist(self.path(number))?;
            self.index(number, segment.table);
        }
        filled
    }

    /// Stores those of `objects` that are new.
    pub fn add_small(&self, objects: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        self.add(|segment| {
            for object in objects {
                let bytes = object.as_ref();
                if self.size(&blake3::hash(bytes)).is_none() {
                    segment.add(bytes, bytes.len() as u64)?;
                }
            }
            Ok(())
        })
    }

    /// Removes the segments that hold nothing in `live`, and says whether there were any.
    pub fn retain(&self, live: impl Iterator<Item = Hash>) -> Result<bool> {
        let mut places = lock(&self.places);
        let kept: HashSet<_> = live.filter_map(|hash| Some(places.get(&hash)?.segment)).collect();
        places.retain(|_, place| kept.contains(&place.segment));
        drop(places);
        let mut dead = self.segments()?;
        dead.retain(|segment| !kept.contains(segment));
        dead.iter().try_for_each(|&segment| fs::remove_file(self.path(segment)))?;
        Ok(!dead.is_empty())
    }
}

fn read_table(path: &Path) -> Result<Table> {
    let mut file = File::open(path)?;
    let end = file.seek(SeekFrom::End(-8))?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= end, "its table is longer than the file");
    let mut table = vec![0; length as usize];
    file.read_exact_at(&mut table, end - length)?;
    Ok(postcard::from_bytes(&table)?)
}

pub struct Segment<'a> {
    scratch: &'a Scratch,
    file: Option<BufWriter<NamedTempFile>>,
    length: u64,
    table: Table,
}

impl Segment<'_> {
    /// Takes exactly `size` bytes. After an error, no more may be added.
    pub fn add(&mut self, from: impl Read, size: u64) -> Result<Hash> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none
                .insert(BufWriter::with_capacity(1 << 18, NamedTempFile::new_in(&self.scratch.0)?)),
        };
        let offset = if size >= LARGE { self.length.next_multiple_of(BLOCK) } else { self.length };
        file.write_all(&[0; BLOCK as usize][..(offset - self.length) as usize])?;
        let hash = pump(from, size, |piece| file.write_all(piece))?;
        self.length = offset + size;
        self.table.push((hash, offset, size));
        Ok(hash)
    }
}

/// Keeps the last segment open, since neighbours in a tree mostly share one.
pub struct Reader<'a> {
    content: &'a Content,
    open: Option<(u64, File)>,
}

impl Reader<'_> {
    fn find(&mut self, hash: &Hash) -> Result<(&File, Place)> {
        let place = lock(&self.content.places).get(hash).copied();
        let place = place.with_context(|| format!("the store has lost {hash}"))?;
        let open = match self.open.take() {
            Some(open) if open.0 == place.segment => open,
            _ => (place.segment, File::open(self.content.path(place.segment))?),
        };
        Ok((&self.open.insert(open).1, place))
    }

    pub fn read(&mut self, hash: &Hash) -> Result<Vec<u8>> {
        let (file, place) = self.find(hash)?;
        let mut bytes = vec![0; place.size as usize];
        file.read_exact_at(&mut bytes, place.offset)?;
        Ok(bytes)
    }

    pub fn copy(&mut self, hash: &Hash, size: u64, to: &mut File) -> Result<()> {
        if size < LARGE {
            return Ok(to.write_all(&self.read(hash)?)?);
        }
        let (mut file, place) = self.find(hash)?;
        file.seek(SeekFrom::Start(place.offset))?;
        ensure!(io::copy(&mut file.take(size), to)? == size, "the store has lost part of {hash}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn open(folder: &TempDir) -> Content {
        Content::open(folder.path().join("content"), Scratch(folder.path().into())).unwrap()
    }

    fn read(content: &Content, object: &[u8]) -> Option<Vec<u8>> {
        content.reader().read(&blake3::hash(object)).ok()
    }

    #[test]
    fn objects_outlast_restarts_and_large_ones_start_on_a_block() {
        let folder = TempDir::new().unwrap();
        let objects = [vec![1; 3], vec![2; 5], vec![3; LARGE as usize], vec![4; 7], vec![5; 9]];
        open(&folder).add_small(&objects[..4]).unwrap();
        open(&folder).add_small(&objects).unwrap();
        let content = open(&folder);
        let (mut reader, mut places) = (content.reader(), Vec::new());
        for object in objects {
            let (hash, mut copy) = (blake3::hash(&object), NamedTempFile::new_in(&folder).unwrap());
            reader.copy(&hash, object.len() as u64, copy.as_file_mut()).unwrap();
            assert!(fs::read(copy).unwrap() == object);
            let (_, place) = reader.find(&hash).unwrap();
            places.push((place.segment, place.offset));
        }
        assert_eq!(places, [(0, 0), (0, 3), (0, BLOCK), (0, BLOCK + LARGE), (1, 0)]);
    }

    #[test]
    fn a_sync_that_is_cut_keeps_its_whole_objects() {
        let folder = TempDir::new().unwrap();
        let cut = open(&folder).add(|segment| {
            segment.add(&b"whole"[..], 5)?;
            segment.add(&b"cut"[..], 5)
        });
        assert!(cut.is_err());
        assert_eq!(read(&open(&folder), b"whole").unwrap(), b"whole");
    }

    #[test]
    fn damaged_and_dead_segments_go_and_the_rest_stays() {
        let folder = TempDir::new().unwrap();
        for object in ["damaged", "dead", "live"] {
            open(&folder).add_small([object]).unwrap();
        }
        fs::write(folder.path().join("content/0"), [0xff; 20]).unwrap();
        let content = open(&folder);
        let held = || {
            ["damaged", "dead", "live"].map(|object| read(&content, object.as_bytes()).is_some())
        };
        assert_eq!(held(), [false, true, true]);
        let sweep = || content.retain([blake3::hash(b"live")].into_iter()).unwrap();
        assert_eq!([sweep(), sweep()], [true, false]);
        assert_eq!((held(), content.segments().unwrap()), ([false, false, true], vec![2]));
    }
}
