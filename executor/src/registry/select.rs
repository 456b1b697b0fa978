//! Turns a name such as `auto`, `rocm` or `rocm:1` into an open device.

use std::sync::Arc;

use stream_executor_sdk as sdk;

use super::Registry;
use crate::plugin::{RawFactory, RawPlatform, watch_for_fork};
use crate::runtime::device::OpenDevice;
use crate::runtime::order::refuse_misuse;
use crate::{Device, DeviceInfo, Error, Kind, PassedOver, Result};

impl Registry {
    /// Opens `auto`, a platform's best device (`rocm`), or one device (`rocm:1`).
    ///
    /// `auto` takes the first that works of ROCm, CUDA and the CPU, and a discrete GPU before an
    /// integrated one. [`Device::passed_over`] says what it left, and why. Any other name is
    /// opened or fails: it never falls back.
    pub fn open(&self, name: &str) -> Result<Device> {
        self.open_for(name, &[])
    }

    /// Like [`Self::open`], but `auto` also passes over a platform that lacks one of `kinds`, such
    /// as those of [`Program::kinds`](crate::Program::kinds).
    pub fn open_for(&self, name: &str, kinds: &[Kind]) -> Result<Device> {
        refuse_misuse()?;
        if name == "auto" {
            return self.open_auto(kinds);
        }
        let (platform, ordinal) = match name.split_once(':') {
            Some((platform, ordinal)) => (platform, Some(ordinal)),
            None => (name, None),
        };
        let platform = self.catalog.platform(platform)?;
        let devices = devices(&platform)?;
        let no_such_device = || Error::NoSuchDevice {
            device: name.to_owned(),
            available: (0..devices.len()).map(|i| format!("{}:{i}", platform.name)).collect(),
        };
        let ordinal = match ordinal {
            Some(text) => text.parse().ok(),
            None => (0..devices.len()).min_by_key(|&i| drawbacks(&devices[i])),
        };
        let ordinal = ordinal.ok_or_else(no_such_device)?;
        // A platform may open more devices than it lists, as the CPU does. Such a device takes the
        // description of the first one.
        let info = devices.get(ordinal).or(devices.first()).ok_or_else(no_such_device)?;
        match self.open_device(&platform, ordinal, info) {
            Err(Error::PlatformUnavailable { hardware_present: false, .. }) => {
                Err(no_such_device())
            }
            opened => Ok(Device::new(opened?, Vec::new())),
        }
    }

    /// Opens each of a list such as `rocm:0,rocm:1`, as [`Self::open_for`] does.
    ///
    /// With the [`local_rank`](crate::Job::local_rank) of a job's process, a lone name that gives no
    /// ordinal takes the platform's usable devices in turn, so that each process has its own.
    pub fn open_list(
        &self,
        names: &str,
        kinds: &[Kind],
        local_rank: Option<usize>,
    ) -> Result<Vec<Device>> {
        let names_devices = names.contains([',', ':']);
        let rank = match local_rank {
            Some(rank) if !names_devices => rank,
            _ => return names.split(',').map(|name| self.open_for(name.trim(), kinds)).collect(),
        };
        let platform = match names {
            "auto" => self.open_for(names, kinds)?.platform().to_owned(),
            platform => platform.to_owned(),
        };
        let devices = self.devices(&platform)?;
        let best = devices.iter().map(drawbacks).min();
        let ordinals: Vec<_> =
            (0..devices.len()).filter(|&i| Some(drawbacks(&devices[i])) == best).collect();
        Ok(vec![self.open(&format!("{platform}:{}", ordinals[rank % ordinals.len()]))?])
    }

    fn open_auto(&self, kinds: &[Kind]) -> Result<Device> {
        let platforms = self.raw_platforms()?;
        let mut passed_over = Vec::<PassedOver>::new();
        for Attempt { platform, integrated } in attempts(&platforms) {
            if passed_over.iter().any(|passed| passed.name == platform.name) {
                continue;
            }
            if let Some(device) = self.try_platform(platform, integrated, kinds, &mut passed_over) {
                for passed in passed_over.iter().filter(|passed| passed.hardware_present) {
                    tracing::warn!("using {}, and passing over {passed}", device.name());
                }
                return Ok(Device::new(device, passed_over));
            }
        }
        for platform in platforms.iter().filter(|platform| platform.priority() < 0) {
            passed_over.push(PassedOver {
                name: platform.name.clone(),
                reason: "it is only opened by name".to_owned(),
                hardware_present: false,
            });
        }
        Err(Error::NoUsableDevice { passed_over })
    }

    /// Opens a platform's first usable device of those that are, or are not, `integrated`. Adds the
    /// platform or each device that does not work to `passed_over`.
    fn try_platform(
        &self,
        platform: &Arc<RawPlatform>,
        integrated: bool,
        kinds: &[Kind],
        passed_over: &mut Vec<PassedOver>,
    ) -> Option<Arc<OpenDevice>> {
        let devices = match self.devices_with_kinds(platform, kinds) {
            Ok(devices) => devices,
            Err(error) => {
                passed_over.push(PassedOver::new(platform.name.clone(), error));
                return None;
            }
        };
        for (ordinal, info) in devices.iter().enumerate() {
            let name = format!("{}:{ordinal}", platform.name);
            if passed_over.iter().any(|passed| passed.name == name) {
                continue;
            }
            if let Some(reason) = info.problem.clone() {
                passed_over.push(PassedOver { name, reason, hardware_present: true });
            } else if info.integrated == integrated {
                match self.open_device(platform, ordinal, info) {
                    Ok(device) => return Some(device),
                    Err(error) => passed_over.push(PassedOver::new(name, error)),
                }
            }
        }
        None
    }

    /// A platform's devices, if its vital libraries and those of `kinds` can be loaded.
    fn devices_with_kinds(
        &self,
        platform: &RawPlatform,
        kinds: &[Kind],
    ) -> Result<Vec<DeviceInfo>> {
        let devices = devices(platform)?;
        let vital = Kind::VITAL.iter().filter(|kind| self.has(&platform.name, kind));
        for kind in vital.chain(kinds) {
            let factory = self.catalog.factory(&platform.name, kind, None)?;
            probe(&factory)?;
        }
        Ok(devices)
    }

    fn open_device(
        &self,
        platform: &Arc<RawPlatform>,
        ordinal: usize,
        info: &DeviceInfo,
    ) -> Result<Arc<OpenDevice>> {
        watch_for_fork();
        self.catalog.device(&platform.name, ordinal, || {
            let raw = platform.open(ordinal).map_err(|error| unavailable(platform, error))?;
            OpenDevice::new(raw, ordinal, info.clone(), self.catalog.clone())
        })
    }
}

/// One step of `auto`: a platform, and which of its devices to try.
struct Attempt<'a> {
    platform: &'a Arc<RawPlatform>,
    integrated: bool,
}

/// The order of `auto`: all discrete GPUs, then all integrated GPUs, then the CPU.
///
/// A GPU's platform has a priority above 0. One with a priority below 0 is opened only by name.
fn attempts(platforms: &[Arc<RawPlatform>]) -> Vec<Attempt<'_>> {
    let mut attempts = Vec::new();
    for integrated in [false, true] {
        for platform in platforms.iter().filter(|platform| platform.priority() > 0) {
            attempts.push(Attempt { platform, integrated });
        }
    }
    for platform in platforms.iter().filter(|platform| platform.priority() == 0) {
        attempts.push(Attempt { platform, integrated: false });
    }
    attempts
}

/// Sorts devices from the best to the worst. The first field weighs most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    is_unusable: bool,
    is_integrated: bool,
}

fn drawbacks(info: &DeviceInfo) -> Drawbacks {
    Drawbacks { is_unusable: info.problem.is_some(), is_integrated: info.integrated }
}

fn unavailable(platform: &RawPlatform, error: sdk::Error) -> Error {
    match error {
        sdk::Error::Panicked(_) => Error::from_plugin(&platform.name, error),
        _ => Error::PlatformUnavailable {
            platform: platform.name.clone(),
            hardware_present: !matches!(error, sdk::Error::Absent(_)),
            reason: error.to_string(),
        },
    }
}

pub(super) fn devices(platform: &RawPlatform) -> Result<Vec<DeviceInfo>> {
    refuse_misuse()?;
    let devices = platform.devices().map_err(|error| unavailable(platform, error))?;
    if devices.is_empty() {
        return Err(unavailable(platform, sdk::Error::Absent("it has no device".to_owned())));
    }
    Ok(devices)
}

pub(super) fn probe(factory: &RawFactory) -> Result<()> {
    factory.probe().map_err(|error| factory.open_error(&factory.platform, error))
}
