//! `stream-executor check`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};
use stream_executor::check::{Outcome, Reproduction, Suite};
use stream_executor::{Device, Error, Registry, Result, replace_file};

use crate::options::{Plugins, Target};
use crate::{Report, progress};

/// One fault tends to fail many cases, and a few of their programs are enough to read.
const MAX_PROGRAMS_SHOWN: usize = 3;
const MAX_UNSUPPORTED_SHOWN: usize = 5;

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    target: Target,
    /// Run only the cases whose name contains this, as in gemm/ or /bf16
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Also run the cases past 2^31 elements, which need 4 to 17 GiB of device memory
    #[arg(long)]
    large: bool,
    /// Write each failing program, its data and its expected results under this folder
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
}

impl Check {
    pub fn run(&self, registry: &Registry, plugins: &Plugins) -> Result<Report> {
        let device = self.target.open(registry, &[])?;
        let device = device.with_options(self.target.options());
        let suite = self.suite()?;
        self.save.as_deref().map_or(Ok(()), create_folder)?;
        let total = suite.names().len();
        let report = suite.run_with_progress(&device, |position, name| {
            progress::show(&format!("[{}/{total}] {name}", position + 1));
        });
        progress::show("");

        let mut cases = Vec::new();
        for (name, outcome) in report.outcomes() {
            let mut case = Case { name, outcome, program: None, command: None };
            if let Outcome::Failed(failure) = outcome
                && let Some(reproduction) = &failure.reproduction
            {
                let program = case.program.insert(reproduction.program.to_json()?);
                if let Some(root) = &self.save {
                    let folder = root.join(name.replace('/', "-"));
                    save(reproduction, program, &folder)?;
                    case.command = Some(self.command(reproduction, &folder, &device, plugins));
                }
            }
            cases.push(case);
        }
        let mut text = format!("{}{device}: {}\n", details(&cases), report.summary());
        if !report.is_success() && report.failed() == 0 {
            text += "the device computed no case, so this proves nothing; `devices` says what it lacks\n";
        }
        Ok(Report {
            text,
            json: json!({
                "device": device.name(),
                "passed": report.passed(),
                "failed": report.failed(),
                "unsupported": report.unsupported(),
                "skipped": report.skipped(),
                "cases": cases.iter().map(Case::json).collect::<Vec<_>>(),
            }),
            failed: !report.is_success(),
        })
    }

    fn suite(&self) -> Result<Suite> {
        let mut suite = Suite::standard();
        if self.large {
            suite = suite.with_large();
        }
        let kinds: Vec<_> = self.target.providers.iter().map(|(kind, _)| kind.clone()).collect();
        if !kinds.is_empty() {
            suite = suite.of_kinds(&kinds);
        }
        suite = suite.matching(self.filter.as_deref().unwrap_or_default());
        if suite.names().len() == 0 {
            // A typing mistake must not look like a pass.
            let reason = "leave no case to run; names look like gemm/tiles/f16";
            return Err(Error::argument("the options", reason));
        }
        Ok(suite)
    }

    /// The command that runs a saved case as this one did.
    fn command(
        &self,
        reproduction: &Reproduction,
        folder: &Path,
        device: &Device,
        plugins: &Plugins,
    ) -> String {
        let file = |name: &str| shell_word(&folder.join(name).to_string_lossy());
        let mut command = format!(
            "stream-executor run {} --data {} --out {} --device {}",
            file("program.json"),
            file("data.safetensors"),
            file("found.safetensors"),
            shell_word(device.name()),
        );
        if reproduction.executions > 1 {
            command += &format!(" --repeat {}", reproduction.executions);
        }
        for (kind, name) in &self.target.providers {
            command += &format!(" --provider {}", shell_word(&format!("{kind}={name}")));
        }
        for file in &plugins.files {
            command += &format!(" --plugin {}", shell_word(&file.to_string_lossy()));
        }
        if plugins.no_builtin {
            command += " --no-builtin";
        }
        command
    }
}

/// A case that has run.
struct Case<'a> {
    name: &'a str,
    outcome: &'a Outcome,
    /// The JSON of the case's program, if the case failed and has a program.
    program: Option<String>,
    /// The command line that runs the program, if the program was saved.
    command: Option<String>,
}

impl Case<'_> {
    fn json(&self) -> Value {
        let (outcome, reason) = match self.outcome {
            Outcome::Passed => ("passed", None),
            Outcome::Failed(failure) => ("failed", Some(&failure.reason)),
            Outcome::Unsupported(reason) => ("unsupported", Some(reason)),
            Outcome::Skipped(reason) => ("skipped", Some(reason)),
        };
        let program = self.program.as_ref().and_then(|text| text.parse::<Value>().ok());
        json!({
            "name": self.name,
            "outcome": outcome,
            "reason": reason,
            "program": program,
            "command": self.command,
        })
    }
}

/// The cases that did not pass, for people.
fn details(cases: &[Case<'_>]) -> String {
    let mut text = String::new();
    let mut unsaved = 0;
    let mut unsupported = 0;
    for Case { name, outcome, program, command } in cases {
        match outcome {
            Outcome::Passed => {}
            Outcome::Failed(failure) => text += &format!("FAILED {name}: {}\n", failure.reason),
            Outcome::Skipped(reason) => text += &format!("skipped {name}: {reason}\n"),
            Outcome::Unsupported(reason) => {
                unsupported += 1;
                if unsupported <= MAX_UNSUPPORTED_SHOWN {
                    text += &format!("unsupported {name}: {reason}\n");
                }
            }
        }
        if let Some(command) = command {
            text += &format!("  {command}\n");
        } else if let Some(program) = program {
            unsaved += 1;
            if unsaved <= MAX_PROGRAMS_SHOWN {
                text += program;
            }
        }
    }
    if unsupported > MAX_UNSUPPORTED_SHOWN {
        text += "--json lists every unsupported case\n";
    }
    if unsaved > 0 {
        text += "--save DIR writes every failing program with its data, ready for `run`\n";
    }
    text
}

fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, cause))
}

fn save(reproduction: &Reproduction, program: &str, folder: &Path) -> Result<()> {
    create_folder(folder)?;
    replace_file(&folder.join("program.json"), |mut file| file.write_all(program.as_bytes()))?;
    reproduction.data.save(folder.join("data.safetensors"))?;
    reproduction.expected.save(folder.join("expected.safetensors"))
}

fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:=".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
