//! The Protocol Buffers text format, as Triton's C++ parser reads it, with the span of every scalar
//! so that one value can be replaced and every other byte kept.

use std::fmt::Write;
use std::ops::Range;

use crate::{limits, text};

#[derive(Debug, Default, PartialEq)]
pub struct Message {
    pub fields: Vec<Field>,
}

#[derive(Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub offset: usize,
    /// Written as `[...]`, with any number of values. Otherwise there is exactly one.
    pub is_list: bool,
    pub has_colon: bool,
    pub values: Vec<Value>,
}

#[derive(Debug, PartialEq)]
pub enum Value {
    Message(Message),
    /// Adjacent literals joined, and escapes undone.
    String(String, Range<usize>),
    /// A number or an identifier, with its sign.
    Word(String, Range<usize>),
}

#[derive(Debug, PartialEq)]
pub struct SyntaxError {
    pub offset: usize,
    pub message: String,
}

impl SyntaxError {
    pub fn describe(&self, text: &[u8]) -> String {
        format!("line {}: {}", text::line_of(text, self.offset), self.message)
    }
}

pub fn parse(text: &[u8]) -> Result<Message, SyntaxError> {
    let mut parser = Parser { text, at: 0 };
    if [&b"\xef\xbb\xbf"[..], b"\xff\xfe", b"\xfe\xff"].iter().any(|mark| text.starts_with(mark)) {
        return parser.fail("it starts with a byte-order mark, which Triton refuses; save it as plain UTF-8");
    }
    parser.message(None, 0)
}

/// A string literal that reads back as `text`, in plain ASCII.
pub fn quote(text: &str) -> String {
    let mut literal = String::from('"');
    for byte in text.bytes() {
        match byte {
            b'"' | b'\\' => literal.extend(['\\', char::from(byte)]),
            b' '..=b'~' => literal.push(char::from(byte)),
            _ => drop(write!(literal, "\\{byte:03o}")),
        }
    }
    literal + "\""
}

impl Message {
    /// Every value of a field, however they were spread over repeats and lists.
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Value> {
        self.fields.iter().filter(move |field| field.name == name).flat_map(|field| &field.values)
    }

    pub fn messages<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Message> {
        self.all(name)
            .filter_map(|value| if let Value::Message(message) = value { Some(message) } else { None })
    }

    pub fn message<'a>(&'a self, name: &'a str) -> Option<&'a Message> {
        self.messages(name).last()
    }

    pub fn strings<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.all(name).filter_map(Value::text)
    }

    /// Empty if it is not set, as in proto3.
    pub fn string<'a>(&'a self, name: &'a str) -> &'a str {
        self.strings(name).last().unwrap_or_default()
    }

    pub fn integers(&self, name: &str) -> Vec<i64> {
        self.all(name).filter_map(Value::integer).filter_map(|number| number.try_into().ok()).collect()
    }

    pub fn integer(&self, name: &str) -> i64 {
        self.integers(name).pop().unwrap_or(0)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.all(name).last().and_then(Value::flag).unwrap_or(false)
    }
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::String(text, _) | Self::Word(text, _) => Some(text),
            Self::Message(_) => None,
        }
    }

    pub fn span(&self) -> Option<Range<usize>> {
        match self {
            Self::String(_, span) | Self::Word(_, span) => Some(span.clone()),
            Self::Message(_) => None,
        }
    }

    /// Decimal, hexadecimal, or octal after a leading zero.
    pub fn integer(&self) -> Option<i128> {
        let Self::Word(word, _) = self else { return None };
        let (sign, digits) = word.strip_prefix('-').map_or((1, word.as_str()), |digits| (-1, digits));
        let (radix, digits) = match digits.as_bytes() {
            [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
            [b'0', _, ..] => (8, &digits[1..]),
            _ => (10, digits),
        };
        u64::from_str_radix(digits, radix).ok().map(|number| sign * i128::from(number))
    }

    pub fn flag(&self) -> Option<bool> {
        let Self::Word(word, _) = self else { return None };
        match (word.as_str(), self.integer()) {
            ("true" | "True" | "t", _) | (_, Some(1)) => Some(true),
            ("false" | "False" | "f", _) | (_, Some(0)) => Some(false),
            _ => None,
        }
    }
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
}

impl Parser<'_> {
    fn fail<T>(&self, message: impl Into<String>) -> Result<T, SyntaxError> {
        Err(SyntaxError { offset: self.at, message: message.into() })
    }

    fn expected<T>(&mut self, what: &str) -> Result<T, SyntaxError> {
        let found =
            self.peek().map_or("the end of the file".into(), |byte| format!("`{}`", byte.escape_ascii()));
        self.fail(format!("expected {what}, found {found}"))
    }

    fn current(&self) -> Option<u8> {
        self.text.get(self.at).copied()
    }

    /// The next byte that is neither white space nor part of a comment.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match self.current()? {
                b' ' | b'\t' | b'\n' | b'\r' | 0x0b | 0x0c => self.at += 1,
                b'#' => drop(self.take_while(|byte| byte != b'\n')),
                other => return Some(other),
            }
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &[u8] {
        let start = self.at;
        while self.current().is_some_and(&wanted) {
            self.at += 1;
        }
        &self.text[start..self.at]
    }

    fn message(&mut self, close: Option<u8>, depth: usize) -> Result<Message, SyntaxError> {
        if depth > limits::CONFIG_DEPTH {
            return self.fail(format!("it nests deeper than the limit of {}", limits::CONFIG_DEPTH));
        }
        let mut fields = Vec::new();
        while self.peek() != close {
            if !self.peek().is_some_and(|byte| byte.is_ascii_alphabetic() || byte == b'_') {
                return self.expected(&close.map_or("a field name".into(), |close| {
                    format!("a field name or `{}`", char::from(close))
                }));
            }
            fields.push(self.field(depth)?);
            let _ = self.eat(b';') || self.eat(b',');
        }
        self.at += usize::from(close.is_some());
        Ok(Message { fields })
    }

    fn field(&mut self, depth: usize) -> Result<Field, SyntaxError> {
        let offset = self.at;
        let name =
            String::from_utf8_lossy(self.take_while(|byte| byte.is_ascii_alphanumeric() || byte == b'_'))
                .into_owned();
        let has_colon = self.eat(b':');
        let is_list = self.eat(b'[');
        let mut values = Vec::new();
        if !(is_list && self.eat(b']')) {
            loop {
                if !has_colon && !matches!(self.peek(), Some(b'{' | b'<')) {
                    return self.expected(&format!("`:` or `{{` after {name}"));
                }
                values.push(self.value(depth)?);
                if !is_list || self.eat(b']') {
                    break;
                }
                if !self.eat(b',') {
                    return self.expected("`,` or `]`");
                }
            }
        }
        Ok(Field { name, offset, is_list, has_colon, values })
    }

    fn value(&mut self, depth: usize) -> Result<Value, SyntaxError> {
        for (open, close) in [(b'{', b'}'), (b'<', b'>')] {
            if self.eat(open) {
                return self.message(Some(close), depth + 1).map(Value::Message);
            }
        }
        let start = self.at;
        let (mut bytes, mut end) = (Vec::new(), start);
        while let Some(quote @ (b'"' | b'\'')) = self.peek() {
            self.literal(quote, &mut bytes)?;
            end = self.at;
        }
        if end > start {
            return Ok(Value::String(String::from_utf8_lossy(&bytes).into_owned(), start..end));
        }
        let mut word = String::from(if self.eat(b'-') { "-" } else { "" });
        let is_number = self.peek().is_some_and(|byte| byte.is_ascii_digit() || byte == b'.');
        while let Some(byte) = self.current() {
            let exponent_sign = is_number && matches!(byte, b'+' | b'-') && word.ends_with(['e', 'E']);
            if !(byte.is_ascii_alphanumeric() || byte == b'_' || (is_number && byte == b'.') || exponent_sign)
            {
                break;
            }
            word.push(char::from(byte));
            self.at += 1;
        }
        if matches!(word.as_str(), "" | "-") {
            self.expected("a value")
        } else {
            Ok(Value::Word(word, start..self.at))
        }
    }

    fn literal(&mut self, quote: u8, bytes: &mut Vec<u8>) -> Result<(), SyntaxError> {
        self.at += 1;
        loop {
            let Some(byte) = self.current().filter(|byte| !matches!(byte, b'\n' | 0)) else {
                return self.fail("a string is not closed on its line");
            };
            self.at += 1;
            match byte {
                b'\\' => self.escape(bytes)?,
                _ if byte == quote => return Ok(()),
                _ => bytes.push(byte),
            }
        }
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Result<(), SyntaxError> {
        const SIMPLE: [(u8, u8); 11] = [
            (b'a', 7),
            (b'b', 8),
            (b'f', 12),
            (b'n', b'\n'),
            (b'r', b'\r'),
            (b't', b'\t'),
            (b'v', 11),
            (b'\\', b'\\'),
            (b'?', b'?'),
            (b'\'', b'\''),
            (b'"', b'"'),
        ];
        let kind = self.current().unwrap_or(0);
        let (radix, digits) = match (kind, SIMPLE.iter().find(|(letter, _)| *letter == kind)) {
            (_, Some(&(_, byte))) => {
                self.at += 1;
                bytes.push(byte);
                return Ok(());
            }
            (b'0'..=b'7', _) => (8, 1..=3),
            (b'x' | b'X', _) => (16, 1..=2),
            (b'u', _) => (16, 4..=4),
            (b'U', _) => (16, 8..=8),
            _ => return self.fail("a string has an unknown escape"),
        };
        self.at += usize::from(radix == 16);
        let found: Vec<u32> = self.text[self.at..]
            .iter()
            .take(*digits.end())
            .map_while(|&byte| char::from(byte).to_digit(radix))
            .collect();
        if !digits.contains(&found.len()) {
            return self.fail("an escape in a string lacks digits");
        }
        self.at += found.len();
        let number = found.iter().fold(0, |number, digit| number * radix + digit);
        if matches!(kind, b'u' | b'U') {
            bytes.extend(
                char::from_u32(number)
                    .unwrap_or(char::REPLACEMENT_CHARACTER)
                    .encode_utf8(&mut [0; 4])
                    .bytes(),
            );
        } else {
            bytes.push(number as u8);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_format_is_read() {
        let text =
            b"a: 0x10; a: [010, - 3], s: 'x' \"\\x41\\101\\u00e9\" # b: 1\r\n m<f:1e-3f> m[{on:t},{}] e: []";
        let message = parse(text).unwrap();
        assert_eq!(message.integers("a"), [16, 8, -3]);
        assert_eq!(message.string("s"), "xAAé");
        assert_eq!(message.messages("m").map(|m| m.flag("on")).collect::<Vec<_>>(), [false, true, false]);
        assert_eq!(message.all("b").count(), 0);
    }

    #[test]
    fn mistakes_name_their_line() {
        let problem = |text: &str| parse(text.as_bytes()).unwrap_err().describe(text.as_bytes());
        assert_eq!(problem("a: 1\nb 2"), "line 2: expected `:` or `{` after b, found `2`");
        assert_eq!(problem("a {\n"), "line 2: expected a field name or `}`, found the end of the file");
        assert_eq!(problem("a: [1,]"), "line 1: expected a value, found `]`");
        assert_eq!(problem("a: \"x\n\""), "line 1: a string is not closed on its line");
        assert!(problem(&"a{".repeat(100_000)).contains("limit"));
    }
}
