//! The `cache` subcommands.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use super::Output;
use super::cards::{self, Card};
use crate::cache::Cache;
use crate::cache::prune::{Cause, DEFAULT_PIN_AGE, Policy};
use crate::cache::survey::Surveyed;
use crate::error::{Error, Result, Stop, bail, error};
use crate::provision::job::Job;
use crate::provision::obtain::Search;
use crate::provision::{self, Context, adopt};
use crate::remote::{RemoteSettings, Remotes};
use crate::settings::values::{ByteSize, Switch, Time, on};
use crate::settings::{CacheFlags, RemoteFlags, RequestFlags, RunFlags, Settings};
use crate::{parallel, report, text};

#[derive(Subcommand)]
pub enum CacheAction {
    /// Show each model's plans: their ranges, target, size, last use and who links them
    List(List),
    /// Read every plan and check it against its digest
    Verify(Verify),
    /// Remove plans that no repository links, least recently used first, and what killed runs left behind
    Prune(Prune),
    /// Adopt an existing plan for the request given, on your word that it was built for it
    Import(Import),
    /// Upload cached plans and timing caches to the first remote that can be written
    Push(Push),
    /// Download the plans for the request given, without building or publishing
    Pull(Pull),
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    cache: CacheFlags,
    /// Only this model's plans
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    /// Print one self-contained web page that draws each plan's ranges
    #[arg(long, conflicts_with = "json")]
    html: Option<Switch>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    cache: CacheFlags,
    /// Move damaged entries out of the way
    #[arg(long)]
    set_aside: Option<Switch>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Prune {
    #[command(flatten)]
    cache: CacheFlags,
    /// Remove plans until the rest fit this size, such as 50GiB [default: the manifest's cache_max_size]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<ByteSize>,
    /// Remove plans that have not been used for this long, such as 30d
    #[arg(long, value_name = "TIME")]
    older_than: Option<Time>,
    /// Remove plans whose place a later build has taken
    #[arg(long)]
    superseded: Option<Switch>,
    /// How long a link that cannot be checked from here protects its plan [default: 30d]
    #[arg(long, value_name = "TIME")]
    pin_age: Option<Time>,
    /// Say what would go, and remove nothing
    #[arg(long)]
    dry_run: Option<Switch>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Import {
    /// The plan, which is copied and left as it is
    #[arg(value_name = "PLAN")]
    plan: PathBuf,
    #[command(flatten)]
    request: RequestFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Push {
    #[command(flatten)]
    cache: CacheFlags,
    /// Only this model's plans
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteFlags,
}

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    request: RequestFlags,
    #[command(flatten)]
    output: Output,
}

impl CacheAction {
    pub fn run(self) -> Result<(), Stop> {
        match self {
            Self::List(list) => Ok(list.run()?),
            Self::Verify(verify) => Ok(verify.run()?),
            Self::Prune(prune) => Ok(prune.run()?),
            Self::Import(import) => Ok(import.run()?),
            Self::Push(push) => Ok(push.run()?),
            Self::Pull(pull) => pull.run(),
        }
    }
}

impl Output {
    fn line(&self, event: &str, fields: &serde_json::Value, text: String) {
        if self.select() { report::json(event, fields) } else { report::lines(&[text]) }
    }
}

fn open(flags: CacheFlags) -> Result<Cache> {
    Ok(Cache::new(&Settings::without_models(flags, RemoteFlags::default())?.cache))
}

fn entries_of(cache: &Cache, models: &[String]) -> Result<Vec<Surveyed>> {
    let survey = cache.survey()?;
    survey.unreadable.iter().for_each(|(path, problem)| {
        report::warn(format!("the record {} is unusable: {problem}", path.display()))
    });
    Ok(survey
        .entries
        .into_iter()
        .filter(|it| models.is_empty() || models.contains(&it.entry.record.notes.model))
        .collect())
}

impl List {
    fn run(self) -> Result<()> {
        let cache = open(self.cache)?;
        let cards = cards::sorted(entries_of(&cache, &self.models)?.iter().map(Card::new).collect());
        if on(self.html) {
            report::data(cards::html(&cards, cache.root())?);
        } else if self.output.select() {
            cards.iter().for_each(|card| report::json("plan", card));
        } else {
            report::lines(&cards::terminal(&cards, cache.root()));
        }
        Ok(())
    }
}

impl Verify {
    fn run(self) -> Result<()> {
        let (cache, set_aside) = (open(self.cache)?, on(self.set_aside));
        let survey = cache.survey()?;
        let verdicts = parallel::map(&survey.entries, |it| cache.verify(&it.entry));
        let mut unresolved = 0;
        let mut tell = |path: &std::path::Path, problem: Option<String>, moved_to: Option<PathBuf>| {
            unresolved += usize::from(problem.is_some() && moved_to.is_none());
            let moved = moved_to
                .as_ref()
                .map_or(String::new(), |folder| format!("; set aside in {}", folder.display()));
            let text = problem.as_ref().map_or_else(
                || format!("ok       {}", path.display()),
                |problem| format!("DAMAGED  {problem}{moved}"),
            );
            let fields = json!({
                "path": path.to_string_lossy(),
                "ok": problem.is_none(),
                "problem": problem,
                "set_aside": moved_to.is_some(),
            });
            self.output.line("verified", &fields, text);
        };
        for (Surveyed { entry, .. }, verdict) in survey.entries.iter().zip(verdicts) {
            match verdict {
                Ok(Ok(())) => tell(&entry.path, None, None),
                Ok(Err(damage)) => {
                    tell(&entry.path, Some(damage), set_aside.then(|| cache.set_aside(entry)).transpose()?)
                }
                // Failing to read a plan says nothing against it, so it stays where it is.
                Err(problem) => tell(&entry.path, Some(problem.to_string()), None),
            }
        }
        for (path, problem) in &survey.unreadable {
            let moved_to = set_aside.then(|| cache.set_aside_files(&[path])).transpose()?;
            tell(path, Some(format!("the record {} is unusable: {problem}", path.display())), moved_to);
        }
        if unresolved > 0 {
            bail!(
                Other,
                "{unresolved} entries in {} failed the check; \
                 no run will use them, and --set-aside moves the damaged ones away",
                cache.root().display()
            );
        }
        report::note(format!(
            "checked {} entries in {}",
            survey.entries.len() + survey.unreadable.len(),
            cache.root().display()
        ));
        Ok(())
    }
}

impl Prune {
    fn run(self) -> Result<()> {
        let settings = Settings::without_models(self.cache, RemoteFlags::default())?;
        let policy = Policy {
            max_size: self.max_size.map(|size| size.0).or(settings.cache_max_size),
            older_than: self.older_than.map(|time| time.0),
            superseded: on(self.superseded),
            pin_age: self.pin_age.map_or(DEFAULT_PIN_AGE, |time| time.0),
        };
        let dry_run = on(self.dry_run);
        let outcome = Cache::new(&settings.cache).prune(&policy, dry_run, None)?;
        let verb = if dry_run { "would remove" } else { "removed" };
        for removal in &outcome.removed {
            let why = match removal.cause {
                Cause::Superseded => "superseded",
                Cause::Age => "unused for too long",
                Cause::Size => "over the size",
                Cause::NoRecord => "it has no record",
            };
            let fields = json!({
                "plan": removal.path.to_string_lossy(),
                "size": removal.size,
                "cause": removal.cause,
                "dry_run": dry_run,
            });
            self.output.line(
                "pruned",
                &fields,
                format!("{verb} {} ({}, {why})", removal.path.display(), text::bytes(removal.size)),
            );
        }
        let freed = outcome.removed.iter().fold(0, |sum, it| it.size.saturating_add(sum));
        let [freed, remaining, pinned] =
            [freed, outcome.remaining_bytes, outcome.pinned_bytes].map(text::bytes);
        report::note(format!(
            "{verb} {freed}, leaving {remaining}, of which {pinned} is in use by repositories"
        ));
        Ok(())
    }
}

impl Import {
    fn run(self) -> Result<()> {
        self.output.select();
        let settings = Settings::new(self.request, RunFlags::default())?;
        let requests = settings.requests()?;
        let [(_, request)] = &requests[..] else {
            bail!(
                Other,
                "a plan is for one model, but {} are selected; choose one with --model",
                requests.len()
            )
        };
        let cache = Cache::new(&settings.cache);
        let context = Context::new(&settings, &cache)?;
        let job = Job::unpublished(&context, request.as_ref().map_err(Error::clone)?)?;
        let entry = adopt::import(&context, &job, &self.plan)?;
        cache.save_memos([]);
        let (precision, profiles) =
            (entry.record.identity.precision, crate::profile::describe(&entry.record.profiles));
        let text =
            format!("imported {} as {precision} b{} {profiles}", entry.path.display(), entry.record.batch);
        self.output.line(
            "imported",
            &json!({ "model": job.name, "plan": entry.path.to_string_lossy() }),
            text,
        );
        Ok(())
    }
}

impl Push {
    fn run(self) -> Result<()> {
        let settings = Settings::without_models(self.cache, self.remote)?;
        let remotes = Remotes::new(&RemoteSettings { push: true, ..settings.remote })?;
        let cache = Cache::new(&settings.cache);
        let mut damaged = 0;
        // Our signature must not vouch for a stranger's engine, or a download that our own keys would refuse.
        let is_ours_to_share =
            |it: &&Surveyed| !it.superseded && it.entry.local.prebuilt.is_none() && remotes.trusts(&it.entry);
        for Surveyed { entry, .. } in entries_of(&cache, &self.models)?.iter().filter(is_ours_to_share) {
            if let Err(problem) = cache.check(entry) {
                report::warn(format!("{problem}; it is not pushed"));
                damaged += 1;
                continue;
            }
            let (remote, uploaded) = remotes.push(entry)?;
            let text = format!(
                "{} {remote}: {}",
                if uploaded { "pushed to" } else { "already in" },
                entry.path.display()
            );
            self.output.line(
                "pushed",
                &json!({ "plan": entry.path.to_string_lossy(), "remote": remote, "uploaded": uploaded }),
                text,
            );
        }
        for key in cache.timing_cache_keys()? {
            cache.timing_cache(&key).map_or(Ok(()), |bytes| remotes.push_timing_cache(&key, &bytes))?;
        }
        if damaged > 0 {
            Err(error!(Other, "{damaged} damaged plans were not pushed; run `cache verify --set-aside`"))
        } else {
            Ok(())
        }
    }
}

impl Pull {
    fn run(mut self) -> Result<(), Stop> {
        self.output.select();
        (self.request.model.no_build, self.request.model.force) = (Some(Switch(true)), Some(Switch(false)));
        let mut settings = Settings::new(self.request, RunFlags::default())?;
        settings.remote.push = false;
        let cache = Cache::new(&settings.cache);
        let context = Context::new(&settings, &cache)?;
        let pull = |request| {
            let job = Job::unpublished(&context, request)?;
            let key = job.recipe.timing_key();
            let found = Search::new(&context, &job, None, Default::default()).run();
            if cache.timing_cache(&key).is_none() {
                context.remotes.timing_cache(&key)?.inspect(|bytes| cache.save_timing_cache(&key, bytes));
            }
            found.map(drop)
        };
        let (requests, mut stop) = (settings.requests()?, None);
        for (name, request) in &requests {
            if let Err(error) = request.as_ref().map_err(Error::clone).and_then(pull) {
                stop = stop.or(Some(provision::fail(name, error)));
                crate::signals::check()?;
            }
        }
        stop.map_or(Ok(()), Err)
    }
}
