//! One fixture for all tests: a folder with `m.onnx`, and commands that run in it.

pub mod http;
pub mod model;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub use model::Onnx;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const BINARY: &str = env!("CARGO_BIN_EXE_triton-provision");
pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
pub const L4: &str = "NVIDIA L4:8.9:58";
/// A hand-written config for [`Onnx::simple`].
pub const CONFIG: &str = "platform: \"tensorrt_plan\"\nmax_batch_size: 8\n\
    input { name: \"x\" data_type: TYPE_FP32 dims: [3] }\noutput { name: \"y\" data_type: TYPE_FP32 dims: [3] }\n";

pub static STANDINS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("standins");
    assert!(
        Command::new(format!("{PROJECT}/tests/standins/build.sh")).arg(&folder).status().unwrap().success()
    );
    folder
});

pub struct Sandbox {
    _folder: tempfile::TempDir,
    pub root: PathBuf,
    variables: BTreeMap<String, String>,
}

impl Sandbox {
    /// With TensorRT 10.3, one L4, the repository `repo` and the cache `cache`.
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let root = folder.path().canonicalize().unwrap();
        let mut sandbox = Self { _folder: folder, root, variables: BTreeMap::new() };
        let (log, home) = (sandbox.path("builds.log"), sandbox.path("home"));
        sandbox.set("STANDIN_LOG", log.to_str().unwrap()).set("HOME", home.to_str().unwrap());
        sandbox
            .set("TRITON_REPO", "repo")
            .set("ENGINE_CACHE_DIR", "cache")
            .set("STANDIN_GPUS", L4)
            .tensorrt("10.3.0.26");
        sandbox.model("m.onnx", &Onnx::simple());
        sandbox
    }

    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    pub fn tensorrt(&mut self, version: &str) -> &mut Self {
        let standins = STANDINS.display();
        self.set("LD_LIBRARY_PATH", &format!("{standins}/{version}:{standins}/cuda"));
        self.set("PATH", &format!("{standins}/{version}:/usr/bin:/bin"))
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    pub fn model(&self, path: impl AsRef<Path>, model: &Onnx) {
        self.write(path, model.bytes());
    }

    pub fn read(&self, path: impl AsRef<Path>) -> String {
        String::from_utf8_lossy(&fs::read(self.path(path)).unwrap()).into_owned()
    }

    pub fn link(&self, target: &str, link: &str) {
        fs::create_dir_all(self.path(link).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, self.path(link)).unwrap();
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    pub fn plans(&self) -> Vec<String> {
        self.list("cache").into_iter().filter(|name| name.ends_with(".plan")).collect()
    }

    /// Every entry below a folder with its inode and ctime, which any write would change.
    pub fn state(&self, folder: &str) -> Vec<(PathBuf, u64, i64, i64)> {
        let entries = walkdir::WalkDir::new(self.path(folder)).sort_by_file_name().into_iter().flatten();
        entries
            .map(|it| (it.metadata().unwrap(), it.into_path()))
            .map(|(m, path)| (path, m.ino(), m.ctime(), m.ctime_nsec()))
            .collect()
    }

    /// A program with only the sandbox's variables.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).env_clear().envs(&self.variables).stdin(Stdio::null());
        command
    }

    /// `line` is split at spaces. Leading `NAME=value` words are variables.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(BINARY);
        let mut words = line.split_whitespace().peekable();
        while let Some(word) = words.next_if(|word| word.starts_with(char::is_uppercase)) {
            let (name, value) = word.split_once('=').unwrap();
            command.env(name, value);
        }
        command.args(words);
        command
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(&mut self.command(line))
    }

    /// Runs on `m.onnx`.
    pub fn provision(&self, line: &str) -> Run {
        self.run(&format!("{line} --onnx m.onnx"))
    }

    /// Runs a shell script, in which `$0` is the binary, in a private mount namespace as its root.
    pub fn with_mounts(&self, script: &str) -> Run {
        Run::of(self.program("unshare").args(["--map-root-user", "--mount", "sh", "-ec", script, BINARY]))
    }

    pub fn start(&self, line: &str) -> Running {
        self.spawn(&mut self.command(line))
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|stream| self.path(format!("{number}.{stream}")));
        let child = command
            .stdout(fs::File::create(&stdout).unwrap())
            .stderr(fs::File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Running { child, stdout, stderr }
    }

    /// The rest of each line of the stand-in's log that starts with `event`.
    pub fn events(&self, event: &str) -> Vec<String> {
        let log = fs::read_to_string(self.path("builds.log")).unwrap_or_default();
        log.lines().filter_map(|line| Some(line.strip_prefix(event)?.trim().to_owned())).collect()
    }

    pub fn builds(&self) -> usize {
        self.events("start").len()
    }

    pub fn last_arguments(&self) -> String {
        self.events("start").pop().unwrap().split_once(' ').unwrap().1.to_owned()
    }

    /// The plan that Triton would load, after checking that it can serve the config's batch.
    #[track_caller]
    pub fn served(&self, model: &str) -> PathBuf {
        let config = self.read(format!("repo/{model}/config.pbtxt"));
        let field = |name: &str| {
            config.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_matches([':', ' ', '"', '\r'])))
        };
        let file = field("default_model_filename").unwrap_or("model.plan");
        let version = self
            .list(&format!("repo/{model}"))
            .into_iter()
            .rfind(|name| name.parse::<u32>().is_ok())
            .unwrap();
        let plan = self.path(format!("repo/{model}/{version}/{file}")).canonicalize().unwrap();
        let limit: u64 =
            self.read(&plan).split_once("max_batch=").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        let batch: u64 = field("max_batch_size").unwrap().parse().unwrap();
        assert!(batch <= limit.max(1), "the config says {batch} and the plan allows {limit}");
        plan
    }

    pub fn batch_of(&self, model: &str) -> u64 {
        let config = self.read(format!("repo/{model}/config.pbtxt"));
        config.lines().find_map(|line| line.strip_prefix("max_batch_size: ")).unwrap().parse().unwrap()
    }

    /// Checks that a run is refused before any build, with repository and cache untouched.
    #[track_caller]
    pub fn refuses(&self, line: &str, status: i32, words: &[&str]) {
        let before = (self.state("repo"), self.state("cache"), self.builds());
        self.run(line).fails(status, words);
        assert!(
            before == (self.state("repo"), self.state("cache"), self.builds()),
            "{line} changed something"
        );
    }
}

#[derive(Debug)]
pub struct Run {
    /// -1 if a signal killed it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 0, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        let error =
            &self.stderr[self.stderr.find("ERROR: ").unwrap_or_else(|| panic!("no ERROR line: {self:#?}"))..];
        words.iter().for_each(|word| assert!(error.contains(word), "{word:?} is not in {error}"));
        self
    }

    /// The rest of each marker line of one kind.
    pub fn markers(&self, kind: &str) -> Vec<&str> {
        self.stdout.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(": ")).collect()
    }

    /// The decisions and their reason codes, such as `MISS model-changed`.
    pub fn outcome(&self) -> String {
        let word = |line: &'_ str| match line.split(' ').collect::<Vec<_>>()[..] {
            ["ENGINE_CACHE:", word, ..] | ["ENGINE_REASON:", _, word, ..] => Some(word.to_owned()),
            _ => None,
        };
        self.stdout.lines().filter_map(word).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn is(self, outcome: &str) -> Self {
        assert_eq!((self.status, self.outcome().as_str()), (0, outcome), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.stdout.contains(words) || self.stderr.contains(words), "{words:?} is not in {self:#?}");
        self
    }

    pub fn plan(&self) -> PathBuf {
        self.markers("ENGINE_READY")[0].split_once(" -> ").unwrap().1.into()
    }

    pub fn json(&self) -> Vec<serde_json::Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Killed on drop.
pub struct Running {
    pub child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Running {
    pub fn output(&self) -> String {
        [&self.stdout, &self.stderr].map(|path| fs::read_to_string(path).unwrap()).concat()
    }

    #[track_caller]
    pub fn until(self, words: &str) -> Self {
        eventually(|| self.output().contains(words));
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn finish(mut self) -> Run {
        let status = self.child.wait().unwrap().code().unwrap_or(-1);
        Run {
            status,
            stdout: fs::read_to_string(&self.stdout).unwrap(),
            stderr: fs::read_to_string(&self.stderr).unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(90), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until the files written so far are old enough for their digests to be remembered.
pub fn let_files_settle() {
    std::thread::sleep(Duration::from_millis(2100));
}

/// Changes a file's bytes in place, keeping its size and its mtime.
pub fn tamper(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let (modified, mut bytes) = (path.metadata().unwrap().modified().unwrap(), fs::read(path).unwrap());
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

pub fn flip_last_byte(bytes: &mut [u8]) {
    *bytes.last_mut().unwrap() ^= 1;
}

pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).collect()
}
