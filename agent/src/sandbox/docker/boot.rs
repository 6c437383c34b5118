//! The folder that lets this binary be the init of any image: it holds the binary with the loader and libraries
//! that it runs on now, and a user database that knows the job's user.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::{USER, VIEW};
use crate::sandbox::files::make_folder;
use crate::sandbox::{HOME, JOB_USER, process};

/// Where a container sees the folder.
pub const BOOT: &str = "/.testbed";

/// The user and group of a job in a container: never root, and able to write what the agent makes for it.
pub fn user() -> (u32, u32) {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if uid.is_root() { JOB_USER } else { (uid.as_raw(), gid.as_raw()) }
}

/// Fills `folder`, and returns the arguments that start the init from it.
pub fn install(folder: &Path) -> io::Result<Vec<String>> {
    make_folder(folder)?;
    let (uid, gid) = user();
    let passwd = format!(
        "root:x:0:0::/root:/bin/sh\n{USER}:x:{uid}:{gid}::{VIEW}/{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    );
    let group = format!("root:x:0:\ntty:x:5:\n{USER}:x:{gid}:\nnogroup:x:65534:\n");
    for (name, content) in [("passwd", passwd), ("group", group)] {
        replace(&folder.join(name), 0o644, |new| fs::write(new, content))?;
    }

    let mut argv = Vec::new();
    // SAFETY: takes no pointers. The answer is 0 in a static binary, which has no loader.
    let loader_address = unsafe { libc::getauxval(libc::AT_BASE) };
    for (address, library) in loaded_libraries() {
        let name = library.file_name().unwrap_or_default();
        replace(&folder.join(name), 0o755, |new| fs::copy(&library, new))?;
        if address == loader_address {
            argv = vec![format!("{BOOT}/{}", name.display()), "--library-path".into(), BOOT.into()];
        }
    }
    replace(&folder.join("init"), 0o755, |new| fs::copy("/proc/self/exe", new))?;
    argv.extend([format!("{BOOT}/init"), process::INIT.into()]);
    Ok(argv)
}

/// By a rename, because the containers of an earlier agent may still run from the old file.
fn replace<T>(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<()> {
    let new = path.with_file_name("new");
    write(&new)?;
    fs::set_permissions(&new, Permissions::from_mode(mode))?;
    fs::rename(&new, path)
}

/// Each library's address, and its path under the name that the loader looks for.
fn loaded_libraries() -> Vec<(u64, PathBuf)> {
    unsafe extern "C" fn note(
        library: *mut libc::dl_phdr_info,
        _size: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, whose name is a C string, and the vector given to it below.
        let (address, name, found) = unsafe {
            (
                (*library).dlpi_addr,
                CStr::from_ptr((*library).dlpi_name),
                &mut *found.cast::<Vec<(u64, PathBuf)>>(),
            )
        };
        found.push((address, OsStr::from_bytes(name.to_bytes()).into()));
        0
    }
    let mut found: Vec<(u64, PathBuf)> = Vec::new();
    // SAFETY: `found` outlives the call, and has the type that `note` expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    // The binary itself and the kernel's vDSO come without a path.
    found.retain(|(_, path)| path.is_absolute());
    found
}
