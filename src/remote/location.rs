//! From a remote's URL to a client, with credentials from each provider's usual places.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use url::{Position, Url};

use crate::error::{Result, error};
use crate::fsx::{self, paths};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Provider {
    S3,
    Google,
    Azure,
    File,
    Http,
    HuggingFace,
}

#[derive(Clone, Debug)]
pub struct Location {
    provider: Provider,
    /// For Hugging Face, the HTTPS address that `hf://` stands for.
    url: Url,
    /// The URL without user, password or query: the only form that is ever shown or recorded.
    pub name: String,
    /// Where our objects start within the bucket or host.
    pub prefix: Key,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn read_text(path: Option<PathBuf>) -> Option<String> {
    String::from_utf8(fsx::read(&path?, 1 << 20).ok()?).ok()
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        // The text is not echoed, since a URL that does not parse cannot be cleaned of its password.
        let wrong = |why: &str| {
            error!(
                Other,
                "a remote {why}; write s3://bucket/prefix, gs://, az://, file:///folder, https:// or hf://owner/repo"
            )
        };
        let mut url =
            Url::parse(text.trim()).map_err(|problem| wrong(&format!("is not a URL ({problem})")))?;
        let provider = match url.scheme() {
            "s3" => Provider::S3,
            "gs" => Provider::Google,
            "az" => Provider::Azure,
            "file" if url.host().is_none() => Provider::File,
            "file" => return Err(wrong("names a host in its file: URL")),
            "http" | "https" => Provider::Http,
            "hf" => Provider::HuggingFace,
            other => return Err(wrong(&format!("has the unknown scheme {other}"))),
        };
        if provider != Provider::File && url.host_str().is_none_or(str::is_empty) {
            return Err(wrong("names no bucket or host"));
        }
        let name = format!(
            "{}://{}",
            url.scheme(),
            url[Position::BeforeHost..Position::AfterPath].trim_end_matches('/')
        );
        let mut path = url.path().to_owned();
        if provider == Provider::HuggingFace {
            let whole = path.trim_start_matches('/').to_owned();
            let (repository, rest) = whole.split_once('/').unwrap_or((&whole, ""));
            let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
            if repository.is_empty() {
                return Err(wrong("names no repository"));
            }
            let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
            let address = format!(
                "{}/{}/{repository}/resolve/{revision}",
                endpoint.trim_end_matches('/'),
                url.host_str().unwrap_or_default()
            );
            url = Url::parse(&address)
                .map_err(|problem| error!(Other, "HF_ENDPOINT is not a URL ({problem}); correct it"))?;
            path = rest.to_owned();
        }
        let prefix = Key::from_url_path(path)
            .map_err(|problem| error!(Other, "the remote {name} has an unusable path: {problem}"))?;
        Ok(Self { provider, url, name, prefix })
    }

    pub fn is_writable(&self) -> bool {
        !matches!(self.provider, Provider::Http | Provider::HuggingFace)
    }

    pub fn connect(&self, timeout: Duration) -> object_store::Result<Arc<dyn ObjectStore>> {
        let backoff = BackoffConfig {
            init_backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(1),
            base: 2.0,
        };
        // Transfers take as long as they take, and a slow one is retried too. Callers bound the silences.
        let retry = RetryConfig { backoff, max_retries: 3, retry_timeout: super::transfer::UPLOAD_PATIENCE };
        let client =
            ClientOptions::new().with_timeout_disabled().with_connect_timeout(timeout).with_allow_http(true);
        let bucket = self.url.host_str().unwrap_or_default();
        // The three builders have the same methods but no common trait. Options in the URL, such as
        // ?endpoint=...&region=..., override the provider's variables.
        macro_rules! cloud {
            ($builder:expr) => {{
                let mut builder = $builder.with_client_options(client).with_retry(retry);
                for (key, value) in self.url.query_pairs() {
                    // Of S3's two endpoint settings, this is the one that wins.
                    let is_endpoint = self.provider == Provider::S3 && key == "endpoint";
                    builder = builder
                        .with_config(if is_endpoint { "aws_endpoint_url_s3" } else { &key }.parse()?, value);
                }
                Arc::new(builder.build()?)
            }};
        }
        Ok(match self.provider {
            Provider::S3 => cloud!(with_aws_profile(AmazonS3Builder::from_env()).with_bucket_name(bucket)),
            Provider::Google => cloud!(GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket)),
            Provider::Azure => cloud!(MicrosoftAzureBuilder::from_env().with_container_name(bucket)),
            Provider::File => Arc::new(LocalFileSystem::new().with_fsync(true)),
            Provider::Http | Provider::HuggingFace => {
                let mut base = self.url.clone();
                let _ = (base.set_username(""), base.set_password(None));
                if self.provider == Provider::Http {
                    base.set_path("");
                }
                let client = client.with_default_headers(self.authorization());
                Arc::new(
                    HttpBuilder::new()
                        .with_url(base)
                        .with_client_options(client)
                        .with_retry(retry)
                        .build()?,
                )
            }
        })
    }

    /// The HTTP client drops this header when a redirect leads to another host.
    fn authorization(&self) -> HeaderMap {
        let value = match (self.provider, self.url.username()) {
            (Provider::HuggingFace, _) => hugging_face_token().map(|token| format!("Bearer {token}")),
            (_, "") => None,
            (_, user) => {
                let pair = format!("{user}:{}", self.url.password().unwrap_or_default());
                let pair: Vec<u8> = percent_encoding::percent_decode_str(&pair).collect();
                Some(format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(pair)))
            }
        };
        let mut value = value.and_then(|value| HeaderValue::from_str(&value).ok());
        value.iter_mut().for_each(|value| value.set_sensitive(true));
        value.map(|value| (AUTHORIZATION, value)).into_iter().collect()
    }

    /// Cleans a client's or a server's message, which may quote a URL or echo a key.
    pub fn redact(&self, message: &str) -> String {
        let is_secret = |name: &str| {
            ["KEY", "TOKEN", "SECRET", "PASSWORD", "SAS", "SIG"]
                .iter()
                .any(|word| name.to_uppercase().contains(word))
        };
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let ours = variables.filter(|(name, _)| {
            ["AWS_", "AZURE_", "GOOGLE_", "HF_"].iter().any(|provider| name.starts_with(provider))
        });
        let named = ours
            .chain(aws_profile())
            .chain(self.url.query_pairs().into_owned())
            .filter(|(name, _)| is_secret(name));
        let secrets = named
            .map(|(_, value)| value)
            .chain(self.url.password().map(str::to_owned))
            .chain(hugging_face_token());
        // A query may be a signature, ours or one that a redirect brought.
        let without_queries = message
            .split(' ')
            .map(|word| word.split_once('?').filter(|(url, _)| url.contains("://")).map_or(word, |it| it.0));
        let message = without_queries.collect::<Vec<_>>().join(" ");
        secrets
            .filter(|secret| secret.len() >= 4)
            .fold(message, |message, secret| message.replace(&secret, "***"))
    }
}

fn hugging_face_token() -> Option<String> {
    let home =
        || paths::from_env("HF_HOME").or_else(|| Some(paths::from_env("HOME")?.join(".cache/huggingface")));
    let token = variable("HF_TOKEN").or_else(|| read_text(Some(home()?.join("token"))))?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// The chosen profile in `~/.aws/config` and `~/.aws/credentials`, which `object_store` does not read.
fn aws_profile() -> HashMap<String, String> {
    let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let file = |name: &str, default: &str| {
        read_text(paths::from_env(name).or_else(|| Some(paths::from_env("HOME")?.join(default))))
    };
    let files =
        [file("AWS_CONFIG_FILE", ".aws/config"), file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")];
    files.iter().flatten().flat_map(|text| ini_section(text, &profile)).collect()
}

fn ini_section(text: &str, profile: &str) -> Vec<(String, String)> {
    let is_header = |line: &str| {
        line.strip_prefix('[')
            .and_then(|it| it.strip_suffix(']'))
            .is_some_and(|it| it.trim_start_matches("profile ").trim() == profile)
    };
    let section = text
        .lines()
        .map(str::trim)
        .skip_while(|line| !is_header(line))
        .skip(1)
        .take_while(|line| !line.starts_with('['));
    section
        .filter_map(|line| line.split_once('='))
        .map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()))
        .collect()
}

/// Fills in from the profile what the variables leave unset.
fn with_aws_profile(mut builder: AmazonS3Builder) -> AmazonS3Builder {
    let profile = aws_profile();
    let has_identity = builder.get_config_value(&S3Key::AccessKeyId).is_some()
        || variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some();
    let keys = [
        ("aws_access_key_id", S3Key::AccessKeyId),
        ("aws_secret_access_key", S3Key::SecretAccessKey),
        ("aws_session_token", S3Key::Token),
    ];
    for (name, key) in keys
        .into_iter()
        .filter(|_| !has_identity)
        .chain([("region", S3Key::Region), ("endpoint_url", S3Key::Endpoint)])
    {
        if let Some(value) = profile.get(name).filter(|_| builder.get_config_value(&key).is_none()) {
            builder = builder.with_config(key, value);
        }
    }
    builder
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_messages_hold_no_secret() {
        let location = Location::parse("https://me:hunter22@host:8443/a%20b/?token=abcdef").unwrap();
        assert_eq!((location.name.as_str(), location.prefix.as_ref()), ("https://host:8443/a%20b", "a b"));
        assert_eq!(
            location.redact("GET https://cdn/x?sig=1 said hunter22 abcdef?"),
            "GET https://cdn/x said *** ***?"
        );
        assert!(!Location::parse("ftp://me:hunter22@host").unwrap_err().message.contains("hunter22"));
    }

    #[test]
    fn a_hub_url_has_an_optional_revision_and_folder() {
        let location = Location::parse("hf://owner/repo@v2/plans").unwrap();
        assert!(
            location.url.path().ends_with("/owner/repo/resolve/v2") && location.prefix.as_ref() == "plans"
        );
        assert!(Location::parse("hf://owner/repo").unwrap().url.path().ends_with("/resolve/main"));
        assert!(Location::parse("hf://owner").is_err());
    }

    #[test]
    fn one_profile_is_read_from_an_aws_file() {
        let text = "[default]\nregion = a\n[profile ci]\r\nregion=b\n[other]\nregion = c";
        assert_eq!(ini_section(text, "ci"), [("region".into(), "b".into())]);
    }
}
