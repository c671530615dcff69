//! The one error type, and the exit statuses that it carries to the edge.

use std::{fmt, io};

/// Why a run ended badly. The numbers are part of the public contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Wrong usage, or anything without a status of its own.
    Other,
    NotFound,
    Ambiguous,
    BuildFailed,
    /// A miss where building is not allowed or not possible.
    CannotBuild,
    /// The model, manifest or Triton config is invalid or cannot meet the request.
    Invalid,
    Signal(u8),
}

impl Status {
    pub fn code(self) -> u8 {
        match self {
            Self::Other => 1,
            Self::NotFound => 2,
            Self::Ambiguous => 3,
            Self::BuildFailed => 4,
            Self::CannotBuild => 5,
            Self::Invalid => 6,
            Self::Signal(number) => number.saturating_add(128),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub status: Status,
    /// What failed, on what, and what to do next, in one line.
    pub message: String,
    /// Supporting lines, such as an excerpt of a build log.
    pub details: Vec<String>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), details: Vec::new() }
    }

    /// Says what the message is about: `<subject>: <message>`.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Changes the status, unless a signal is the real cause.
    pub fn with_status(self, status: Status) -> Self {
        if self.is_signal() { self } else { Self { status, ..self } }
    }

    pub fn is_signal(&self) -> bool {
        matches!(self.status, Status::Signal(_))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(Status::Other, error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Status::Other, error.to_string())
    }
}

/// `error!(Invalid, "input {name} ...")`
macro_rules! error {
    ($status:ident, $($text:tt)+) => {
        $crate::error::Error::new($crate::error::Status::$status, format!($($text)+))
    };
}

/// Returns early with [`error!`].
macro_rules! bail {
    ($($arguments:tt)+) => {
        return Err($crate::error::error!($($arguments)+))
    };
}

pub(crate) use {bail, error};

/// How a command ends when it does not succeed.
#[derive(Debug)]
pub enum Stop {
    Error(Error),
    /// Everything has been said already.
    Reported(Status),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}
