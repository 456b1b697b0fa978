//! Names what a photo shows, with a ResNet.

mod support {
    pub mod hub;
    pub mod labels;
    pub mod photo;
    pub mod upright;
}

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use stream_executor::{DType, DType::F32, ProgramBuilder, Registry, Tensors};
use stream_executor_examples::command::{exit_code, float_type};
use stream_executor_examples::resnet::ResNet;
use support::{hub, labels, photo};

/// Names what a photo shows, with a ResNet
#[derive(Parser)]
struct Options {
    /// A JPEG, PNG or WebP file
    photo: PathBuf,
    /// A hub name such as timm/resnet18.a1_in1k, a folder, or a safetensors file
    #[arg(long, default_value = "timm/resnet50.a1_in1k")]
    model: String,
    /// Class names, one a line or as a config.json with id2label [default: ImageNet's, downloaded]
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "f32", value_parser = float_type)]
    dtype: DType,
    /// `auto`, a platform, or PLATFORM:INDEX
    #[arg(long, default_value = "auto")]
    device: String,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let photo = photo::load(&options.photo)
        .with_context(|| format!("cannot read the photo {}", options.photo.display()))?;
    let checkpoint = Tensors::open(hub::fetch(&options.model, hub::WEIGHTS)?)?;
    let model = ResNet::infer(&checkpoint)
        .with_context(|| format!("cannot use {} as a ResNet", options.model))?;
    let names = match &options.labels {
        Some(path) => labels::read(path, model.classes())?,
        None => imagenet_names(model.classes()),
    };

    let p = ProgramBuilder::new();
    let logits = model.logits(p.input("image", options.dtype, photo.shape()));
    p.output("odds", logits.cast(F32).softmax());
    let program = p.build()?;

    let device = Registry::discover()?.open_for(&options.device, &program.kinds())?;
    eprintln!("ResNet-{} in {} on {device}", model.depth(), options.dtype);
    let mut classify = program.initialize(&device, &model.weights(&checkpoint)?)?;

    let image = device.upload_tensor(&photo.convert(options.dtype)?)?;
    let mut odds = device.zeros(F32, model.classes())?;
    classify.execute(&device.stream()?, &[("image", &image)], &mut [("odds", &mut odds)])?;

    let mut ranking: Vec<_> = odds.to_vec::<f32>()?.into_iter().zip(names).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (odds, name) in ranking.iter().take(5) {
        writeln!(io::stdout(), "{:5.1}%  {name}", 100.0 * odds)?;
    }
    Ok(())
}

/// timm's models come without the names of their classes, so these are another model's.
fn imagenet_names(classes: usize) -> Vec<String> {
    let config = hub::fetch("microsoft/resnet-50", "config.json");
    config.and_then(|path| labels::read(&path, classes)).unwrap_or_else(|error| {
        eprintln!("note: without --labels FILE, classes are shown by index: {error:#}");
        (0..classes).map(|class| format!("class {class}")).collect()
    })
}
