//! The ops in which all replicas of a program take part.

use super::fields::{Checked, FLOATS, Fields, Invalid};
use crate::expr::named;
use crate::{Layout, Operand};

named! {
    /// How the replicas' values become one.
    Combine { Sum "sum", Mean "mean", Max "max" }
}

/// Which replica gets which data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Each replica gets the reduction of every `x`.
    AllReduce(Combine),
    /// Each replica gets every `x`, by rank.
    AllGather,
    /// Replica `r` gets the reduction of every `x[r]`.
    ReduceScatter(Combine),
    /// Each replica gets the `x` of this one.
    Broadcast { root: usize },
}

/// An exchange between all replicas.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Collective {
    pub pattern: Pattern,
    pub x: Operand,
    pub out: Operand,
}

impl Collective {
    /// The elements in one replica's share, which is all of the smaller operand.
    pub fn count(&self) -> usize {
        self.x.len().min(self.out.len())
    }

    /// Checks what depends on the number of replicas.
    #[doc(hidden)]
    pub fn check_replicas(&self, replicas: usize) -> Result<(), Invalid> {
        let stacked = match self.pattern {
            Pattern::AllGather => &self.out,
            Pattern::ReduceScatter(_) => &self.x,
            Pattern::Broadcast { root } if root >= replicas => {
                let reason = format!("is {root}, but must be below the {replicas} replicas");
                return Err(Invalid::new("root", reason));
            }
            Pattern::AllReduce(_) | Pattern::Broadcast { .. } => return Ok(()),
        };
        stacked.expect(stacked.shape[0] == replicas, || {
            format!("have a first axis of {replicas}, the number of replicas")
        })
    }

    /// Refuses the op unless it fits this many replicas, and has the host stage any operand that is
    /// not dense.
    pub fn require_dense(&self, replicas: usize) -> crate::Result<()> {
        self.check_replicas(replicas)?;
        self.x.require(self.x.is_dense())?;
        self.out.require(self.out.is_dense())
    }

    pub(super) fn all_reduce(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        x.expect_type(FLOATS)?;
        let out = fields.exactly("out", x.dtype, &x.shape)?;
        Ok(Self { pattern: Pattern::AllReduce(fields.mode()?), x, out })
    }

    pub(super) fn all_gather(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        x.expect_real()?;
        out.expect_type(&[x.dtype])?;
        out.expect(out.shape.get(1..) == Some(&x.shape), || {
            format!("have an axis for the replicas, and then the shape {:?}", x.shape)
        })?;
        Ok(Self { pattern: Pattern::AllGather, x, out })
    }

    pub(super) fn reduce_scatter(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        x.expect_type(FLOATS)?;
        x.expect_rank(1..=Layout::MAX_RANK)?;
        let out = fields.exactly("out", x.dtype, &x.shape[1..])?;
        Ok(Self { pattern: Pattern::ReduceScatter(fields.mode()?), x, out })
    }

    pub(super) fn broadcast(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        x.expect_real()?;
        let out = fields.exactly("out", x.dtype, &x.shape)?;
        Ok(Self { pattern: Pattern::Broadcast { root: fields.whole("root", 0)? }, x, out })
    }
}
