//! The libraries of a GPU platform. Each op is shaped here, once, into what both vendors take.

mod attention;
mod bundle;
mod conv;
mod epilogue;
mod fft;
mod gemm;
mod lt;
mod own;
mod pointwise;

pub use attention::AttentionCall;
pub use conv::ConvCall;
pub use epilogue::Epilogue;
pub use fft::FftCall;
pub use gemm::{GemmCall, Matrix, Scalars};
pub use lt::{LtApi, LtChoice, LtDialect, LtProduct};
use stream_executor_sdk::ops::{
    Bundle, ConvPass, FftMode, Fused, Indexing, Map, Op, Precision, SOURCE_KERNEL, Schema,
};
use stream_executor_sdk::{Algorithm, DType, Descriptor, Error, Kind, Library, Plan, Result};

use crate::kernels::{Kernels, Neighbours, Planner};
use crate::{Call, Context};

/// The algorithm that uses the portable kernels alone.
const PORTABLE: &str = "portable";
/// Ends the name of an algorithm whose vendor call also does the epilogue.
const FUSED: &str = "+epilogue";
/// Ends the name of an algorithm whose vendor call gives `f32`, for a kernel to finish and round.
const WIDE: &str = "+f32";

/// The scatter that applies the updates of equal indices in order.
const ORDERED: &str = "portable-ordered";

/// How many algorithms are timed of a kind that seldom wins.
const MAX_UNLIKELY_CANDIDATES: usize = 2;

/// Names for the first `count` choices of a library that ranks its kernels: `name`, `name#2`, ..
pub fn variants(name: &str, count: usize) -> Vec<String> {
    let later = (2..=count).map(|place| format!("{name}#{place}"));
    [name.to_owned()].into_iter().chain(later).collect()
}

/// One of the names that [`variants`] gives, taken apart.
#[derive(Clone, Copy, Debug)]
pub struct RankedName<'a> {
    /// The name without its number.
    pub name: &'a str,
    /// The place in the library's ranking, from 0.
    pub index: usize,
}

/// Takes apart one of the names that [`variants`] gives.
pub fn variant_of(algorithm: &str) -> RankedName<'_> {
    let (name, number) = algorithm.split_once('#').unwrap_or((algorithm, ""));
    let index = number.parse().map_or(0, |number: usize| number.saturating_sub(1));
    RankedName { name, index }
}

/// The name without `suffix`, and whether it had that.
fn strip_suffix<'a>(algorithm: &'a str, suffix: &str) -> (&'a str, bool) {
    algorithm.strip_suffix(suffix).map_or((algorithm, false), |rest| (rest, true))
}

/// Some algorithms for one op, by their place around the tiled portable kernels. With tuning
/// off, the first that works is taken.
#[derive(Default)]
struct Candidates {
    /// The algorithms that are tried before the tiled kernels.
    ahead: Vec<Algorithm>,
    /// The algorithms that are tried after the tiled kernels.
    behind: Vec<Algorithm>,
}

impl Candidates {
    fn add(&mut self, is_ahead: bool, algorithms: impl IntoIterator<Item = Algorithm>) {
        if is_ahead { self.ahead.extend(algorithms) } else { self.behind.extend(algorithms) }
    }

    /// Makes last resorts of all but the first `count`.
    fn time_only(&mut self, count: usize) {
        let all = self.ahead.iter_mut().chain(&mut self.behind);
        for algorithm in all.filter(|it| !it.is_last_resort).skip(count) {
            algorithm.is_last_resort = true;
        }
    }
}

fn with_suffix(mut algorithm: Algorithm, suffix: &str) -> Algorithm {
    algorithm.name += suffix;
    algorithm
}

/// A vendor's matrix products on one GPU.
pub trait Blas: Send + Sync {
    /// The library's algorithms for a product of these types with all of `epilogue`, the most
    /// promising first.
    fn algorithms(&self, input: DType, output: DType, epilogue: Epilogue) -> Vec<String>;

    /// Whether the library's call and a second pass for the epilogue are expected to beat a tiled
    /// portable kernel, which needs one pass.
    fn leads_with_a_second_pass(&self) -> bool;

    /// Prepares a call that takes `a`, `b`, `c`, `out` and `bias`.
    fn gemm(&self, call: &GemmCall, algorithm: &str) -> Result<Box<dyn Call>>;
}

/// A vendor's convolutions, and perhaps its attention, on one GPU.
pub trait Dnn: Send + Sync {
    /// The library's algorithms for all of `call`, with any residual and epilogue, the most
    /// promising first.
    fn conv_algorithms(&self, call: &ConvCall) -> Result<Vec<Algorithm>>;

    /// As [`Blas::leads_with_a_second_pass`].
    fn leads_with_a_second_pass(&self) -> bool;

    /// The name of an algorithm that times the library's kernels for `call` as it is prepared, if
    /// that may find a good one. It is slow, so it is never a first choice.
    fn conv_search(&self, _call: &ConvCall) -> Option<&'static str> {
        None
    }

    /// Whether the library has kernels for channels-first tensors that it lacks for channels-last
    /// ones.
    fn takes_channels_first(&self) -> bool {
        false
    }

    /// The library that is to take filters of one tap as products, unless this one does so itself.
    fn products(&self) -> Option<&dyn Blas> {
        None
    }

    /// Prepares a call that takes `x`, `w`, `y`, `residual` and `bias`.
    fn conv(&self, call: &ConvCall, algorithm: &str) -> Result<Box<dyn Call>>;

    /// The name of the library's fused attention, if it has one for this problem.
    fn attention_algorithm(&self, _call: &AttentionCall) -> Option<&'static str> {
        None
    }

    /// Prepares a call that takes `q`, `k`, `v`, `out`, and the `i32` numbers of queries and of
    /// keys in each sequence.
    fn attention(&self, _call: &AttentionCall) -> Result<Box<dyn Call>> {
        Err(Error::Unsupported("this library has no fused attention".to_owned()))
    }
}

/// A vendor's Fourier transforms on one GPU.
pub trait Fft: Send + Sync {
    /// The name of the library's one algorithm.
    fn name(&self) -> &'static str;

    /// Whether a transform that is not in place leaves its input as it was.
    fn preserves_input(&self, mode: FftMode) -> bool;

    /// Prepares a call that takes the input and the output.
    fn fft(&self, call: &FftCall) -> Result<Box<dyn Call>>;
}

/// The vendor's library for one kind, open on one GPU.
pub(crate) enum VendorLibrary {
    Blas(Box<dyn Blas>),
    Dnn(Box<dyn Dnn>),
    Fft(Box<dyn Fft>),
    /// The portable kernels do all the work.
    None,
}

/// The plans of one kind on one GPU, from a vendor's library and the portable kernels.
pub(crate) struct GpuLibrary {
    kind: &'static Kind,
    context: Context,
    kernels: Kernels,
    vendor: VendorLibrary,
    version: String,
}

/// A typed op, with one variant for all the forms that one kernel serves.
struct Problem {
    op: Op,
    /// The map that follows a product, in place on its result.
    epilogue: Option<Map>,
}

impl Problem {
    fn parse(descriptor: &Descriptor) -> Result<Self> {
        let fused = Fused::parse(descriptor)?;
        let op = match Op::parse(fused.as_ref().map_or(descriptor, |fused| &fused.product))? {
            Op::MaskedAttention(op) => Op::Attention(op),
            Op::ExtendedPool(op) => Op::Pool(op),
            Op::Reduce(op) => Op::Reduction(op.into()),
            other => other,
        };
        Ok(Self { op, epilogue: fused.map(|fused| fused.epilogue) })
    }
}

/// Whether a vendor's kernel, which may add all the terms of a sum in a row, would lose digits that
/// full precision promises. The vendors split the long sums of the filters' gradient themselves.
fn has_very_long_sums(op: &Op) -> bool {
    const MAX_TERMS: usize = 1 << 15;
    let is_full_f32 = |dtype, precision| dtype == DType::F32 && precision == Precision::Full;
    match op {
        Op::Gemm(op) => is_full_f32(op.a.dtype, op.precision) && op.k > MAX_TERMS,
        Op::Conv(op) if is_full_f32(op.x.dtype, op.precision) => {
            let taps = op.windows.iter().map(|window| window.size).fold(1, usize::saturating_mul);
            match op.pass {
                ConvPass::Forward => taps.saturating_mul(op.group_channels()) > MAX_TERMS,
                ConvPass::GradInput => taps.saturating_mul(op.group_filters()) > MAX_TERMS,
                ConvPass::GradFilter => false,
            }
        }
        _ => false,
    }
}

impl Library for GpuLibrary {
    fn version(&self) -> Option<String> {
        Some(self.version.clone())
    }

    fn takes_epilogues(&self) -> bool {
        true
    }

    fn takes_bundles(&self) -> bool {
        true
    }

    fn algorithms(&self, descriptor: &Descriptor) -> Result<Vec<Algorithm>> {
        if descriptor.op == SOURCE_KERNEL {
            return Ok(vec![SOURCE_KERNEL.into()]);
        }
        if let Some(bundle) = Bundle::parse(descriptor)? {
            // Nothing is compiled until a plan is launched, so trying one costs little.
            let builds =
                |name: &&str| bundle::plan(&mut self.kernels.planner(), &bundle, name).is_ok();
            return Ok(bundle::ALGORITHMS.into_iter().filter(builds).map(Into::into).collect());
        }
        Schema::require_in_library(self.kind, &descriptor.op)?;
        let problem = Problem::parse(descriptor)?;
        let mut from_vendor = match (&problem.op, &self.vendor) {
            (Op::Gemm(op), VendorLibrary::Blas(blas)) => gemm::algorithms(&**blas, op),
            (Op::Conv(op), VendorLibrary::Dnn(dnn)) => {
                self.context.enter(|| conv::algorithms(&**dnn, op))?
            }
            (Op::Attention(op), VendorLibrary::Dnn(dnn)) => {
                Candidates { ahead: attention::algorithms(&**dnn, op), behind: Vec::new() }
            }
            (Op::Fft(_), VendorLibrary::Fft(fft)) => return Ok(vec![fft.name().into()]),
            (Op::Scatter(_) | Op::Indexing(Indexing { scatter: Some(_), .. }), _) => {
                return Ok(vec![PORTABLE.into(), Algorithm::last_resort(ORDERED)]);
            }
            _ => Candidates::default(),
        };
        if has_very_long_sums(&problem.op) {
            from_vendor.time_only(0);
        }
        let mut tiled = own::tiled(self.context.gpu(), &problem.op);
        let special = own::special(self.context.gpu(), &problem);
        // Each tiled candidate costs a compile. Where another call does the whole op well, only the
        // best one is worth that.
        let is_good = |algorithm: &Algorithm| !algorithm.is_last_resort;
        let has_vendor_call = from_vendor.ahead.iter().any(is_good) && problem.epilogue.is_none();
        if has_vendor_call || !special.ahead.is_empty() {
            tiled.truncate(1);
        }
        if !special.ahead.is_empty() {
            from_vendor.time_only(MAX_UNLIKELY_CANDIDATES);
        }
        let mut algorithms =
            [special.ahead, from_vendor.ahead, tiled, from_vendor.behind, special.behind].concat();
        algorithms.sort_by_key(|algorithm| algorithm.is_last_resort);
        if algorithms.iter().all(|algorithm| algorithm.name != PORTABLE) {
            algorithms.push(Algorithm::last_resort(PORTABLE));
        }
        Ok(algorithms)
    }

    fn plan(&self, descriptor: &Descriptor, algorithm: &str) -> Result<Box<dyn Plan>> {
        let mut planner = self.kernels.planner();
        self.context.enter(|| self.build(&mut planner, descriptor, algorithm))?;
        Ok(Box::new(planner.pipeline))
    }
}

impl GpuLibrary {
    /// `loaded_kind` is the kind whose vendor libraries are in use, and so are part of the version.
    pub fn new(
        kind: &'static Kind,
        context: Context,
        kernels: Kernels,
        vendor: VendorLibrary,
        loaded_kind: &Kind,
    ) -> Result<Self> {
        let version = format!("{}, {}", context.version(loaded_kind)?, own::REVISION);
        Ok(Self { kind, context, kernels, vendor, version })
    }

    fn build(
        &self,
        planner: &mut Planner<'_>,
        descriptor: &Descriptor,
        algorithm: &str,
    ) -> Result<()> {
        if descriptor.op == SOURCE_KERNEL {
            return planner.source_kernel(descriptor);
        }
        if let Some(bundle) = Bundle::parse(descriptor)? {
            return bundle::plan(planner, &bundle, algorithm);
        }
        let problem = Problem::parse(descriptor)?;
        if own::builds(algorithm) {
            return own::plan(planner, &problem, algorithm);
        }
        match (&problem.op, &self.vendor) {
            (op, _) if algorithm == PORTABLE => plan_untuned(planner, op),
            (Op::Gemm(op), VendorLibrary::Blas(blas)) => {
                gemm::plan(planner, &**blas, op, algorithm)
            }
            (Op::Conv(op), VendorLibrary::Dnn(dnn)) => conv::plan(planner, &**dnn, op, algorithm),
            (Op::Attention(op), VendorLibrary::Dnn(dnn)) => attention::plan(planner, &**dnn, op),
            (Op::Fft(op), VendorLibrary::Fft(library)) => fft::plan(planner, &**library, op),
            (Op::Indexing(op), _) if algorithm == ORDERED => planner.indexing(op, true),
            (Op::Scatter(op), _) if algorithm == ORDERED => planner.scatter(op, true),
            _ => Err(Error::Unsupported(format!(
                "this library has no {algorithm} `{}`",
                descriptor.op
            ))),
        }?;
        problem.epilogue.map_or(Ok(()), |map| planner.map(&map))
    }
}

/// Plans the algorithm [`PORTABLE`], which has nothing to tune.
fn plan_untuned(planner: &mut Planner<'_>, op: &Op) -> Result<()> {
    let alone = Neighbours::default();
    match op {
        Op::Gemm(op) => gemm::portable(planner, op),
        Op::QuantizedGemm(op) => planner.empty_quantized_gemm(op),
        Op::IntegerGemm(op) => planner.integer_gemm(op),
        Op::Conv(op) => conv::portable(planner, op),
        Op::Attention(op) => planner.attention(op, None),
        Op::Pool(op) => planner.pool(op),
        Op::Norm(op) => planner.norm(op, alone),
        Op::Softmax(op) => planner.softmax(op, alone),
        Op::Map(op) => planner.map(op),
        Op::Reduction(op) => planner.reduce(op, alone),
        Op::Scan(op) => planner.scan(op),
        Op::Sort(op) => planner.sort(op),
        Op::Resize(op) => planner.resize(op),
        Op::GridSample(op) => planner.grid_sample(op),
        Op::Indexing(op) => planner.indexing(op, false),
        Op::Gather(op) => planner.gather(op),
        Op::Scatter(op) => planner.scatter(op, false),
        _ => Err(Error::Unsupported("the portable kernels lack this op".to_owned())),
    }
}
