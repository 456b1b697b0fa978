//! The left matrix of a product, which tiles read where it lies if they can.

use stream_executor_sdk::Layout;

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::Real;
use crate::view::{Transfer, View};

/// Where the tiles find the left matrix: in an operand, or in a copy of it in the workspace.
pub(crate) struct Left<T> {
    operand: usize,
    copy: Option<Staging<T>>,
    /// The elements ahead of the matrix.
    skipped: usize,
}

struct Staging<T> {
    region: Region<T>,
    transfer: Transfer,
    /// Where in the region the copy starts.
    offset: usize,
}

impl<T: Real> Left<T> {
    /// An operand that is already of type `T`.
    pub fn direct(operand: usize) -> Self {
        Self { operand, copy: None, skipped: 0 }
    }

    /// The view `from` of an operand, converted into the view `to` of `len` zeros.
    pub fn staged(
        workspace: &mut Workspace,
        operand: usize,
        from: &Layout,
        to: &Layout,
        len: usize,
    ) -> Self {
        let transfer = Transfer { from: View::new(from), to: View::new(to) };
        Self {
            operand,
            copy: Some(Staging { region: workspace.shared(len), transfer, offset: to.offset }),
            skipped: 0,
        }
    }

    /// The matrix that starts `skipped` elements further on.
    pub fn skipping(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }

    /// Makes the copy, if there is one, and gives the matrix.
    ///
    /// # Safety
    /// `arguments` are those of a launch of the plan that this is part of.
    pub unsafe fn prepare(&self, machine: &Machine, arguments: &[*mut u8]) -> Address {
        let operand = Address::new(arguments[self.operand]);
        let Some(Staging { region, transfer, offset }) = &self.copy else {
            return operand.add(self.skipped, T::DTYPE);
        };
        let copy = region.address(Address::workspace(arguments), 0);
        // SAFETY: the region holds `len` elements, the view `to` among them.
        unsafe {
            if transfer.to.walk.len < region.len {
                machine.threads.split(region.len, 1, &|part, _| {
                    copy.get::<T>().add(part.start).write_bytes(0, part.len());
                });
            }
            transfer.run::<T>(machine, operand, copy.add(*offset, T::DTYPE));
        }
        copy.add(self.skipped, T::DTYPE)
    }
}
