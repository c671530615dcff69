//! Finds the TensorRT library that a server started here would load.
//!
//! The loader's search is repeated by hand on every run. It costs a few `stat` calls, while asking
//! the loader would mean mapping hundreds of megabytes.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{Runtime, Version, probe};
use crate::cache::Memos;
use crate::error::{Result, bail, error};
use crate::fsx::{self, paths};

#[derive(Clone, Debug)]
pub struct Library {
    pub path: PathBuf,
    pub version: Version,
}

pub(super) fn identify(runtime: Runtime, named: Option<&Path>, memos: &Memos) -> Result<Library> {
    let (stem, majors, package) = match runtime {
        Runtime::Tensorrt => ("libnvinfer", 8..=14, "tensorrt_libs"),
        Runtime::TensorrtRtx => ("libtensorrt_rtx", 1..=3, "tensorrt_rtx_libs"),
    };
    let sonames: Vec<String> = majors.rev().map(|major| format!("{stem}.so.{major}")).collect();
    let found = match named {
        Some(folder) if folder.is_dir() => first_in([folder.to_owned()], &sonames),
        Some(file) => Some(file.to_owned()),
        None => find_loadable(&sonames).or_else(|| in_polygraphys_environment(package, &sonames)),
    };
    let Some(path) = found else {
        let place = named.map_or("the loader's path or in Polygraphy's environment".into(), |path| {
            path.display().to_string()
        });
        bail!(
            Other,
            "cannot find {runtime}: no {stem}.so.<major> in {place}; run in the server's image, name the library with \
             --tensorrt-lib, or state a version for lookups with --tensorrt-version"
        );
    };
    let (version, _) = memos.of_file("library-1", &path, |_| {
        probe::ask(["probe-library".as_ref(), path.as_os_str()]).map_err(|problem| {
            error!(Other, "cannot ask {} for its version: {problem}; check the installation", path.display())
        })
    })?;
    let library = Library { path, version };
    if (runtime == Runtime::Tensorrt) != (library.version.major >= 8) {
        let Library { path, version } = library;
        bail!(
            Other,
            "{} is version {version}, which is not a supported {runtime}; check --runtime and --tensorrt-lib",
            path.display()
        );
    }
    Ok(library)
}

fn first_in(folders: impl IntoIterator<Item = PathBuf>, sonames: &[String]) -> Option<PathBuf> {
    let in_folder =
        |folder: PathBuf| sonames.iter().map(|soname| folder.join(soname)).find(|path| path.is_file());
    folders.into_iter().find_map(in_folder).and_then(|path| std::path::absolute(path).ok())
}

/// As `ld.so` searches: `LD_LIBRARY_PATH`, its cache, then the system's folders. In each place, earlier names win.
pub(super) fn find_loadable(sonames: &[String]) -> Option<PathBuf> {
    let from_variable = || first_in(std::env::split_paths(&paths::from_env("LD_LIBRARY_PATH")?), sonames);
    let from_cache = || {
        let cache = fsx::read(Path::new("/etc/ld.so.cache"), 16 << 20).ok()?;
        sonames.iter().find_map(|soname| cached_path(&cache, soname).filter(|path| path.is_file()))
    };
    let from_system = || {
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        first_in([multiarch.as_str(), "/usr/lib64", "/usr/lib"].map(PathBuf::from), sonames)
    };
    from_variable().or_else(from_cache).or_else(from_system)
}

/// Looks a name up in glibc's `ld.so.cache`: a 48-byte header, then 24-byte entries whose strings
/// are offsets from the header.
fn cached_path(file: &[u8], soname: &str) -> Option<PathBuf> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    let cache = &file[file.windows(MAGIC.len()).position(|window| window == MAGIC)?..];
    let number = |at: usize| Some(u32::from_ne_bytes(*cache.get(at..)?.first_chunk()?) as usize);
    let string = |at: usize| cache.get(number(at)?..);
    (0..number(20)?.min(cache.len() / 24)).map(|index| 48 + 24 * index).find_map(|entry| {
        let is_64_bit = number(entry)? & 0xff00 != 0;
        let is_wanted = string(entry + 4)?.strip_prefix(soname.as_bytes())?.first() == Some(&0);
        let path = CStr::from_bytes_until_nul(string(entry + 8)?).ok()?;
        (is_64_bit && is_wanted).then(|| PathBuf::from(OsStr::from_bytes(path.to_bytes())))
    })
}

pub fn find_polygraphy() -> Option<PathBuf> {
    let environments =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(paths::from_env).map(|root| root.join("bin"));
    let user = paths::from_env("HOME").map(|home| home.join(".local/bin"));
    paths::find_program(
        "polygraphy",
        &environments.chain(user).chain(["/usr/local/bin".into()]).collect::<Vec<_>>(),
    )
}

fn in_polygraphys_environment(package: &str, sonames: &[String]) -> Option<PathBuf> {
    let program = find_polygraphy()?.canonicalize().ok()?;
    let lib = program.parent()?.parent()?.join("lib");
    let pythons = fsx::list(&lib).ok()?.into_iter().filter(|name| name.as_bytes().starts_with(b"python3"));
    let usual = pythons.flat_map(|python| {
        ["site-packages", "dist-packages"].map(|site| lib.join(&python).join(site).join(package))
    });
    first_in(usual, sonames).or_else(|| {
        // Behind a shim, or with packages spread over several prefixes, only Python knows.
        let script = format!(
            "import importlib.util as u; print(u.find_spec('{package}').submodule_search_locations[0])"
        );
        let output = Command::new(program.with_file_name("python3"))
            .args(["-c", &script])
            .stdin(Stdio::null())
            .output()
            .ok()?;
        output
            .status
            .success()
            .then(|| first_in([OsStr::from_bytes(output.stdout.trim_ascii()).into()], sonames))?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loaders_own_cache_is_read() {
        let cache = fsx::read(Path::new("/etc/ld.so.cache"), 16 << 20).unwrap();
        assert!(
            cached_path(&cache, "libc.so.6")
                .is_some_and(|path| path.is_file() && path.ends_with("libc.so.6"))
        );
        assert_eq!(cached_path(&cache, "libc.so."), None);
        assert_eq!(cached_path(&cache[..60], "libc.so.6"), None);
    }
}
