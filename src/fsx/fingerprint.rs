//! What `stat` can prove about a file being unchanged. A fingerprint saves work and is never a key.
//!
//! The hazard is the racy timestamp:
//!
//! 1. a file is written, and its ctime becomes T;
//! 2. we hash it and remember the digest under that ctime;
//! 3. it is written again at the same size within the same clock tick, so its ctime stays T.
//!
//! So a result is remembered only for a file that was already old when the work began, and whose
//! fingerprint was the same afterwards.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::At;

/// Longer than the clock tick of any file system.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// File systems that keep a real ctime and a device number that outlasts the mount:
/// ext2-4, XFS, Btrfs, tmpfs, ZFS, F2FS, bcachefs.
const LOCAL: [u32; 7] =
    [0xEF53, 0x5846_5342, 0x9123_683E, 0x0102_1994, 0x2FC1_2FC1, 0xF2F5_2010, 0xCA45_1A4E];
/// Those that keep a real ctime but get an arbitrary device number at each mount, so in each
/// container: overlay, NFS, CephFS, Lustre, GPFS, 9p (gVisor). The path stands in for the device.
const REMOUNTED: [u32; 6] = [0x794C_7630, 0x6969, 0x00C3_6400, 0x0BD0_0BD0, 0x4750_4653, 0x0102_1997];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    device: u64,
    inode: u64,
    mode: u32,
    pub size: u64,
    mtime: (i64, i64),
    ctime: (i64, i64),
}

impl From<&Metadata> for Fingerprint {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            mode: metadata.mode(),
            size: metadata.size(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl Fingerprint {
    pub fn of(file: &File, path: &Path) -> io::Result<Self> {
        Ok(Self::from(&file.metadata().at("stat", path)?))
    }

    /// Bytes to file a memo under, or `None` if this fingerprint could outlive a change to the file.
    pub fn memo_scope(&self, file: &File, path: &Path) -> Option<Vec<u8>> {
        let file_system = nix::sys::statfs::fstatfs(file).ok()?.filesystem_type().0 as u32;
        self.scope_on(file_system, path, SystemTime::now())
    }

    fn scope_on(&self, file_system: u32, path: &Path, now: SystemTime) -> Option<Vec<u8>> {
        let changed = UNIX_EPOCH.checked_add(Duration::from_secs(u64::try_from(self.ctime.0).ok()?))?
            + Duration::from_nanos(self.ctime.1.unsigned_abs());
        // Whole seconds betray a ctime that was stored or invented, as in squashfs under an overlay.
        if self.ctime.1 == 0 || now.duration_since(changed).ok()? < SETTLING_TIME {
            return None;
        }
        let Self { device, inode, mode, size, mtime, ctime } = self;
        let mut scope = format!("{inode} {mode} {size} {mtime:?} {ctime:?} ").into_bytes();
        if LOCAL.contains(&file_system) {
            scope.extend(device.to_string().bytes());
        } else if REMOUNTED.contains(&file_system) {
            scope.extend(path.as_os_str().as_bytes());
        } else {
            return None;
        }
        Some(scope)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: Fingerprint =
        Fingerprint { device: 1, inode: 2, mode: 3, size: 4, mtime: (5, 6), ctime: (1000, 7) };
    const FUSE: u32 = 0x6573_5546;

    fn scope(file: Fingerprint, file_system: u32, now: u64) -> Option<Vec<u8>> {
        file.scope_on(file_system, Path::new("/m.onnx"), UNIX_EPOCH + Duration::from_secs(now))
    }

    #[test]
    fn only_a_settled_file_with_a_real_ctime_is_trusted() {
        assert!(scope(FILE, LOCAL[0], 1003).is_some());
        assert_eq!(scope(FILE, LOCAL[0], 1001), None, "just written");
        assert_eq!(scope(FILE, LOCAL[0], 900), None, "from the future");
        assert_eq!(scope(FILE, FUSE, 5000), None);
        assert_eq!(scope(Fingerprint { ctime: (1000, 0), ..FILE }, LOCAL[0], 5000), None);
    }

    #[test]
    fn the_device_counts_except_where_each_mount_changes_it() {
        let moved = Fingerprint { device: 9, ..FILE };
        assert_ne!(scope(FILE, LOCAL[0], 5000), scope(moved, LOCAL[0], 5000));
        assert_eq!(scope(FILE, REMOUNTED[0], 5000), scope(moved, REMOUNTED[0], 5000));
    }
}
