//! What this machine computes with: its instruction set and its cores.

use std::env;
use std::sync::OnceLock;

use stream_executor_sdk::{Error, Result};

use crate::threads::Threads;

/// A set of SIMD instructions. A value other than `Portable` is proof that the processor has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    /// The instruction sets that this processor has, the widest first.
    pub fn available() -> Vec<Self> {
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                    available.push(Self::Avx512);
                }
                available.push(Self::Avx2);
            }
        }
        available.push(Self::Portable);
        available
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }

    /// AVX2 in place of AVX-512, if a row of `bytes` fits in one AVX2 vector.
    pub fn for_rows_of(self, bytes: usize) -> Self {
        match (self, bytes) {
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, ..=32) => Self::Avx2,
            _ => self,
        }
    }

    pub fn has_fma(self) -> bool {
        self != Self::Portable
    }

    /// Whether the processor has VNNI, the dot product of bytes, for vectors of this width.
    pub fn detect_vnni(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => std::is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => std::is_x86_feature_detected!("avxvnni"),
            Self::Portable => false,
        }
    }

    /// Calls `body`, compiled for these instructions. That reaches only as far as inlining does, so
    /// `body` and the loops that it calls are `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        match self {
            // SAFETY: an `Isa::Avx512` exists only if `available` found these features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { avx512(body) },
            // SAFETY: an `Isa::Avx2` exists only if `available` found these features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { avx2(body) },
            Self::Portable => body(),
        }
    }
}

/// The instruction set and the threads. All CPU devices share one `Machine`, as they share the
/// cores.
pub(crate) struct Machine {
    pub isa: Isa,
    /// Whether integer products use VNNI. The processor has it, unless `isa` is `Portable`,
    /// whose vectors only imitate it for the tests.
    pub has_vnni: bool,
    pub threads: Threads,
}

impl Machine {
    pub fn get() -> Result<&'static Self> {
        static MACHINE: OnceLock<Result<Machine>> = OnceLock::new();
        MACHINE.get_or_init(Self::start).as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self> {
        let (isa, count) = Self::settings()?;
        tracing::debug!("computing with {} on {count} threads", isa.name());
        Ok(Self { isa, has_vnni: isa.detect_vnni(), threads: Threads::start(count)? })
    }

    /// The instruction set and the number of threads, which the environment may lower.
    pub fn settings() -> Result<(Isa, usize)> {
        let available = Isa::available();
        let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
        let isa =
            setting("STREAM_EXECUTOR_CPU_ISA", &format!("one of {}", names.join(", ")), |name| {
                available.iter().copied().find(|isa| isa.name() == name)
            })?;
        let threads = setting("STREAM_EXECUTOR_CPU_THREADS", "a number from 1 to 1024", |count| {
            count.parse().ok().filter(|count| (1..=1024).contains(count))
        })?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok((isa.unwrap_or(available[0]), threads.unwrap_or(cores)))
    }
}

fn setting<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let wrong =
        || Error::Unavailable(format!("{name} is {value:?}; unset it, or make it {expected}"));
    value.to_str().and_then(|text| parse(text.trim())).map(Some).ok_or_else(wrong)
}
