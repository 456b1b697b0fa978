//! The files that `run` reads and writes, and the checks that keep it from destroying one.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use stream_executor::{
    Error, Job, Result, Tensors, check_replaceable, is_named_as_index, is_written_in_place,
    preferred_files, replaced_path,
};
use stream_executor_onnx::Model;

use crate::replicas::own_path;

pub const STDOUT: &str = "/dev/stdout";
pub const STDERR: &str = "/dev/stderr";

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
        let taken = || {
            let candidates = lists.iter_mut().filter(|list| list.len() > 1);
            candidates
                .max_by_key(|list| list.last().is_some_and(|it| is_named_as_program(it)))?
                .pop()
        };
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

fn is_named_as_program(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "json" || it == "onnx") && !is_named_as_index(path)
}

impl Sources {
    /// Refuses weights in the place of the program.
    pub fn check_program(&self) -> Result<()> {
        if self.program.is_dir() || is_named_as_index(&self.program) {
            let reason = "it is a folder or an index; name a program or an ONNX file, and give weights with `--data`";
            return Err(Error::program(self.program.display().to_string(), reason));
        }
        Ok(())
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
            Err(_) => Self::New(replaced_path(path).unwrap_or_else(|| path.to_owned())),
        }
    }
}

fn are_one_file(a: &Path, b: &Path) -> bool {
    let identity = Identity::of(a);
    identity != Identity::Device && identity == Identity::of(b)
}

fn is_among<'a>(path: &Path, mut files: impl Iterator<Item = &'a Path>) -> bool {
    path.is_file() && files.any(|file| are_one_file(file, path))
}

/// Whether a new file at `target` would be read in place of the weights, by a later `--data` of the
/// folder that `data` is or is the index of.
fn would_hide(target: &Path, data: &Path) -> bool {
    let folder = if is_named_as_index(data) { data.with_file_name(".") } else { data.to_owned() };
    preferred_files(&folder).any(|file| are_one_file(target, &file))
}

/// Where a run's results go.
#[derive(Default)]
pub struct Targets {
    /// The job that this process is part of. Its rank stands for `{rank}` in paths.
    pub job: Option<Job>,
    pub out: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    /// What `out` holds now, if it is also among the data. It is saved again beside the results.
    pub kept: Tensors,
}

impl Targets {
    /// Refuses a target that cannot be written, or that is the program or the other target.
    pub fn new(
        out: Option<&Path>,
        trace: Option<&Path>,
        program: &Path,
        job: Option<Job>,
    ) -> Result<Self> {
        let [out, trace] = [out, trace].map(|path| Some(own_path(path?, job.as_ref())));
        let targets = Self { job, out, trace, kept: Tensors::new() };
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

    /// Keeps the results from destroying `data`, which one `--data` has opened from `path`.
    pub fn protect_data(&mut self, path: &Path, data: &Tensors) -> Result<()> {
        if let Some(trace) = self.trace.as_ref().filter(|it| is_among(it, data.files())) {
            return Err(clash("--trace", trace, "among the data"));
        }
        let hides = |target| !is_among(target, data.files()) && would_hide(target, path);
        if let Some((flag, target)) = self.flags().find(|&(_, target)| hides(target)) {
            return Err(clash(
                flag,
                target,
                "the name that would hide the other files of that folder",
            ));
        }
        let Some(out) = &self.out else { return Ok(()) };
        if is_among(out, data.files()) {
            if is_written_in_place(out) {
                return Err(clash("--out", out, "a stream to a file that is among the data"));
            }
            self.kept = Tensors::open_to_rewrite(out)?;
        }
        Ok(())
    }

    /// Keeps the results from destroying a model's external data.
    pub fn protect_model(&self, model: &Model) -> Result<()> {
        let files = || model.external_files().iter().map(PathBuf::as_path);
        match self.flags().find(|(_, path)| is_among(path, files())) {
            Some((flag, path)) => Err(clash(flag, path, "a part of the model")),
            None => Ok(()),
        }
    }

    /// Whether any other output to `stream`, [`STDOUT`] or [`STDERR`], would end up inside a target.
    pub fn takes(&self, stream: &str) -> bool {
        self.flags().any(|(_, path)| are_one_file(path, stream.as_ref()))
    }
}

fn clash(flag: &str, path: &Path, what: &str) -> Error {
    Error::argument(format!("`{flag} {}`", path.display()), format!("is {what}; name another file"))
}
