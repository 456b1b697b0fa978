//! Finds out whether rocBLAS has kernels for a GPU, since it aborts the process if it has none.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use stream_executor_gpu::ffi::Search;

use crate::target;

const VARIABLE: &str = "ROCBLAS_TENSILE_LIBPATH";

/// The folder that rocBLAS will read, given where its library is.
fn folder(library: &Path) -> PathBuf {
    if let Some(named) = std::env::var_os(VARIABLE) {
        return named.into();
    }
    let beside = library.parent().unwrap_or(library);
    // The last is where Debian and Ubuntu patch it to look.
    let places = [
        "../../Tensile/library",
        "library",
        "../rocblas/library",
        "rocblas/library",
        "rocblas/*/library",
    ];
    let found = places
        .iter()
        .find_map(|place| Search::matching(vec![beside.to_owned()], place).into_iter().next());
    found.unwrap_or_else(|| beside.join("rocblas/library"))
}

/// The names in a folder and in its folders for single targets.
fn file_names(folder: &Path) -> Vec<String> {
    let folders =
        Search::matching(vec![folder.to_owned()], "gfx*").into_iter().chain([folder.to_owned()]);
    let entries = folders.flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

/// The processors that the files have kernels for.
fn processors(names: &[String]) -> BTreeSet<&str> {
    let is_index = |name: &str| name.ends_with(".dat") || name.ends_with(".yaml");
    // One index for all targets says nothing by its name, so then the code objects tell.
    let has_common_index =
        names.iter().any(|name| name.starts_with("TensileLibrary.") && is_index(name));
    let telling = names.iter().filter(|name| {
        let is_own_index = ["TensileLibrary_lazy_gfx", "TensileLibrary_gfx"]
            .iter()
            .any(|start| name.starts_with(start));
        (is_own_index && is_index(name)) || (has_common_index && name.ends_with("co"))
    });
    telling
        .filter_map(|name| {
            name[name.find("gfx")?..].split(|c: char| !c.is_ascii_alphanumeric()).next()
        })
        .collect()
}

/// Why the rocBLAS at `library` cannot run on `processor`, and the fix.
pub(crate) fn problem(library: &Path, processor: &str) -> Option<String> {
    let folder = folder(library);
    let names = file_names(&folder);
    let installed = processors(&names);
    if installed.contains(processor) {
        return None;
    }
    let mut fix = format!("install a rocBLAS that was built for {processor}");
    if let Some((version, _)) =
        target::relative(processor).filter(|(_, relative)| installed.contains(relative))
    {
        fix += &format!(", or set HSA_OVERRIDE_GFX_VERSION={version} to run those of its family");
    }
    if std::env::var_os(VARIABLE).is_some() {
        fix += &format!(", or correct {VARIABLE}, which names that folder");
    }
    let installed = installed.into_iter().collect::<Vec<_>>().join(", ");
    Some(format!(
        "rocBLAS has no kernels for {processor}: {} has them for [{installed}]; {fix}",
        folder.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_index_makes_a_target_installed() {
        let of = |names: &[&str]| {
            let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
            processors(&names).into_iter().collect::<Vec<_>>().join(" ")
        };
        let code = "Kernels.so-000-gfx906-xnack-.hsaco";
        assert_eq!(
            of(&["TensileLibrary_lazy_gfx90a.dat", "TensileLibrary_gfx1030.yaml", code]),
            "gfx1030 gfx90a"
        );
        assert_eq!(of(&["TensileLibrary.dat", code]), "gfx906");
        assert_eq!(of(&["TensileLibrary_Type_HH_Contraction_l_Ailk_gfx900.dat", code]), "");
    }
}
