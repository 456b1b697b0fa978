//! The GPUs on the PCI bus, which show even when no driver has taken them.

use std::fs;
use std::path::{Path, PathBuf};

use super::{System, entries, file_name, read_text};

const DEVICES: &str = "/sys/bus/pci/devices";
/// The PCI base classes of display controllers and of processing accelerators.
const GPU_CLASSES: [u32; 2] = [0x03, 0x12];

/// A display controller or an accelerator.
#[derive(Clone, Debug)]
pub struct Card {
    /// The card's PCI address, as in `0000:03:00.0`.
    pub address: String,
    /// The card's PCI device id.
    pub device: u32,
    /// The kernel driver that has it.
    pub driver: Option<String>,
}

impl Card {
    /// The card's folder, as the machine calls it.
    pub fn folder(&self) -> PathBuf {
        Path::new(DEVICES).join(&self.address)
    }
}

impl System<'_> {
    /// A vendor's cards, but for those that are passed to a virtual machine.
    pub fn cards(&self, vendor: u32) -> Vec<Card> {
        let mut cards = Vec::new();
        for folder in entries(&self.path(DEVICES)) {
            let number = |name| {
                let text = read_text(&folder.join(name))?;
                u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
            };
            let is_gpu = number("vendor") == Some(vendor)
                && number("class").is_some_and(|class| GPU_CLASSES.contains(&(class >> 16)));
            let driver = fs::read_link(folder.join("driver")).ok().map(|link| file_name(&link));
            if is_gpu && driver.as_deref() != Some("vfio-pci") {
                let device = number("device").unwrap_or(0);
                cards.push(Card { address: file_name(&folder), device, driver });
            }
        }
        cards
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let driver = self.driver.as_deref().unwrap_or("none");
        write!(f, "PCI {} (device {:#06x}, driver {driver})", self.address, self.device)
    }
}
