//! File primitives. Errors keep their kind and name their path, and every change passes [`fault`].
#![allow(clippy::disallowed_methods)]

pub mod digest;
mod fault;
pub mod fingerprint;
pub mod lock;
pub mod paths;

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Mutex;

use nix::sys::stat::{Mode, UtimensatFlags, umask, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::AccessFlags;

/// Readable by a server that runs under another uid.
pub const PUBLIC_FILE: u32 = 0o644;
/// For files whose only content is their lock or their time, which every user must be able to set.
pub const SHARED_FILE: u32 = 0o666;

/// Adds "cannot `verb` `path`" to an I/O error.
pub trait At<T> {
    fn at(self, verb: &str, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, verb: &str, path: &Path) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display()))
        })
    }
}

/// Turns "there is no such file" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn is_read_only(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied)
}

/// Opens a regular file for reading. Anything else is refused, a pipe before it can block.
pub fn open(path: &Path) -> io::Result<File> {
    let file =
        OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).at("open", path)?;
    if !file.metadata().at("stat", path)?.is_file() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")).at("read", path);
    }
    Ok(file)
}

/// Reads a whole file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    open(path)?.take(limit.saturating_add(1)).read_to_end(&mut bytes).at("read", path)?;
    if bytes.len() as u64 > limit {
        let reason = format!("it is over the limit of {}", crate::text::bytes(limit));
        return Err(io::Error::new(ErrorKind::FileTooLarge, reason)).at("read", path);
    }
    Ok(bytes)
}

/// The sorted names in a folder; none if it does not exist.
pub fn list(folder: &Path) -> io::Result<Vec<OsString>> {
    let Some(entries) = optional(fs::read_dir(folder)).at("list", folder)? else { return Ok(Vec::new()) };
    let mut names =
        entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>().at("list", folder)?;
    names.sort_unstable();
    Ok(names)
}

/// Runs `create` with no umask, so that a new entry has its mode from its first instant. With a
/// `chmod` afterwards, another user could meet it in between and be refused.
fn unmasked<T>(create: impl FnOnce() -> T) -> T {
    static UMASK: Mutex<()> = Mutex::new(());
    let _alone = UMASK.lock();
    let before = umask(Mode::empty());
    let result = create();
    umask(before);
    result
}

/// Creates a folder and its missing parents, all with `mode`.
pub fn create_dirs(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fault::step("mkdir", path)?;
    unmasked(|| DirBuilder::new().recursive(true).mode(mode).create(path)).at("create the folder", path)
}

/// The mode for folders below `root`: everyone may read them, and whoever may write `root` may write them.
pub fn folder_mode(root: &Path) -> u32 {
    0o755 | fs::metadata(root).map_or(0, |metadata| metadata.permissions().mode() & 0o022)
}

/// Creates a file that must not exist yet.
pub fn create_new(path: &Path, mode: u32) -> io::Result<File> {
    fault::step("create", path)?;
    unmasked(|| OpenOptions::new().read(true).write(true).create_new(true).mode(mode).open(path))
        .at("create", path)
}

/// Opens a file that all users share, creating it and its folder if need be.
pub fn open_shared(path: &Path, folder_mode: u32) -> io::Result<File> {
    // No O_CREAT on an existing file: in a sticky folder, Linux refuses that to all but its owner.
    let existing = || OpenOptions::new().read(true).write(true).open(path).at("open", path);
    if let Some(file) = optional(existing())? {
        return Ok(file);
    }
    create_dirs(paths::parent(path), folder_mode)?;
    match create_new(path, SHARED_FILE) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => existing(),
        other => other,
    }
}

pub fn write_all(mut file: &File, path: &Path, bytes: &[u8]) -> io::Result<()> {
    fault::step("write", path)?;
    file.write_all(bytes).at("write", path)
}

/// Writes a new file and syncs it.
pub fn write_new(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    write_all(&create_new(path, mode)?, path, bytes)?;
    sync(path)
}

/// Copies to a new file and syncs it.
pub fn copy_new(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = open(from)?;
    let mut target = create_new(to, PUBLIC_FILE)?;
    fault::step("write", to)?;
    io::copy(&mut source, &mut target).at("write", to)?;
    sync(to)
}

/// Syncs a file or a folder to disk.
pub fn sync(path: &Path) -> io::Result<()> {
    fault::step("sync", path)?;
    match File::open(path).and_then(|file| file.sync_all()) {
        Err(error) if cannot_sync(&error) => Ok(()),
        other => other.at("sync", path),
    }
}

/// Does `work` while a large file goes to disk, which leaves a later [`sync`] nothing to wait for.
pub fn while_syncing<T, E: From<io::Error>>(
    path: &Path,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    std::thread::scope(|scope| {
        let syncing =
            std::thread::Builder::new().spawn_scoped(scope, || open(path)?.sync_data().at("sync", path));
        let value = work()?;
        // The kernel reports a failed write-back only once, so it must not be dropped here.
        match syncing.ok().and_then(|thread| thread.join().ok()) {
            Some(Err(error)) if !cannot_sync(&error) => Err(error.into()),
            _ => Ok(value),
        }
    })
}

/// Some network and FUSE file systems cannot sync, a folder least of all.
fn cannot_sync(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fault::step("rename", to)?;
    fs::rename(from, to).at("move into place", to)
}

/// Renames, and makes the new name survive a power cut.
pub fn commit(from: &Path, to: &Path) -> io::Result<()> {
    rename(from, to)?;
    sync(paths::parent(to))
}

pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    fault::step("link", link)?;
    std::os::unix::fs::symlink(target, link).at("create the link", link)
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fault::step("chmod", path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).at("set the mode of", path)
}

/// Sets a file's time to now, which needs only write permission.
pub fn touch(path: &Path) -> io::Result<()> {
    fault::step("touch", path)?;
    let now = TimeSpec::UTIME_NOW;
    utimensat(nix::fcntl::AT_FDCWD, path, &now, &now, UtimensatFlags::NoFollowSymlink).at("touch", path)
}

/// Removes a file, a link or a whole folder, never following links. It is no error if it is gone already.
pub fn remove(path: &Path) -> io::Result<()> {
    let Some(metadata) = optional(fs::symlink_metadata(path)).at("stat", path)? else { return Ok(()) };
    fault::step("remove", path)?;
    let result = if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    optional(result).map(drop).at("remove", path)
}

/// Removes a folder if it is empty.
pub fn remove_if_empty(path: &Path) {
    let _ = fs::remove_dir(path);
}

/// Checks, without writing, that entries could be created in `folder` or on the way to it.
pub fn check_writable(folder: &Path) -> io::Result<()> {
    let existing = paths::nearest_existing(folder);
    if !existing.is_dir() {
        return Err(io::Error::from(ErrorKind::NotADirectory)).at("write in", existing);
    }
    nix::unistd::access(existing, AccessFlags::W_OK | AccessFlags::X_OK).at("write in", existing)
}

/// The bytes that an unprivileged user may still write where `path` lies, if the file system tells.
pub fn free_space(path: &Path) -> Option<u64> {
    let status = nix::sys::statvfs::statvfs(paths::nearest_existing(path)).ok()?;
    (status.blocks() > 0).then(|| status.blocks_available().saturating_mul(status.fragment_size()))
}

/// Sixteen random hexadecimal digits.
pub fn random_id() -> io::Result<String> {
    let number =
        getrandom::u64().map_err(|error| io::Error::other(format!("cannot get random bytes: {error}")))?;
    Ok(format!("{number:016x}"))
}

/// How long ago an entry was last modified; zero if that lies in the future.
pub fn age(path: &Path) -> Option<std::time::Duration> {
    Some(fs::symlink_metadata(path).ok()?.modified().ok()?.elapsed().unwrap_or_default())
}
