//! A barrier across all processes, which also shows that all replicas have the same program.

use crate::DType::I64;
use crate::{Buffer, Descriptor, Device, Error, HostBuffer, Layout, Plan, Result, Stream};

pub(super) struct Barrier {
    stream: Stream,
    plan: Plan,
    own: Buffer,
    all: Buffer,
    fingerprints: HostBuffer<i64>,
}

impl Barrier {
    /// Plans the barrier's `all_gather`, without the warm-up launch that a plan usually gets.
    pub fn plan(device: &Device) -> Result<Plan> {
        let library = device.collectives()?;
        let gather = Descriptor::new("all_gather")
            .read("x", Layout::dense(I64, []))
            .write("out", Layout::dense(I64, [device.replica_count()]));
        Plan::untuned(&library, gather)
    }

    /// Prepares the barrier for a program with this `fingerprint`. No collective runs yet.
    pub fn new(device: &Device, fingerprint: u64) -> Result<Self> {
        let replicas = device.replica_count();
        Ok(Self {
            stream: device.stream()?,
            plan: Self::plan(device)?,
            own: device.upload(&[fingerprint.cast_signed()])?,
            all: device.zeros(I64, replicas)?,
            fingerprints: device.host_buffer(replicas)?,
        })
    }

    /// Waits for every replica, and fails if one of them has another fingerprint.
    pub fn wait(&mut self) -> Result<()> {
        self.stream.launch(&self.plan, &[("x", &self.own)], &mut [("out", &mut self.all)])?;
        self.stream.copy_to_host(&mut self.fingerprints, &self.all)?;
        self.stream.synchronize()?;
        let fingerprints = self.fingerprints.as_slice()?;
        let rank = self.own.device().rank();
        match fingerprints.iter().position(|fingerprint| *fingerprint != fingerprints[rank]) {
            Some(other) => Err(Error::ReplicaMismatch { rank, other }),
            None => Ok(()),
        }
    }
}
