//! Keeps the manual's references in step with the code. `UPDATE_MANUAL=1 cargo test manual` rewrites them.

use std::fmt::Write;
use std::fs;

use triton_provisioner::cli;
use triton_provisioner::settings::Manifest;

use crate::support::*;

const START: &str = "<!-- Generated from the code: UPDATE_MANUAL=1 cargo test manual -->\n";
const END: &str = "<!-- End of the generated part -->\n";

fn check(page: &str, generated: &str) {
    let path = format!("{PROJECT}/docs/{page}");
    let text = fs::read_to_string(&path).unwrap();
    let (before, rest) = text.split_once(START).unwrap();
    let expected = format!("{before}{START}{generated}\n{END}{}", rest.split_once(END).unwrap().1);
    if std::env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(
            text == expected,
            "docs/{page} is out of step with the code; run UPDATE_MANUAL=1 cargo test manual"
        );
    }
}

fn cell(text: &str) -> String {
    text.replace('|', "\\|").replace('<', "&lt;").replace('\n', " ")
}

fn row(arg: &clap::Arg) -> String {
    let choices: Vec<_> = arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let name = arg.get_value_names().map(|names| names[0].to_string()).unwrap_or_default();
    let value = if choices.is_empty() { name } else { choices.join("\\|") };
    let usage = match arg.get_long() {
        Some(flag) if value == "BOOL" => format!("--{flag}"),
        Some(flag) => format!("--{flag} {value}"),
        None if arg.is_last_set() => format!("-- {value}"),
        None => value,
    };
    let repeats = if matches!(arg.get_action(), clap::ArgAction::Append) { "..." } else { "" };
    format!(
        "| `{usage}`{repeats} | {} |\n",
        cell(&arg.get_help().map(ToString::to_string).unwrap_or_default())
    )
}

#[test]
fn the_flag_reference_is_current() {
    const HEAD: &str = "| Flag | Meaning |\n|---|---|\n";
    let (command, mut text) = (cli::command(), String::new());
    let mut headings = Vec::new();
    for heading in command.get_arguments().map(clap::Arg::get_help_heading) {
        headings.extend((!headings.contains(&heading)).then_some(heading));
    }
    for heading in headings {
        let rows: String =
            command.get_arguments().filter(|arg| arg.get_help_heading() == heading).map(row).collect();
        write!(text, "\n### {}\n\n{HEAD}{rows}", heading.unwrap_or("General")).unwrap();
    }
    text += "\n## Subcommands\n";
    for outer in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        let inner = outer
            .get_subcommands()
            .map(|inner| (format!("{} {}", outer.get_name(), inner.get_name()), inner));
        for (name, subcommand) in
            inner.chain((!outer.has_subcommands()).then(|| (outer.get_name().to_owned(), outer)))
        {
            let takes_request = subcommand.get_arguments().any(|arg| arg.get_id() == "onnx");
            let is_own = |arg: &&clap::Arg| {
                !takes_request || !command.get_arguments().any(|it| it.get_id() == arg.get_id())
            };
            let rows: String = subcommand.get_arguments().filter(is_own).map(row).collect();
            let request = if takes_request {
                " It takes the flags above that describe a request, and `--json`."
            } else {
                ""
            };
            write!(text, "\n### `{name}`\n\n{}.{request}\n", subcommand.get_about().unwrap()).unwrap();
            text.extend((!rows.is_empty()).then(|| format!("\n{HEAD}{rows}")));
        }
    }
    check("command-line.md", &text);
}

#[test]
fn the_manifest_reference_is_current() {
    let (schema, command) = (Manifest::json_schema(), cli::command());
    let keys = |object: &serde_json::Value| object["properties"].as_object().unwrap().clone();
    let meaning = |property: &serde_json::Value| cell(property["description"].as_str().unwrap());
    let mut text = "\n### Top level\n\n| Key | Meaning |\n|---|---|\n".to_owned();
    keys(&schema)
        .iter()
        .for_each(|(key, property)| writeln!(text, "| `{key}` | {} |", meaning(property)).unwrap());
    text += "\n### A model, or `defaults`\n\n| Key | Flag | Meaning |\n|---|---|---|\n";
    for (key, property) in keys(&schema["$defs"]["ModelOptions"]) {
        let flag = command.get_arguments().find(|arg| *arg.get_id() == key).and_then(clap::Arg::get_long);
        writeln!(
            text,
            "| `{key}` | {} | {} |",
            flag.map_or(String::new(), |flag| format!("`--{flag}`")),
            meaning(&property)
        )
        .unwrap();
    }
    text += "\n### Nested keys\n\n| Under | Keys |\n|---|---|\n";
    let nested = [
        ("batch", "Batch"),
        ("profiles", "ProfileOptions"),
        ("presets", "Preset"),
        ("adapters", "AdapterRequest"),
        ("prebuilt", "Prebuilt"),
        ("instance_groups", "InstanceGroup"),
        ("dynamic_batching", "DynamicBatching"),
        ("cuda_graphs", "CudaGraphs"),
        ("warmup", "Warmup"),
    ];
    let objects = schema["$defs"].as_object().unwrap().values().filter(|it| it.get("properties").is_some());
    assert_eq!(objects.count(), nested.len() + 1, "a nested block is not listed here");
    for (key, name) in nested {
        let names: Vec<_> = keys(&schema["$defs"][name]).keys().map(|name| format!("`{name}`")).collect();
        writeln!(text, "| `{key}` | {} |", names.join(", ")).unwrap();
    }
    check("manifest.md", &text);
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    let pages = files_under(format!("{PROJECT}/docs").as_ref())
        .into_iter()
        .chain([format!("{PROJECT}/README.md").into()]);
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        for target in text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next()) {
            assert!(
                target.starts_with("https://") || page.with_file_name(target).exists() || target.is_empty(),
                "{page:?} links {target}"
            );
        }
    }
}
