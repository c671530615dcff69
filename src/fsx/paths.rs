//! Arithmetic on paths.

use std::ffi::OsStr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or(path.as_os_str())
}

/// `path` made absolute against `base`, with links left unresolved.
pub fn absolute(base: &Path, path: &Path) -> PathBuf {
    base.join(path).components().collect()
}

/// The path itself, or else its closest ancestor that exists.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."))
}

/// Where an absolute path really lies, or will lie once it is created.
pub fn resolved(path: &Path) -> PathBuf {
    let existing = nearest_existing(path);
    let mut real = existing.canonicalize().unwrap_or_else(|_| existing.to_owned());
    for component in path.strip_prefix(existing).iter().flat_map(|rest| rest.components()) {
        match component {
            Component::ParentDir => drop(real.pop()),
            other => real.push(other),
        }
    }
    real
}

/// The way from the folder `from` to `to`. Both must be resolved, since `..` does not undo a link.
pub fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    from.components().skip(shared).map(|_| Component::ParentDir).chain(to.components().skip(shared)).collect()
}

/// Whether two paths lead to one file.
pub fn same_file(a: &Path, b: &Path) -> bool {
    matches!((a.metadata(), b.metadata()), (Ok(a), Ok(b)) if (a.dev(), a.ino()) == (b.dev(), b.ino()))
}

/// The first executable called `name` on `PATH`, then in `usual_places`.
pub fn find_program(name: &str, usual_places: &[PathBuf]) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(usual_places.iter().cloned())
        .filter_map(|folder| std::path::absolute(folder.join(name)).ok())
        .find(|file| file.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0))
}

/// An environment variable that holds a path, unless it is unset or empty.
pub fn from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_paths_climb_to_the_shared_folder() {
        let way = relative(Path::new("/srv/repo/m/1"), Path::new("/srv/engines/a.plan"));
        assert_eq!(way, Path::new("../../../engines/a.plan"));
    }

    #[test]
    fn resolving_follows_links_in_the_part_that_exists() {
        let root = tempfile::tempdir().unwrap();
        let real = root.path().canonicalize().unwrap().join("real");
        crate::fsx::create_dirs(&real, 0o755).unwrap();
        crate::fsx::symlink(&real, &root.path().join("link")).unwrap();
        assert_eq!(resolved(&root.path().join("link/new/../x")), real.join("x"));
    }
}
