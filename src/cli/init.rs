//! `init`: a first manifest, written from the models themselves.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use walkdir::WalkDir;

use crate::cache::Cache;
use crate::error::{Result, bail, error};
use crate::fsx::{self, paths};
use crate::onnx::{Axis, Model};
use crate::settings::values::{Switch, on};
use crate::triton::{self, engine};
use crate::{report, sources, text};

#[derive(Args)]
pub struct Init {
    /// ONNX files, or folders to search for them
    #[arg(value_name = "PATH", default_value = ".")]
    paths: Vec<PathBuf>,
    /// Where to write the manifest, or - for stdout
    #[arg(long, short, value_name = "FILE", default_value = "triton-provision.yaml")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: Option<Switch>,
    /// The Triton model repository to name in it
    #[arg(long, value_name = "DIR", default_value = "triton-repo")]
    triton_repo: PathBuf,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let here = std::env::current_dir()?;
        let output = Some(paths::absolute(&here, &self.output)).filter(|_| self.output != Path::new("-"));
        if let Some(output) = output.as_ref().filter(|output| output.exists() && !on(self.overwrite)) {
            bail!(Other, "{} exists; pass --overwrite, or choose another --output", output.display());
        }
        let folder = output.as_deref().map_or(here.as_path(), paths::parent);
        let shown = |path: &Path| {
            let path = paths::absolute(&here, path);
            scalar(&path.strip_prefix(folder).unwrap_or(&path).to_string_lossy())
        };
        let mut manifest = format!(
            "# Relative paths start at this file's folder. `triton-provision schema` describes every key.\n\
             version: 1\n\
             repository: {}\n\
             # cache: /opt/storage/engines  # keep it on a volume that outlives the container\n\n\
             defaults:\n  \
               precision: fp16  # or fp32, bf16, int8, fp8, int4\n  \
               batch: 4         # the largest batch; static models keep their own\n\n\
             models:\n",
            shown(&self.triton_repo)
        );
        // Never saved, so it only lends its way of reading a model.
        let scratch = Cache::new(Path::new("/nonexistent"));
        let mut names = BTreeSet::new();
        for path in self.files(&here)? {
            let (_, model) = sources::read_onnx(&path, &scratch.memos)?;
            let base = model_name(&path);
            let numbered = (2..).map(|number| format!("{base}_{number}"));
            let name = [base.clone()]
                .into_iter()
                .chain(numbered)
                .find(|name| names.insert(name.clone()))
                .unwrap_or_default();
            manifest += &entry(&name, &shown(&path), &model).map_err(|error| error.about(path.display()))?;
        }
        let Some(output) = output else {
            report::data(manifest.trim_end());
            return Ok(());
        };
        let temporary = output.with_extension(fsx::random_id()?);
        fsx::write_new(&temporary, manifest.as_bytes(), fsx::PUBLIC_FILE)?;
        fsx::commit(&temporary, &output)?;
        let next = text::shell_word(&self.output.to_string_lossy());
        report::note(format!(
            "wrote {}; read it over, then run: triton-provision --manifest {next}",
            output.display()
        ));
        Ok(())
    }

    fn files(&self, here: &Path) -> Result<Vec<PathBuf>> {
        let mut files: Vec<PathBuf> = Vec::new();
        for root in &self.paths {
            let walk = WalkDir::new(paths::absolute(here, root)).sort_by_file_name().into_iter();
            for entry in walk.filter_entry(|entry| {
                entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
            }) {
                let entry = entry.map_err(|problem| {
                    error!(NotFound, "cannot search for models: {problem}; check the path")
                })?;
                let is_model = entry.depth() == 0 || entry.path().extension().is_some_and(|it| it == "onnx");
                if is_model
                    && entry.path().is_file()
                    && !files.iter().any(|known| paths::same_file(known, entry.path()))
                {
                    files.push(entry.into_path());
                }
            }
        }
        if files.is_empty() {
            bail!(
                NotFound,
                "there is no .onnx file under {}; name the models",
                text::join(self.paths.iter().map(|it| it.display()), ", ")
            );
        }
        Ok(files)
    }
}

/// The file's name, or for `minilm/onnx/model.onnx` that of the nearest folder which says something.
fn model_name(path: &Path) -> String {
    let names = path.file_stem().into_iter().chain(path.ancestors().skip(1).filter_map(Path::file_name));
    let telling =
        |name: &String| !matches!(name.as_str(), "" | "model" | "onnx") && name.parse::<u64>().is_err();
    names
        .map(|name| triton::model_name_from(&name.to_string_lossy()))
        .find(telling)
        .unwrap_or_else(|| "my_model".into())
}

/// Text as a YAML scalar on one line, which the manifest's reader takes literally.
fn scalar(text: &str) -> String {
    let text = text.replace("${", "$${");
    let plain = serde_yaml::to_string(&text).ok().filter(|yaml| yaml.trim_end() == text);
    plain.map_or_else(|| serde_json::Value::from(text.as_str()).to_string(), |_| text.clone())
}

/// A range to start from. A run never guesses one, so the manifest says that these want checking.
fn suggest(axis: &str) -> &'static str {
    let axis = axis.to_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| axis.contains(word));
    if has(&["seq", "token", "len"]) {
        "1:128:512"
    } else if has(&["chan"]) {
        "3"
    } else if has(&["height", "width"]) || matches!(axis.as_str(), "h" | "w") {
        "224"
    } else {
        "1:64:256"
    }
}

fn entry(name: &str, path: &str, model: &Model) -> Result<String> {
    const CHECK: &str = "  # CHECK: suggestions, as a size or min:opt:max";
    let inputs = engine::inputs(model)?;
    let mut entry = format!("  {}:\n    onnx: {path}\n", scalar(name));
    for (kind, tensor) in
        inputs.iter().map(|it| ("in: ", it)).chain(model.outputs.iter().map(|it| ("out:", it)))
    {
        let _ = writeln!(
            entry,
            "    # {kind} {}",
            report::printable(&format!("{} {} {}", tensor.name, tensor.data_type, tensor.shape_text()))
        );
    }
    let is_batch = |axis: &Axis| inputs.iter().any(|input| input.axes().first() == Some(axis));
    let (mut dims, mut shapes) = (BTreeSet::new(), String::new());
    for input in &inputs {
        let spec = |(index, axis): (usize, &Axis)| match axis {
            Axis::Fixed(size) => size.to_string(),
            Axis::Named(name) if !is_batch(axis) => suggest(name).into(),
            Axis::Unnamed if index > 0 => suggest("").into(),
            _ => "N".into(),
        };
        if input.axes().iter().skip(1).any(|axis| *axis == Axis::Unnamed) {
            let _ = writeln!(
                shapes,
                "      {}: \"{}\"",
                scalar(&input.name),
                text::join(input.axes().iter().enumerate().map(spec), ",")
            );
        }
        let named = input
            .axes()
            .iter()
            .filter(|axis| matches!(axis, Axis::Named(_)) && !is_batch(axis))
            .map(Axis::to_string);
        dims.extend(named.map(|axis| format!("      {}: \"{}\"\n", scalar(&axis), suggest(&axis))));
    }
    for (key, lines) in [("dims", String::from_iter(dims)), ("shapes", shapes)]
        .into_iter()
        .filter(|(_, lines)| !lines.is_empty())
    {
        let _ = write!(entry, "    {key}:{CHECK}\n{lines}");
    }
    Ok(entry)
}
