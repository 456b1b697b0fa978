//! The GPUs on the PCI bus, which show even when no driver has taken them.

use std::fs;
use std::path::{Path, PathBuf};

use super::{System, entries, file_name, read_text};

const DEVICES: &str = "/sys/bus/pci/devices";

/// A display controller or an accelerator.
#[derive(Clone, Debug)]
pub struct Card {
    /// As in `0000:03:00.0`.
    pub address: String,
    /// Its PCI id.
    pub device: u32,
    /// The kernel driver that has it.
    pub driver: Option<String>,
}

impl Card {
    /// Its folder, as the machine calls it.
    pub fn folder(&self) -> PathBuf {
        Path::new(DEVICES).join(&self.address)
    }
}

impl System<'_> {
    /// A vendor's cards, but for those that are passed to a virtual machine.
    pub fn cards(&self, vendor: u32) -> Vec<Card> {
        let cards = entries(&self.path(DEVICES)).into_iter().filter_map(|folder| {
            let number = |name| {
                u32::from_str_radix(read_text(&folder.join(name))?.trim_start_matches("0x"), 16)
                    .ok()
            };
            let is_gpu =
                number("vendor")? == vendor && matches!(number("class")? >> 16, 0x03 | 0x12);
            let driver = fs::read_link(folder.join("driver")).ok().map(|link| file_name(&link));
            is_gpu.then(|| Card {
                address: file_name(&folder),
                device: number("device").unwrap_or(0),
                driver,
            })
        });
        cards.filter(|card| card.driver.as_deref() != Some("vfio-pci")).collect()
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let driver = self.driver.as_deref().unwrap_or("none");
        write!(f, "PCI {} (device {:#06x}, driver {driver})", self.address, self.device)
    }
}
