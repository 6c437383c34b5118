//! The view: one folder that a sandbox sees from its start, so that what the agent mounts there later appears inside.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use testbed_protocol::limits::MIB;

use super::files::{make_folder, remove_tree};

const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Makes `view` a mount of its own, whose later mounts reach every copy of it.
pub fn share(view: &Path) -> Result<()> {
    mount::mount("testbed", view, "tmpfs", PLAIN, c"mode=755,size=1m")?;
    Ok(mount::mount_change(view, MountPropagationFlags::SHARED)?)
}

/// Shows `upper` over `lowers`, the topmost first, at `target`.
pub fn overlay(lowers: &[PathBuf], upper: &Path, work: &Path, target: &Path) -> Result<()> {
    if lowers.is_empty() {
        return bind(upper, target);
    }
    make_folder(work)?;
    // Named by descriptor, paths need no escaping and always fit in the one page that options may take.
    let open =
        |path: &Path| File::open(path).with_context(|| format!("cannot open {}", path.display()));
    let name = |folder: &File| format!("/proc/self/fd/{}", folder.as_raw_fd());
    let lowers = lowers.iter().map(|lower| open(lower)).collect::<Result<Vec<_>>>()?;
    let (upper, work) = (open(upper)?, open(work)?);
    // `volatile`: unmounting does not wait for the disk. No index or metacopy: an upper may become a lower.
    let options = CString::new(format!(
        "lowerdir={},upperdir={},workdir={},redirect_dir=on,index=off,metacopy=off,volatile",
        lowers.iter().map(name).collect::<Vec<_>>().join(":"),
        name(&upper),
        name(&work),
    ))?;
    Ok(mount::mount("testbed", target, "overlay", PLAIN, options.as_c_str())?)
}

/// The flags are set before the mount is attached: a later remount would not reach the sandbox's copy.
pub fn bind(source: &Path, target: &Path) -> Result<()> {
    let tree = mount::open_tree(
        CWD,
        source,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: MountPropagationFlags::PRIVATE.bits().into(),
        userns_fd: 0,
    };
    let (descriptor, size) = (tree.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: both pointers outlive the call, and `size` is that of the structure.
    if unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            descriptor,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size,
        )
    } != 0
    {
        return Err(io::Error::last_os_error().into());
    }
    Ok(mount::move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Detaches `target` and all below it, if it is a mount.
pub fn unmount(target: &Path) -> Result<()> {
    let device = |path: &Path| rustix::fs::stat(path).map(|status| status.st_dev).ok();
    match mount::unmount(target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        // One who may not mount hears this even where nothing is mounted.
        Err(Errno::PERM | Errno::ACCESS) if device(target) == device(&target.join("..")) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot unmount {}", target.display())),
    }
}

/// Tries every kind of mount in the folder `scratch`. Rights, the kernel and the file system all have a say.
pub async fn probe(scratch: &Path) -> Result<()> {
    let [view, files] = ["view", "files"].map(|name| scratch.join(name));
    make_folder(&view)?;
    unmount(&view)?;
    remove_tree(&files).await?;
    share(&view)?;
    let tried = try_mounts(&view, &files);
    unmount(&view)?;
    // A full disk must not pass for a lack of rights.
    let room = rustix::fs::statvfs(scratch)?;
    let full = room.f_bavail * room.f_frsize < 16 * MIB || (room.f_files > 0 && room.f_favail < 16);
    if full { Ok(()) } else { tried }
}

fn try_mounts(view: &Path, files: &Path) -> Result<()> {
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| files.join(name));
    let [bound, merged] = ["bound", "merged"].map(|name| view.join(name));
    [files, &lower, &upper, &bound, &merged].into_iter().try_for_each(make_folder)?;
    bind(&lower, &bound)?;
    overlay(&[lower], &upper, &work, &merged)?;
    // On some file systems an overlay mounts, but read-only.
    Ok(make_folder(&merged.join("written"))?)
}
