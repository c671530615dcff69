//! The command line: parsing, dispatch, and the exit status.

mod cache;
mod cards;
mod doctor;
mod init;
mod inspect;
mod internal;
mod variables;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Arg, Args, Command, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::error::{Error, Result, Status, Stop, error};
use crate::settings::values::{Switch, on};
use crate::settings::{Manifest, RequestFlags, RunFlags, Settings};
use crate::{provision, report, signals};

const NAME: &str = "triton-provision";

const AFTER_HELP: &str = "\
Examples:
  triton-provision --onnx yolo.onnx --batch 8 --triton-repo /models
  triton-provision --manifest triton-provision.yaml -- tritonserver --model-repository=/models

Every flag is also a variable, TRITON_PROVISION_<FLAG>. A flag beats a variable, which beats the
manifest. A switch takes a value too: --force=false.

Exit status:
  0 done             2 no ONNX found    4 the build failed    6 invalid model, manifest or config
  1 usage or other   3 several found    5 a miss, and building is not allowed or not possible";

/// Reuse or build a TensorRT plan for each ONNX model, publish it into a Triton model repository, and start the server
#[derive(Parser)]
#[command(name = NAME, version, after_help = AFTER_HELP, args_conflicts_with_subcommands = true, max_term_width = 110)]
#[command(override_usage = "triton-provision [OPTIONS] [-- <CMD>...]\n       triton-provision <COMMAND>")]
struct Cli {
    #[command(subcommand)]
    subcommand: Option<Action>,
    #[command(flatten)]
    provision: Provision,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
struct Provision {
    #[command(flatten)]
    request: RequestFlags,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    output: Output,
    /// After success, become this command, usually tritonserver
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
struct Output {
    /// Print JSON Lines instead of text
    #[arg(long, help_heading = None::<&str>)]
    json: Option<Switch>,
}

impl Output {
    /// Returns whether that is JSON.
    fn select(&self) -> bool {
        report::use_json(on(self.json));
        on(self.json)
    }
}

#[derive(Subcommand)]
enum Action {
    /// Write a commented manifest for ONNX files
    Init(init::Init),
    /// Show a model's signature, a plan's header and record, or an adapter's rank and targets
    Inspect(inspect::Inspect),
    /// Show the GPU, TensorRT, builders, cache and repository that a run would use, and what is wrong with them
    Doctor(Box<doctor::Doctor>),
    /// List, verify, prune, import, push or pull cached plans
    #[command(subcommand)]
    Cache(Box<cache::CacheAction>),
    /// Print the manifest's JSON Schema
    Schema,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    #[command(subcommand, hide = true)]
    Internal(internal::Internal),
}

/// The whole interface, for help, completions and the manual.
pub fn command() -> Command {
    fn prepare(command: Command) -> Command {
        command.mut_args(|arg| variables::document(switch(arg))).mut_subcommands(prepare)
    }
    prepare(Cli::command())
}

/// A switch may take a value, so that a flag can turn off what a variable or the manifest turns on.
fn switch(arg: Arg) -> Arg {
    if arg.get_value_parser().type_id() == std::any::TypeId::of::<Switch>() {
        arg.num_args(0..=1).require_equals(true).default_missing_value("true").value_name("BOOL")
    } else {
        arg
    }
}

pub fn main() -> ExitCode {
    signals::install();
    let status = match run(std::env::args_os().collect()) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Stop::Reported(status)) => status,
        Err(Stop::Error(error)) => {
            report::error(&error);
            error.status
        }
    };
    // A failure that a signal caused, in a builder for one, is that signal's.
    ExitCode::from(signals::check().err().map_or(status, |signal| signal.status).code())
}

fn run(arguments: Vec<OsString>) -> Result<(), Stop> {
    // A warm start does not pay for describing the subcommands. Help and errors need the whole.
    let quick = Provision::augment_args(Command::new(NAME)).mut_args(switch).args_override_self(true);
    if arguments.get(1).is_none_or(|first| first.as_encoded_bytes().starts_with(b"-")) {
        let (arguments, _) = variables::add(&quick, arguments.clone());
        if let Ok(provision) =
            quick.try_get_matches_from(arguments).and_then(|mut it| Provision::from_arg_matches_mut(&mut it))
        {
            return provision.run();
        }
    }
    let whole = command().args_override_self(true);
    let (arguments, sources) = variables::add(&whole, arguments);
    let cli =
        match whole.try_get_matches_from(arguments).and_then(|mut it| Cli::from_arg_matches_mut(&mut it)) {
            Ok(cli) => cli,
            Err(help) if matches!(help.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) => {
                // A reader that has seen enough is no failure.
                let _ = help.print();
                return Ok(());
            }
            Err(problem) => return Err(usage_error(&problem, &sources).into()),
        };
    match cli.subcommand {
        None => cli.provision.run()?,
        Some(Action::Init(init)) => init.run()?,
        Some(Action::Inspect(inspect)) => inspect.run()?,
        Some(Action::Doctor(doctor)) => doctor.run()?,
        Some(Action::Cache(action)) => action.run()?,
        Some(Action::Schema) => report::data(format!("{:#}", Manifest::json_schema())),
        Some(Action::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), NAME, &mut script);
            report::data(String::from_utf8_lossy(&script));
        }
        Some(Action::Internal(internal)) => internal.run()?,
    }
    Ok(())
}

/// Clap's message in our form, and with the variable to blame if it was one.
fn usage_error(problem: &clap::Error, sources: &variables::Sources) -> Error {
    let text = problem.render().to_string();
    // Clap's advice to put an unknown word after `--` would have it run as the server.
    let mut lines = text.lines().filter(|line| !line.trim().is_empty() && !line.contains("as a value, use"));
    let first = match problem.kind() {
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => "a command is missing",
        _ => lines.next().unwrap_or_default().trim_start_matches("error: "),
    };
    let variable =
        sources.blame(problem).map_or(String::new(), |name| format!(" (from the variable {name})"));
    Error {
        details: lines.map(str::to_owned).collect(),
        ..Error::new(Status::Other, format!("{first}{variable}"))
    }
}

impl Provision {
    fn run(self) -> Result<(), Stop> {
        self.output.select();
        let settings = Settings::new(self.request, self.run)?;
        provision::run(&settings)?;
        signals::check()?;
        let Some((program, arguments)) = self.command.split_first().filter(|_| !settings.dry_run) else {
            return Ok(());
        };
        // The server keeps our process id, so in a container it is PID 1 and gets the signals.
        let problem = std::process::Command::new(program).args(arguments).exec();
        Err(error!(
            Other,
            "the repository is ready, but {} cannot be started: {problem}; check the command after --",
            program.display()
        )
        .into())
    }
}
