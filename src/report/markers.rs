//! Events as text markers. Every field is encoded, so that no name can forge or split a line.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use super::{Decision, Event, Stream};

pub(super) fn render(event: &Event<'_>) -> (Stream, String) {
    let lines = match *event {
        Event::ResolveOk { label, path } => format!("RESOLVE_OK: {}={}", field(label), field(path)),
        Event::ResolveMiss { label } => format!("RESOLVE_MISS: {} (no match)", field(label)),
        Event::ResolveAmbiguous { label, candidates } => {
            let list: String = candidates
                .iter()
                .enumerate()
                .map(|(index, path)| format!("\n  [{index}] {}", field(path)))
                .collect();
            format!("RESOLVE_AMBIGUOUS: {} count={}{list}", field(label), candidates.len())
        }
        Event::Wait { model, text } => format!("ENGINE_WAIT: {} {}", word(model), field(text)),
        Event::Decision { model, decision, stem, batch, plan_batch, plan } => {
            let (stem, plan) = (word(stem), field(plan));
            let line = match decision {
                Decision::HitExact => format!("HIT_EXACT {stem} b{batch} -> {plan}"),
                Decision::HitCompat => format!("HIT_COMPAT {stem} b{batch} <- b{plan_batch} ({plan})"),
                Decision::Miss => format!("MISS {stem} b{batch} -> will build {plan}"),
                Decision::Force => format!("FORCE {stem} b{batch} -> will rebuild {plan}"),
            };
            format!("ENGINE_MODEL: {}\nENGINE_CACHE: {line}", word(model))
        }
        Event::Reason { model, code, text } => {
            format!("ENGINE_REASON: {} {code} {}", word(model), field(text))
        }
        Event::Precision { model, requested, effective, text } => {
            format!(
                "ENGINE_PRECISION: {} requested={requested} effective={effective} {}",
                word(model),
                field(text)
            )
        }
        Event::Ready { model, plan } => format!("ENGINE_READY: {} -> {}", word(model), field(plan)),
        Event::Live { model, plan } => format!("ENGINE_LIVE: {} -> {}", word(model), field(plan)),
        Event::Failed { model, status, text } => {
            format!("ENGINE_FAILED: {} {status} {}", word(model), field(text))
        }
    };
    let discovery =
        matches!(event, Event::ResolveOk { .. } | Event::ResolveMiss { .. } | Event::ResolveAmbiguous { .. });
    (if discovery { Stream::Stderr } else { Stream::Stdout }, lines)
}

/// Text that stays on one line and cannot steer a terminal.
pub fn printable(text: &str) -> String {
    encode(text.as_ref(), |_| false)
}

fn field(text: impl AsRef<OsStr>) -> String {
    encode(text.as_ref(), |c| c == '%')
}

/// A field that readers split off at white space.
fn word(text: impl AsRef<OsStr>) -> String {
    encode(text.as_ref(), |c| c == '%' || c.is_whitespace())
}

fn encode(text: &OsStr, also: impl Fn(char) -> bool) -> String {
    fn percent(encoded: &mut String, bytes: &[u8]) {
        for byte in bytes {
            let _ = write!(encoded, "%{byte:02X}");
        }
    }
    let mut encoded = String::with_capacity(text.len());
    for chunk in text.as_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            // Python's `splitlines` and JavaScript also break lines at U+2028 and U+2029.
            if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') || also(c) {
                percent(&mut encoded, c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                encoded.push(c);
            }
        }
        percent(&mut encoded, chunk.invalid());
    }
    encoded
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_hostile_name_stays_inside_its_field() {
        let event = Event::Decision {
            model: "m",
            decision: Decision::HitCompat,
            stem: OsStr::from_bytes(b"a b\nENGINE_READY: 5%\xff.onnx"),
            batch: 2,
            plan_batch: 8,
            plan: Path::new("/my cache/é\u{2028}.plan"),
        };
        let expected = "ENGINE_MODEL: m\nENGINE_CACHE: HIT_COMPAT a%20b%0AENGINE_READY:%205%25%FF.onnx \
                        b2 <- b8 (/my cache/é%E2%80%A8.plan)";
        assert_eq!(render(&event), (Stream::Stdout, expected.to_owned()));
    }
}
