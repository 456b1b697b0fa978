//! The files that `run` reads and writes, and the checks that keep it from destroying one.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use stream_executor::{Error, Result, Tensors, check_replaceable};

/// The program and its data, as the command line names them.
pub struct Sources {
    pub program: PathBuf,
    pub data: Vec<PathBuf>,
}

impl Args for Sources {
    fn augment_args(command: Command) -> Command {
        let path = |name| Arg::new(name).value_parser(value_parser!(PathBuf));
        let program = path("program").value_name("PROGRAM").required_unless_present("data");
        let data =
            path("data").long("data").value_name("PATH").num_args(1..).action(ArgAction::Append);
        command.arg(program.help("An ONNX model, or a program as JSON")).arg(data.help(
            "Inputs, constants or initial state: safetensors files, a sharded model's index, or a \
             model's folder; later ones win",
        ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Sources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flags = matches.get_occurrences::<PathBuf>("data").into_iter().flatten();
        let mut lists: Vec<Vec<_>> = flags.map(|paths| paths.cloned().collect()).collect();
        // In `run --data weights program`, the flag has taken the program too.
        let taken = || lists.iter_mut().rfind(|list| list.len() > 1)?.pop();
        let program = matches.get_one::<PathBuf>("program").cloned().or_else(taken);
        let program = program.ok_or_else(|| {
            clap::Error::raw(ErrorKind::MissingRequiredArgument, "no program or model is named")
        })?;
        Ok(Self { program, data: lists.concat() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|sources| *self = sources)
    }
}

/// Tells one file from another, by whatever paths they are named.
#[derive(PartialEq, Eq)]
enum Identity {
    Existing {
        device: u64,
        inode: u64,
    },
    /// The real path of its folder, with its name.
    New(PathBuf),
    /// A device such as `/dev/null`, which nothing can spoil.
    Device,
}

impl Identity {
    fn of(path: &Path) -> Self {
        match fs::metadata(path) {
            Ok(it) if it.file_type().is_char_device() => Self::Device,
            Ok(it) => Self::Existing { device: it.dev(), inode: it.ino() },
            Err(_) => {
                let real = || {
                    Some(
                        std::path::absolute(path)
                            .ok()?
                            .parent()?
                            .canonicalize()
                            .ok()?
                            .join(path.file_name()?),
                    )
                };
                Self::New(real().unwrap_or_else(|| path.to_owned()))
            }
        }
    }
}

fn are_one_file(a: &Path, b: &Path) -> bool {
    let identity = Identity::of(a);
    identity != Identity::Device && identity == Identity::of(b)
}

/// Whether some of `tensors` are read from the file at `path`.
fn is_read_for(path: &Path, tensors: &Tensors) -> bool {
    let files: HashSet<_> =
        tensors.names().filter_map(|name| tensors.get(name).ok()?.file()).collect();
    path.is_file() && files.into_iter().any(|file| are_one_file(file, path))
}

/// Where a run's results go.
pub struct Targets {
    pub out: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    /// What `out` holds now, if it is also among the data. It is saved again beside the results.
    pub kept: Tensors,
}

impl Targets {
    /// Refuses a target that cannot be written, or that is the program or the other target.
    pub fn new(out: Option<PathBuf>, trace: Option<PathBuf>, program: &Path) -> Result<Self> {
        let targets = Self { out, trace, kept: Tensors::new() };
        for (flag, path) in targets.flags() {
            check_replaceable(path)?;
            if path.is_file() && are_one_file(path, program) {
                return Err(clash(flag, path, "the program"));
            }
        }
        if let (Some(out), Some(trace)) = (&targets.out, &targets.trace)
            && are_one_file(out, trace)
        {
            return Err(clash("--trace", trace, "the file of `--out`"));
        }
        Ok(targets)
    }

    fn flags(&self) -> impl Iterator<Item = (&str, &Path)> {
        let flags = [("--out", &self.out), ("--trace", &self.trace)];
        flags.into_iter().filter_map(|(flag, path)| Some((flag, path.as_deref()?)))
    }

    /// Keeps the results from destroying the tensors of one `--data`.
    pub fn protect_data(&mut self, data: &Tensors) -> Result<()> {
        if let Some(trace) = self.trace.as_ref().filter(|path| is_read_for(path, data)) {
            return Err(clash("--trace", trace, "among the data"));
        }
        if let Some(out) = self.out.as_ref().filter(|path| is_read_for(path, data)) {
            self.kept = Tensors::open(out)?;
            // A tensor whose type cannot be read could not be saved again.
            self.kept.names().try_for_each(|name| self.kept.get(name).map(drop))?;
        }
        Ok(())
    }

    /// Keeps the results from destroying a model's external data.
    pub fn protect_weights(&self, weights: &Tensors) -> Result<()> {
        match self.flags().find(|(_, path)| is_read_for(path, weights)) {
            Some((flag, path)) => Err(clash(flag, path, "a part of the model")),
            None => Ok(()),
        }
    }

    /// Whether a report on standard output would end up inside one of them.
    pub fn takes_stdout(&self) -> bool {
        self.flags().any(|(_, path)| are_one_file(path, "/dev/stdout".as_ref()))
    }
}

fn clash(flag: &str, path: &Path, what: &str) -> Error {
    Error::argument(format!("`{flag} {}`", path.display()), format!("is {what}; name another file"))
}

pub fn is_stderr_stdout() -> bool {
    are_one_file("/dev/stderr".as_ref(), "/dev/stdout".as_ref())
}
