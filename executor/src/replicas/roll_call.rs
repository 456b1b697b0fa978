//! A barrier across all processes, which also shows that all replicas have the same program.

use crate::DType::I64;
use crate::planning::lowered::Recipe;
use crate::{Buffer, Descriptor, Device, Error, HostBuffer, Layout, Plan, Result, Stream};

pub(super) struct RollCall {
    stream: Stream,
    plan: Plan,
    own: Buffer,
    all: Buffer,
    answers: HostBuffer<i64>,
}

impl RollCall {
    /// Its collective, with no warm-up.
    pub fn plan(device: &Device) -> Result<Plan> {
        let library = device.collectives()?;
        let gather = Descriptor::new("all_gather")
            .read("x", Layout::dense(I64, []))
            .write("out", Layout::dense(I64, [device.replica_count()]));
        Plan::new(&library, Recipe::new(&library, &gather)?, gather, &[])
    }

    /// Runs no collective.
    pub fn new(device: &Device, fingerprint: u64) -> Result<Self> {
        let replicas = device.replica_count();
        Ok(Self {
            stream: device.stream()?,
            plan: Self::plan(device)?,
            own: device.upload(&[fingerprint.cast_signed()])?,
            all: device.zeros(I64, replicas)?,
            answers: device.host_buffer(replicas)?,
        })
    }

    /// Waits for every replica.
    pub fn take(&mut self) -> Result<()> {
        self.stream.launch(&self.plan, &[("x", &self.own)], &mut [("out", &mut self.all)])?;
        self.stream.copy_to_host(&mut self.answers, &self.all)?;
        self.stream.synchronize()?;
        let (answers, rank) = (self.answers.as_slice()?, self.own.device().rank());
        let other = answers.iter().position(|answer| *answer != answers[rank]);
        other.map_or(Ok(()), |other| Err(Error::ReplicaMismatch { rank, other }))
    }
}
