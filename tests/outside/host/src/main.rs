//! `classifier [BACKEND [SPARE]...]` classifies two samples on a backend such as `rocm:1`.

mod classifier;
mod session;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use classifier::Classifier;
use stream_executor::{Registry, Result};

fn run(backends: &[String]) -> Result<()> {
    let registry = Registry::discover()?;
    let (first, spares) = backends.split_first().map_or(("auto", &[][..]), |(a, b)| (a, b));
    let spares: Vec<_> = spares.iter().map(String::as_str).collect();
    let mut classifier = Classifier::new(&registry, first, &spares)?;

    let scores = classifier.classify(&[[2.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 2.0]])?;
    println!("{}: {scores:.2?}", classifier.device().name());
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
