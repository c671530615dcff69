//! Arguments that go to the builder as typed. They are keyed, and may not contradict the recipe.

use crate::error::{Result, bail};

/// The flags of trtexec and Polygraphy that we set ourselves, and what to use in their place.
const RESERVED: [(&str, &str); 13] = [
    (
        "--onnx",
        "onnx loadEngine uff deploy model model-type external-data-dir load-external-data ignore-external-data",
    ),
    ("--cache-dir", "saveEngine o output convert-to timingCacheFile load-timing-cache save-timing-cache"),
    (
        "--batch, --dim or --shape",
        "shapes minShapes optShapes maxShapes profile batch maxBatch trt-min-shapes \
         trt-opt-shapes trt-max-shapes input-shapes inputs",
    ),
    ("--precision", "fp16 bf16 int8 fp8 int4 best stronglyTyped strongly-typed fp-to-fp16"),
    ("--calibration", "calib calibration-cache data-loader-script load-inputs load-input-data"),
    ("--tf32", "noTF32 tf32"),
    ("--workspace", "workspace"),
    ("--optimization-level", "builderOptimizationLevel builder-optimization-level"),
    ("--sparsity or --refit", "sparsity sparse-weights refit refittable"),
    ("--plugin", "plugins staticPlugins dynamicPlugins"),
    (
        "--hardware-compatibility, --version-compatible or --compute-capability",
        "hardwareCompatibilityLevel hardware-compatibility-level versionCompatible vc \
         version-compatible compute-capabilities use-gpu",
    ),
    ("--device", "device"),
    ("--help", "h help getPlanVersionOnly"),
];

/// These make a plan that Triton cannot load, or whose inputs and outputs are not the model's.
const UNSERVABLE: &str = "inputIOFormats outputIOFormats stripWeights stripAllWeights weightless excludeLeanRuntime \
    runtimePlatform safe strip-plan exclude-lean-runtime runtime-platform trt-outputs trt-exclude-outputs \
    trt-outputs-by-type onnx-outputs onnx-exclude-outputs onnx-outputs-by-type tensor-dtypes tensor-datatypes \
    all-tensor-dtypes all-tensor-datatypes tensor-formats all-tensor-formats trt-config-script";

/// Each flag with the values that follow it, in a fixed order.
pub fn normalise(arguments: &[String]) -> Result<Vec<Vec<String>>> {
    let mut groups: Vec<Vec<String>> = Vec::new();
    for argument in arguments {
        match groups.last_mut() {
            Some(group) if flag_name(argument).is_none() => group.push(argument.clone()),
            _ => groups.push(vec![argument.clone()]),
        }
    }
    for group in &groups {
        check(group)?;
    }
    groups.sort_by(|a, b| flag_name(&a[0]).cmp(&flag_name(&b[0])));
    Ok(groups)
}

/// The values in the arguments, any of which could name a file.
pub fn values(groups: &[Vec<String>]) -> impl Iterator<Item = &str> {
    groups.iter().flatten().filter_map(|word| match flag_name(word) {
        Some(_) => word.split_once('=').map(|(_, value)| value),
        None => Some(word.as_str()),
    })
}

fn flag_name(argument: &str) -> Option<&str> {
    let name = argument.strip_prefix('-')?.trim_start_matches('-');
    name.split('=').next().filter(|name| name.starts_with(|c: char| c.is_ascii_alphabetic()))
}

fn check(group: &[String]) -> Result<()> {
    let first = &group[0];
    let Some(name) = flag_name(first) else {
        bail!(Other, "the builder argument {first:?} is not a flag; write --flag=value")
    };
    let listed = |names: &str| names.split_whitespace().any(|listed| listed == name);
    let pool = listed("memPoolSize pool-limit memory-pool-limit")
        && group.iter().any(|word| word.to_lowercase().contains("workspace"));
    if let Some(ours) = RESERVED
        .iter()
        .find(|(_, names)| listed(names))
        .map(|(ours, _)| *ours)
        .or(pool.then_some("--workspace"))
    {
        bail!(Other, "the builder argument {first} would contradict the recipe; use {ours} instead");
    }
    if listed(UNSERVABLE) {
        bail!(
            Other,
            "the builder argument {first} makes a plan that does not match the Triton config; remove it"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(arguments: &str) -> Result<Vec<Vec<String>>> {
        normalise(&arguments.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn order_does_not_matter_and_values_stay_with_their_flag() {
        let expected = [vec!["--max-aux-streams", "-1"], vec!["--tactic-sources", "b", "a"]];
        assert_eq!(run("--tactic-sources b a --max-aux-streams -1").unwrap(), expected);
        assert_eq!(run("--max-aux-streams -1 --tactic-sources b a").unwrap(), expected);
    }

    #[test]
    fn contradictions_are_refused() {
        for bad in [
            "--fp16",
            "--fp16=false",
            "-o x",
            "--memPoolSize=workspace:4G",
            "--inputIOFormats=fp16:chw",
            "word",
        ] {
            assert!(run(bad).is_err(), "{bad}");
        }
        assert!(run("--memPoolSize=tacticSharedMem:48").is_ok());
    }
}
