//! The ways to give a convolution to a vendor, and the suffixes that name them.

use std::fmt;

use stream_executor_sdk::ops::{Conv, Precision, Window};
use stream_executor_sdk::{DType, Error, Result};

use super::{ConvCall, unfused_epilogue};
use crate::libraries::{FUSED, WIDE};

const CHANNELS_FIRST: &str = "+nchw";
const PADDED: &str = "+pad";
const UNFOLDED: &str = "+unfold";

/// How an image gets more channels. Matrix units read 16 bytes of channels at a time, and an
/// image's three leave them idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Widening {
    /// Zeros fill the channels up to a whole vector.
    Pad,
    /// The taps along the last spatial axis first become channels.
    Unfold,
}

impl Widening {
    /// How the last spatial axis of the image is gathered into channels.
    pub fn gathered(self, op: &Conv) -> Window {
        let windows = ConvCall::new(op).windows;
        let last = windows[windows.len() - 1];
        match self {
            Self::Pad => Window { input: last.input, ..Window::UNIT },
            Self::Unfold => last,
        }
    }

    fn apply(self, op: &Conv, call: &mut ConvCall) {
        let gathered = self.gathered(op);
        if self == Self::Unfold {
            let last = call.windows.len() - 1;
            call.windows[last] = Window { input: gathered.output(), ..Window::UNIT };
        }
        let channels = call.channels * gathered.size;
        // Vendors have kernels of their own for four channels.
        let multiple = if channels <= 4 { 4 } else { 16 / call.dtype.size() };
        call.channels = channels.next_multiple_of(multiple);
    }
}

/// How a vendor's call differs from the plain convolution. It displays as the suffixes that follow
/// the vendor's name for an algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Variant {
    /// Whether the tensors are transposed to channels-first around the call.
    pub channels_first: bool,
    pub widening: Option<Widening>,
    /// Whether the call works on copies in `f32`, since vendors write the type that they read.
    pub is_wide: bool,
    /// Whether the call also does the residual and the epilogue.
    pub is_fused: bool,
}

impl Variant {
    /// Splits an algorithm's name into the vendor's name for it and its variant.
    pub fn parse(algorithm: &str) -> Result<(&str, Self)> {
        let mut name = algorithm;
        let mut variant = Self::default();
        while let Some(start) = name.rfind('+') {
            match &name[start..] {
                CHANNELS_FIRST => variant.channels_first = true,
                PADDED => variant.widening = Some(Widening::Pad),
                UNFOLDED => variant.widening = Some(Widening::Unfold),
                WIDE => variant.is_wide = true,
                FUSED => variant.is_fused = true,
                _ => {
                    return Err(Error::Unsupported(format!("there is no {algorithm} convolution")));
                }
            }
            name = &name[..start];
        }
        Ok((name, variant))
    }

    /// What the vendor is asked to compute for `op`.
    pub fn call(self, op: &Conv) -> ConvCall {
        let mut call = ConvCall::new(op);
        call.channels_first = self.channels_first;
        if self.is_wide {
            call.dtype = DType::F32;
            // TF32 holds every 16-bit number exactly, so it may be used.
            call.precision = Precision::Fast;
        }
        if let Some(widening) = self.widening {
            widening.apply(op, &mut call);
        }
        if self.is_fused {
            call.residual = op.residual.is_some();
            call.epilogue = unfused_epilogue(op).epilogue();
        }
        call
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.channels_first {
            f.write_str(CHANNELS_FIRST)?;
        }
        match self.widening {
            Some(Widening::Pad) => f.write_str(PADDED)?,
            Some(Widening::Unfold) => f.write_str(UNFOLDED)?,
            None => {}
        }
        if self.is_wide {
            f.write_str(WIDE)?;
        }
        if self.is_fused {
            f.write_str(FUSED)?;
        }
        Ok(())
    }
}

#[test]
fn a_name_is_written_as_it_was_read() {
    for algorithm in ["a", "a#2+epilogue", "a+pad", "a+unfold+epilogue", "a-1+nchw+f32"] {
        let (name, variant) = Variant::parse(algorithm).unwrap();
        assert!(!name.contains('+'), "{name}");
        assert_eq!(format!("{name}{variant}"), algorithm);
    }
    assert!(matches!(Variant::parse("a+other"), Err(Error::Unsupported(_))));
}
