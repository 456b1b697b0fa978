//! ResNets of any depth, with the tensor names of timm and torchvision.
//!
//! Each batch norm is folded into its convolution on the host, so that a convolution with its
//! bias, shortcut and ReLU is one thunk.

use anyhow::{Result, bail, ensure};
use stream_executor::program::{Call, op};
use stream_executor::{Activation::Relu, DType::F32, Tensor, Tensors, Value};

/// The height and width of the images that the models were trained on.
pub const IMAGE_SIZE: usize = 224;

const NORM_EPSILON: f32 = 1e-5;

/// The architecture of a network.
#[derive(Debug)]
pub struct ResNet {
    stem: Conv,
    blocks: Vec<Block>,
    classes: usize,
}

#[derive(Debug)]
struct Block {
    path: Vec<Conv>,
    shortcut: Option<Conv>,
}

/// A convolution and the batch norm after it.
#[derive(Debug)]
struct Conv {
    name: String,
    /// As PyTorch has it: filters, channels, height, width.
    shape: [usize; 4],
    stride: usize,
}

impl ResNet {
    /// ResNet-50 with 1,000 classes.
    pub fn resnet50() -> Self {
        let mut blocks = Vec::new();
        let mut channels = 64;
        for (layer, width, count) in [(1, 64, 3), (2, 128, 4), (3, 256, 6), (4, 512, 3)] {
            for index in 0..count {
                let conv = |part: &str, filters, channels, size| Conv {
                    name: format!("layer{layer}.{index}.{part}"),
                    shape: [filters, channels, size, size],
                    stride: 1,
                };
                let path = vec![
                    conv("conv1", width, channels, 1),
                    conv("conv2", width, width, 3),
                    conv("conv3", 4 * width, width, 1),
                ];
                let shortcut = (index == 0).then(|| conv("downsample.0", 4 * width, channels, 1));
                blocks.push(Block::new(layer, index, path, shortcut));
                channels = 4 * width;
            }
        }
        let stem = Conv { name: "conv1".into(), shape: [64, 3, 7, 7], stride: 2 };
        Self { stem, blocks, classes: 1000 }
    }

    /// Reads the architecture off the names and shapes in a checkpoint.
    pub fn infer(checkpoint: &Tensors) -> Result<Self> {
        let conv = |name: String| {
            let shape = checkpoint.get(&format!("{name}.weight")).ok()?.shape().try_into().ok()?;
            Some(Conv { name, shape, stride: 1 })
        };
        let block = |layer, index| {
            let part = |part: &str| conv(format!("layer{layer}.{index}.{part}"));
            let path: Vec<_> = ["conv1", "conv2", "conv3"].into_iter().map_while(part).collect();
            (!path.is_empty()).then(|| Block::new(layer, index, path, part("downsample.0")))
        };
        let (Some(stem), Ok(head)) = (conv("conv1".into()), checkpoint.get("fc.bias")) else {
            bail!("it lacks `conv1.weight` or `fc.bias`, which a timm or torchvision ResNet has");
        };
        let blocks = (1..=4).flat_map(|layer| (0..).map_while(move |index| block(layer, index)));
        let stem = Conv { stride: 2, ..stem };
        let model = Self { stem, blocks: blocks.collect(), classes: head.len() };

        // A variant with more parts, such as SE-ResNet, would run without them and be wrong.
        let convs = model.convs().flat_map(|conv| [conv.name.clone(), conv.norm()]);
        let known: Vec<_> = convs.chain(["fc".into()]).collect();
        for name in checkpoint.names() {
            let part = name.rsplit_once('.').map_or(name, |(part, _)| part);
            ensure!(known.iter().any(|known| known == part), "a plain ResNet has no `{name}`");
        }
        Ok(model)
    }

    /// The number of layers, as in its name.
    pub fn depth(&self) -> usize {
        2 + self.blocks.iter().map(|block| block.path.len()).sum::<usize>()
    }

    /// The number of classes.
    pub fn classes(&self) -> usize {
        self.classes
    }

    /// The constants that [`Self::logits`] declares, from a checkpoint.
    pub fn weights(&self, checkpoint: &Tensors) -> Result<Tensors> {
        let mut weights = Tensors::new();
        for conv in self.convs() {
            weights.merge(conv.fold(checkpoint)?);
        }
        for name in ["fc.weight", "fc.bias"] {
            weights.insert(name, checkpoint.get(name)?.clone());
        }
        Ok(weights)
    }

    /// The logits, `[batch, classes]`, of normalized images, `[batch, height, width, 3]`.
    pub fn logits<'p>(&self, images: Value<'p>) -> Value<'p> {
        let p = images.builder();
        let dtype = images.dtype();
        let x = self.stem.apply(images).activation(Relu).emit();
        let x = x.max_pool([3, 3]).stride([2, 2]).pad(1).emit();
        let features = self.blocks.iter().fold(x, |x, block| block.apply(x)).mean([1, 2]);
        let head = p.constant("fc.weight", dtype, [self.classes, features.shape()[1]]);
        features.matmul(head.transpose()).bias(p.constant("fc.bias", dtype, [self.classes])).emit()
    }

    fn convs(&self) -> impl Iterator<Item = &Conv> {
        let blocks = self.blocks.iter().flat_map(|block| block.path.iter().chain(&block.shortcut));
        [&self.stem].into_iter().chain(blocks)
    }
}

impl Block {
    /// Each layer but the first opens by halving the image: in its first 3×3, and in its shortcut.
    fn new(layer: usize, index: usize, mut path: Vec<Conv>, mut shortcut: Option<Conv>) -> Self {
        if layer > 1 && index == 0 {
            let spatial = path.iter_mut().find(|conv| conv.shape[2] > 1);
            spatial.into_iter().chain(&mut shortcut).for_each(|conv| conv.stride = 2);
        }
        Self { path, shortcut }
    }

    fn apply<'p>(&self, input: Value<'p>) -> Value<'p> {
        let shortcut = self.shortcut.as_ref().map_or(input, |conv| conv.apply(input).emit());
        self.path.iter().enumerate().fold(input, |x, (index, conv)| {
            let call = conv.apply(x).activation(Relu);
            if index + 1 == self.path.len() { call.residual(shortcut) } else { call }.emit()
        })
    }
}

impl Conv {
    fn norm(&self) -> String {
        self.name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    }

    fn apply<'p>(&self, x: Value<'p>) -> Call<'p, op::Conv> {
        let [filters, channels, height, width] = self.shape;
        let constant = |field, shape: &[usize]| {
            x.builder().constant(&format!("{}.{field}", self.name), x.dtype(), shape)
        };
        x.conv(constant("weight", &[filters, height, width, channels]))
            .bias(constant("bias", &[filters]))
            .stride([self.stride; 2])
            .pad(height / 2)
            .named(&self.name)
    }

    /// Channels-last filters and a bias that do the work of the convolution and of its norm.
    fn fold(&self, checkpoint: &Tensors) -> Result<Tensors> {
        let [filters, channels, height, width] = self.shape;
        let statistic = |field| {
            let name = format!("{}.{field}", self.norm());
            checkpoint.get_as(&name, F32, &[filters])?.to_vec::<f32>()
        };
        let gain = statistic("weight")?;
        let shift = statistic("bias")?;
        let mean = statistic("running_mean")?;
        let variance = statistic("running_var")?;
        let source = checkpoint.get(&format!("{}.weight", self.name))?.to_vec::<f32>()?;

        let taps = height * width;
        let mut weight = Vec::new();
        let mut bias = Vec::new();
        for k in 0..filters {
            let scale = gain[k] / (variance[k] + NORM_EPSILON).sqrt();
            for tap in 0..taps {
                weight
                    .extend((0..channels).map(|c| scale * source[(k * channels + c) * taps + tap]));
            }
            bias.push(shift[k] - scale * mean[k]);
        }
        let weight = Tensor::new([filters, height, width, channels], &weight)?;
        let folded = [("weight", weight), ("bias", Tensor::new([filters], &bias)?)].into_iter();
        Ok(folded.map(|(field, tensor)| (format!("{}.{field}", self.name), tensor)).collect())
    }
}
