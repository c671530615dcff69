//! Has a running Triton serve what was published. Neither a 200 nor READY proves that it does: both
//! are also the answer after a failed reload. Only the live config does.

use std::time::{Duration, Instant};

use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use url::Url;

use crate::error::{Result, bail, error};
use crate::report::progress::Activity;
use crate::{network, signals, text};

pub struct Server {
    base: Url,
    timeout: Duration,
    client: Client,
    runtime: &'static tokio::runtime::Runtime,
}

/// The part of a model's config that a run can change.
#[derive(Debug, Deserialize)]
pub struct Live {
    #[serde(default)]
    pub max_batch_size: u64,
    #[serde(default)]
    pub default_model_filename: String,
}

impl Server {
    pub fn new(base: &Url, timeout: Duration) -> Result<Self> {
        let runtime = network::runtime()?;
        let client = Client::builder().timeout(timeout).connect_timeout(Duration::from_secs(10));
        // A plain-HTTP server must be reachable from an image that has no certificates.
        let client = if base.scheme() == "http" { client.tls_certs_only([]) } else { client };
        let client = client
            .build()
            .map_err(|problem| error!(Other, "cannot set up HTTP: {}", network::explain(&problem)))?;
        Ok(Self { base: base.clone(), timeout, client, runtime })
    }

    fn request(&self, method: Method, route: &str) -> Result<(StatusCode, String)> {
        let url = format!("{}/v2/{route}", self.base.as_str().trim_end_matches('/'));
        let answer = self.runtime.block_on(async {
            let response = self.client.request(method, url).send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.text().await?))
        });
        answer.map_err(|problem| {
            let (place, problem) =
                (self.base.origin().ascii_serialization(), network::explain(&problem.without_url()));
            error!(
                Other,
                "the plan is published, but Triton at {place} does not answer: {problem}; check --reload"
            )
        })
    }

    /// The config that a model is being served with; `None` if it is not loaded.
    pub fn live(&self, model: &str) -> Result<Option<Live>> {
        let (status, body) = self.request(Method::GET, &format!("models/{model}/config"))?;
        Ok(serde_json::from_str(&body).ok().filter(|_| status.is_success()))
    }

    /// Loads a model, or in poll mode waits for it, until its live config is `wanted`.
    pub fn load(&self, model: &str, wanted: impl Fn(&Live) -> bool) -> Result<()> {
        let is_live = || Ok::<_, crate::error::Error>(self.live(model)?.is_some_and(|live| wanted(&live)));
        if is_live()? {
            return Ok(());
        }
        let (status, body) = self.request(Method::POST, &format!("repository/models/{model}/load"))?;
        let polls = status == StatusCode::SERVICE_UNAVAILABLE || body.contains("polling is enabled");
        if !polls && !status.is_success() {
            let reason = serde_json::from_str::<serde_json::Value>(&body)
                .ok()
                .and_then(|it| Some(it["error"].as_str()?.to_owned()));
            bail!(
                Other,
                "Triton refused to load {model} ({status}): {}; see the server's log",
                reason.unwrap_or(body)
            );
        }
        let (start, mut activity) =
            (Instant::now(), Activity::new(format!("waiting for Triton to serve {model}")));
        while !is_live()? {
            if !polls {
                bail!(
                    Other,
                    "Triton accepted the load of {model} but serves another config; \
                     check that it reads this repository, and see its log"
                );
            }
            if start.elapsed() >= self.timeout {
                bail!(
                    Other,
                    "Triton is not serving the new {model} after {}; see its log, start it with \
                     --model-control-mode=poll or explicit, or raise --reload-timeout",
                    text::duration(self.timeout)
                );
            }
            signals::sleep(Duration::from_millis(100))?;
            activity.tick();
        }
        Ok(())
    }
}
