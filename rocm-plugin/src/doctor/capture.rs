//! Copies what the doctor reads, and leaves out whatever tells one machine or user from another.

use std::io;
use std::path::Path;

use stream_executor_gpu::system::Capture;

use super::installation::Installation;
use super::known_faults::MES_VERSION;
use super::topology::{self, Node};
use super::{OVERRIDE, VENDOR};
use crate::{install, tensile};

const LIBRARIES: &str = "/opt/rocm/lib";

pub(super) fn capture(to: &Capture<'_>) -> io::Result<()> {
    let system = &to.from;
    to.cards(VENDOR)?;
    for card in system.cards(VENDOR) {
        to.file(card.folder().join(MES_VERSION))?;
    }
    to.node("/dev/kfd")?;
    to.node("/dev/dxg")?;
    to.variables("rocm", |name| {
        name.starts_with(OVERRIDE) || name.ends_with("_VISIBLE_DEVICES") || name == "HSA_XNACK"
    })?;

    // Serial numbers become small ones, so that partitions of one GPU still share theirs.
    let mut serials = vec![0];
    for node in topology::nodes(system) {
        let mut properties: Vec<_> =
            node.properties.iter().map(|(key, value)| (key.as_str(), *value)).collect();
        properties.sort_unstable();
        for (_, value) in
            properties.iter_mut().filter(|(key, _)| ["unique_id", "hive_id"].contains(key))
        {
            if !serials.contains(value) {
                serials.push(*value);
            }
            *value = serials.iter().position(|serial| serial == value).unwrap_or(0) as u64;
        }
        let text: String =
            properties.iter().map(|(key, value)| format!("{key} {value}\n")).collect();
        to.write(system.shown(&node.folder).join("properties"), &text)?;
        if node.is_gpu() {
            to.node(&node.render_node())?;
        }
    }

    let Some(installation) = Installation::new(system) else { return Ok(()) };
    capture_runtime(to, &installation)?;
    for component in install::COMPONENTS {
        let mut sonames = [&component.sonames[..], component.older].concat();
        sonames.dedup();
        for library in
            sonames.iter().filter_map(|soname| installation.search.locate(system, &[soname]))
        {
            if install::is_unversioned(&library) {
                let soname = component.soname(installation.major);
                to.library_named(soname, soname, LIBRARIES)?;
            } else {
                to.library(&library, LIBRARIES)?;
            }
        }
    }
    if let Some(rocblas) = installation.component(system, &install::ROCBLAS) {
        for processor in tensile::installed(system, &rocblas.path) {
            let index = format!("rocblas/library/TensileLibrary_lazy_{processor}.dat");
            to.write(Path::new(LIBRARIES).join(index), "")?;
        }
    }
    if let Some(hipblaslt) = installation.component(system, &install::HIPBLASLT) {
        for processor in topology::nodes(system).iter().map(Node::processor) {
            if tensile::hipblaslt_has_kernels(system, &hipblaslt.path, &processor) {
                let index = format!("hipblaslt/library/TensileLibrary_lazy_{processor}.dat");
                to.write(Path::new(LIBRARIES).join(index), "")?;
            }
        }
    }
    Ok(())
}

/// In the copy's standard folder a library is found only by a name with its version.
fn capture_runtime(to: &Capture<'_>, installation: &Installation) -> io::Result<()> {
    let by_number = || installation.release().map(|[major, minor]| format!("{major}.{minor}"));
    if let Some(release) = installation.release_name().map(|(name, _)| name).or_else(by_number) {
        to.write("/opt/rocm/.info/version", &format!("{release}\n"))?;
    }
    if !install::is_unversioned(&installation.hip) {
        return to.library(&installation.hip, LIBRARIES);
    }
    let soname = format!("libamdhip64.so.{}", installation.major);
    to.library_named(&soname, &soname, LIBRARIES)
}
