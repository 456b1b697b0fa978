//! The GPUs that the kernel's KFD driver shows.

use std::collections::HashMap;
use std::path::PathBuf;

use stream_executor_gpu::system::{Card, System, entries, file_name, read_text};

use crate::target;

pub(super) const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

/// A CPU or a GPU. A key that is missing, or is no number, is left out.
pub(super) struct Node {
    pub folder: PathBuf,
    pub properties: HashMap<String, u64>,
}

/// The topology's nodes, in the driver's order.
pub(super) fn nodes(system: &System<'_>) -> Vec<Node> {
    let numbered = entries(&system.path(NODES)).into_iter();
    let mut folders: Vec<(u64, _)> =
        numbered.filter_map(|folder| Some((file_name(&folder).parse().ok()?, folder))).collect();
    folders.sort();
    let node = |(_, folder): (u64, PathBuf)| {
        let text = read_text(&folder.join("properties")).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
        Node {
            properties: pairs
                .filter_map(|(key, value)| Some((key.to_owned(), value.trim().parse().ok()?)))
                .collect(),
            folder,
        }
    };
    folders.into_iter().map(node).collect()
}

impl Node {
    fn get(&self, key: &str) -> Option<u64> {
        self.properties.get(key).copied().filter(|&value| value != 0)
    }

    /// A container sees the folders of the GPUs that it was not given, but cannot read them.
    pub fn is_readable(&self) -> bool {
        !self.properties.is_empty()
    }

    pub fn is_gpu(&self) -> bool {
        self.get("simd_count").is_some()
    }

    /// The GPU's processor, as in `gfx90a`. It is empty if the node does not say.
    pub fn processor(&self) -> String {
        match (self.get("gfx_target_version"), self.get("device_id")) {
            (Some(version), _) => {
                target::named([version / 10_000, version / 100 % 100, version % 100])
            }
            (None, id) => target::of_device(id.unwrap_or(0)).to_owned(),
        }
    }

    pub fn is_integrated(&self) -> bool {
        // The MI300A has CPU cores too, but is no GPU to pass over.
        let processor = self.processor();
        target::is_integrated(&processor)
            || (self.get("cpu_cores_count").is_some() && processor != "gfx942")
    }

    pub fn render_node(&self) -> String {
        format!("/dev/dri/renderD{}", self.get("drm_render_minor").unwrap_or(0))
    }

    pub fn uuid(&self) -> Option<String> {
        self.get("unique_id").map(|id| format!("GPU-{id:016x}"))
    }

    /// Whether this node is `card`, or a partition of it. Partitions differ only in the PCI
    /// function.
    pub fn is_on(&self, card: &Card) -> bool {
        let parts: Vec<_> = card
            .address
            .split([':', '.'])
            .filter_map(|part| u64::from_str_radix(part, 16).ok())
            .collect();
        let (&[domain, bus, slot, _], Some(location)) =
            (&parts[..], self.properties.get("location_id"))
        else {
            return true;
        };
        (location >> 8, location >> 3 & 31) == (bus, slot)
            && self.properties.get("domain").is_none_or(|&own| own == domain)
    }
}
