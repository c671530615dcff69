//! YAML as people save it, read into types, with errors that name their line.
//!
//! The text is parsed, merge keys are applied, and every scalar becomes a string with its variables
//! filled in. That loses the positions, so an error's line is found by walking the text again.

mod walk;

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use serde_yaml::{Mapping, Value};

use crate::{limits, text};

/// Looks up a variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn parse<T: DeserializeOwned>(bytes: &[u8], variables: Variables<'_>) -> Result<T, String> {
    let text = decode(bytes)?;
    check_brackets(&text)?;
    if text.contains('*') {
        // Aliases are expanded while the tree is built, so they are counted first.
        walk::check_size(&text).map_err(|error| syntax(&error, &text))?;
    }
    let value = serde_yaml::from_str(&text).map_err(|error| syntax(&error, &text))?;
    let mut path = Vec::new();
    let value = normalise(value, variables, &mut path).map_err(|problem| located(&text, &path, &problem))?;
    serde_path_to_error::deserialize(value).map_err(|error| {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } => Some(key.clone()),
            Segment::Enum { .. } | Segment::Unknown => None,
        };
        located(
            &text,
            &error.path().iter().filter_map(step).collect::<Vec<_>>(),
            &reword(&error.inner().to_string()),
        )
    })
}

/// The parser's message, with the likely cause where that is invisible in an editor.
fn syntax(error: &serde_yaml::Error, text: &str) -> String {
    let hint = if text.lines().any(|line| line.trim_start_matches(' ').starts_with('\t')) {
        " (indent with spaces, not tabs)"
    } else if text.contains('\u{a0}') {
        " (the file holds no-break spaces; use plain ones)"
    } else {
        ""
    };
    format!("{error}{hint}")
}

/// UTF-8, or the UTF-16 that Windows tools save.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16(&units).map_err(|_| "it is not valid UTF-16; save it as UTF-8".to_owned())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => Ok(text.to_owned()),
            Err(error) => Err(format!(
                "line {} is not UTF-8; save the file as UTF-8",
                text::line_of(rest, error.valid_up_to())
            )),
        },
    }
}

/// The YAML scanner takes quadratic time in the depth of brackets, so absurd depths are stopped before it.
fn check_brackets(text: &str) -> Result<(), String> {
    let mut depth = 0usize;
    for byte in text.bytes() {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => continue,
        }
        if depth > 4 * limits::MANIFEST_DEPTH {
            return Err(too_deep());
        }
    }
    Ok(())
}

fn too_deep() -> String {
    format!("it nests deeper than the limit of {}", limits::MANIFEST_DEPTH)
}

/// On an error, `path` is left at the value that caused it.
fn normalise(value: Value, variables: Variables<'_>, path: &mut Vec<String>) -> Result<Value, String> {
    if path.len() > limits::MANIFEST_DEPTH {
        return Err(too_deep());
    }
    let mut below = |step: String, value: Value| {
        path.push(step);
        let value = normalise(value, variables, path)?;
        path.pop();
        Ok::<_, String>(value)
    };
    Ok(match value {
        Value::Null => Value::Null,
        Value::Bool(switch) => Value::String(switch.to_string()),
        Value::Number(number) => Value::String(number.to_string()),
        // A value that is only an empty variable counts as not given.
        Value::String(text) => Some(substitute(&text, variables)?)
            .filter(|filled| !filled.is_empty() || text.is_empty())
            .map_or(Value::Null, Value::String),
        Value::Tagged(tagged) => {
            return Err(format!("the tag {} has no meaning here; quote the value", tagged.tag));
        }
        Value::Sequence(items) => {
            let items = items.into_iter().enumerate().map(|(index, item)| below(index.to_string(), item));
            Value::Sequence(items.filter(|item| item != &Ok(Value::Null)).collect::<Result<_, _>>()?)
        }
        Value::Mapping(entries) => {
            let (mut own, mut merged) = (Mapping::new(), Vec::new());
            for (key, value) in entries {
                let key = key_text(&key).ok_or("a key must be a name")?;
                match below(key.clone(), value)? {
                    Value::Sequence(sources) if key == "<<" => merged.extend(sources),
                    source if key == "<<" => merged.push(source),
                    value if own.insert(key.clone().into(), value.clone()).is_some() => {
                        return Err(format!("{key} is given twice"));
                    }
                    _ => {}
                }
            }
            for source in merged {
                let Value::Mapping(source) = source else {
                    return Err("<< takes a mapping or a list of mappings".into());
                };
                for (key, value) in source {
                    own.entry(key).or_insert(value);
                }
            }
            if path.is_empty() {
                // A home for anchors, as in Compose files.
                own.retain(|key, _| !key.as_str().is_some_and(|key| key.starts_with("x-")));
            }
            Value::Mapping(own)
        }
    })
}

fn key_text(key: &Value) -> Option<String> {
    match key {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(switch) => Some(switch.to_string()),
        _ => None,
    }
}

/// Fills in `${VAR}` and `${VAR:-default}`. `$${` is a literal `${`, and any other `$` is itself.
fn substitute(text: &str, variables: Variables<'_>) -> Result<String, String> {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            filled.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inside, after) =
            after.split_once('}').ok_or("${ lacks its }; write $${ for the characters themselves")?;
        let (name, default) =
            inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty()
            || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            || inside.contains("${")
        {
            return Err(format!("${{{inside}}} is not of the form ${{VAR}} or ${{VAR:-default}}"));
        }
        let value = variables(name)
            .filter(|value| !value.is_empty() || default.is_none())
            .or(default.map(str::to_owned));
        let value = value.ok_or_else(|| {
            format!("the variable {name} is not set; set it, or write ${{{name}:-default}}")
        })?;
        filled.extend([before, &value]);
        rest = after;
    }
    Ok(filled + rest)
}

/// Serde's "unknown field `a`, expected one of `b`, `c`", cut down to the likely key.
fn reword(message: &str) -> String {
    let Some((key, known)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected "))
    else {
        return message
            .replace("invalid type: unit value", "no value is given")
            .replace("invalid type:", "found a");
    };
    match text::nearest(key, known.split('`').skip(1).step_by(2)) {
        Some((nearest, _)) => format!("unknown key `{key}`; the nearest valid key is `{nearest}`"),
        None => format!("unknown key `{key}`"),
    }
}

fn located(text: &str, path: &[String], problem: &str) -> String {
    let line = walk::line_of(text, path).map_or(String::new(), |line| format!("line {line}: "));
    if path.is_empty() { format!("{line}{problem}") } else { format!("{line}{}: {problem}", path.join(".")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_fill_in_as_in_a_shell() {
        let variables = |name: &str| {
            [("A", "1"), ("EMPTY", "")].iter().find(|(n, _)| *n == name).map(|(_, v)| v.to_string())
        };
        let fill = |text| substitute(text, &variables);
        assert_eq!(fill("${A}/${B:-x}/${EMPTY:-y}/${EMPTY}").as_deref(), Ok("1/x/y/"));
        assert_eq!(
            fill("$$TRITON_MODEL_DIRECTORY $${A} $A").as_deref(),
            Ok("$$TRITON_MODEL_DIRECTORY ${A} $A")
        );
        assert!(fill("${B}").is_err() && fill("${A").is_err() && fill("${B:-${A}}").is_err());
    }

    #[test]
    fn bombs_are_refused_by_their_limits() {
        let read = |text: String| parse::<serde::de::IgnoredAny>(text.as_bytes(), &|_| None).unwrap_err();
        assert!(read("[".repeat(1 << 20)).contains("deeper than the limit"));
        let level = |n: usize| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(1000));
        assert!(read(format!("l0: &l0 [{}]\n{}", "a,".repeat(1000), level(1))).contains("limit"));
    }
}
