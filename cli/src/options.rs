//! The options that several commands share.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use stream_executor::{Device, Kind, Options, Pass, Registry, Result};

#[derive(Args)]
pub struct Plugins {
    /// Load a plugin library; it takes the place of a built-in plugin of the same name
    #[arg(long = "plugin", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Leave out the plugins that are built in
    #[arg(long)]
    pub no_builtin: bool,
}

impl Plugins {
    pub fn registry(&self) -> Result<Registry> {
        let mut registry = Registry::new();
        for file in &self.files {
            // SAFETY: the user asked for this file's code to be run.
            unsafe { registry.load(file) }?;
        }
        registry.load_from_environment()?;
        if !self.no_builtin {
            registry.register_linked()?;
        }
        Ok(registry)
    }
}

#[derive(Args)]
pub struct Target {
    /// `auto`, a platform such as `cpu`, or a device such as `rocm:1`. `run` takes a list, a,b,c
    #[arg(long, default_value = "auto")]
    device: String,
    /// Have this provider serve a kind, as in blas=example
    #[arg(long = "provider", value_name = "KIND=NAME", value_parser = provider)]
    pub providers: Vec<(Kind, String)>,
    /// The time to spend on trying algorithms out [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    tune: Option<Duration>,
    /// Give the same bits on every run, with no tuning
    #[arg(long, conflicts_with = "tune")]
    deterministic: bool,
    /// Keep convolutions from Winograd's method, which spreads a NaN or a huge pixel past its windows
    #[arg(long)]
    no_winograd: bool,
    /// Merge no thunks; the same as --skip-pass fusion
    #[arg(long)]
    no_fusion: bool,
    /// Leave one of the compiler's passes out
    #[arg(long = "skip-pass", value_name = "PASS", value_parser = pass_parser())]
    skipped_passes: Vec<Pass>,
    /// Print the program's graph to standard error, before the passes and after each
    #[arg(long)]
    dump_passes: bool,
    /// Launch thunks one by one
    #[arg(long)]
    no_graphs: bool,
}

impl Target {
    pub fn options(&self) -> Options {
        let options =
            Options::default().deterministic(self.deterministic).winograd(!self.no_winograd);
        let mut options = options.fusion(!self.no_fusion).graphs(!self.no_graphs);
        for &pass in &self.skipped_passes {
            options = options.skip_pass(pass);
        }
        if self.dump_passes {
            // A dump that cannot be written costs only the dump.
            options = options.dump_passes(|text| _ = writeln!(io::stderr(), "{text}"));
        }
        if let Some(budget) = self.tune {
            options = options.tuning_budget(budget);
        }
        options
    }

    /// The flags that were given and change how a program is run.
    pub fn flags(&self) -> Vec<String> {
        let providers =
            self.providers.iter().map(|(kind, name)| format!("--provider {kind}={name}"));
        let tune = self.tune.map(|time| format!("--tune {}", time.as_secs_f64()));
        let switches = [
            self.deterministic.then_some("--deterministic"),
            self.no_winograd.then_some("--no-winograd"),
            self.no_fusion.then_some("--no-fusion"),
            self.no_graphs.then_some("--no-graphs"),
        ];
        let switches = switches.into_iter().flatten().map(String::from);
        let passes = self.skipped_passes.iter().map(|pass| format!("--skip-pass {pass}"));
        providers.chain(tune).chain(switches).chain(passes).collect()
    }

    pub fn open(&self, registry: &Registry, kinds: &[Kind]) -> Result<Device> {
        self.with_providers(registry.open_for(&self.device, kinds)?)
    }

    /// The number of devices that [`Self::open_all`] gives.
    pub fn device_count(&self) -> usize {
        self.device.split(',').count()
    }

    pub fn open_all(
        &self,
        registry: &Registry,
        kinds: &[Kind],
        local_rank: Option<usize>,
    ) -> Result<Vec<Device>> {
        let devices = registry.open_list(&self.device, kinds, local_rank)?;
        devices.into_iter().map(|device| self.with_providers(device)).collect()
    }

    fn with_providers(&self, device: Device) -> Result<Device> {
        self.providers
            .iter()
            .try_fold(device, |device, (kind, name)| device.with_provider(kind, name))
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("expected a number of seconds, as in 30 or 0.5")
}

fn pass_parser() -> impl TypedValueParser<Value = Pass> {
    let names = Pass::ALL.iter().map(|pass| pass.name());
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

fn provider(text: &str) -> Result<(Kind, String), &'static str> {
    let (kind, name) = text.split_once('=').ok_or("expected KIND=NAME, as in blas=example")?;
    Ok((Kind::new(kind), name.to_owned()))
}
