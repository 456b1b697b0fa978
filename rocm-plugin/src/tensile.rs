//! Finds out whether rocBLAS has kernels for a GPU, since it aborts the process if it has none.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use stream_executor_gpu::ffi::Search;

use crate::target;

const VARIABLE: &str = "ROCBLAS_TENSILE_LIBPATH";

/// The folder that rocBLAS will read, given its file and the major number of its soname.
fn folder(library: &Path, major: &str) -> PathBuf {
    if let Some(named) = std::env::var_os(VARIABLE) {
        return named.into();
    }
    let beside = library.parent().unwrap_or(library);
    // Debian and Ubuntu patch it to look under its version, so that several can be installed.
    let versioned = format!("rocblas/{major}*/library");
    let places =
        ["../../Tensile/library", "library", "../rocblas/library", "rocblas/library", &versioned];
    let found = places
        .iter()
        .find_map(|place| Search::matching(vec![beside.to_owned()], place).into_iter().next());
    found.unwrap_or_else(|| beside.join("rocblas/library"))
}

/// The subfolder for `target` if there is one, even an empty one, and otherwise `folder` itself.
fn folder_for(folder: &Path, target: &str) -> PathBuf {
    let processor = target::processor(target);
    let with_mode = target
        .split(':')
        .find(|part| part.starts_with("xnack"))
        .map(|mode| format!("{processor}-{mode}"));
    let mut subfolders =
        with_mode.as_deref().into_iter().chain([processor]).map(|name| folder.join(name));
    subfolders.find(|subfolder| subfolder.exists()).unwrap_or_else(|| folder.to_owned())
}

fn file_names(folders: impl IntoIterator<Item = PathBuf>) -> Vec<String> {
    let entries =
        folders.into_iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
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

/// Why the rocBLAS at `library`, whose soname ends in `major`, cannot run on `target`, and the fix.
pub(crate) fn problem(library: &Path, major: &str, target: &str) -> Option<String> {
    let (root, processor) = (folder(library, major), target::processor(target));
    let folder = folder_for(&root, target);
    if processors(&file_names([folder.clone()])).contains(processor) {
        return None;
    }
    let names = file_names(Search::matching(vec![root.clone()], "gfx*").into_iter().chain([root]));
    let mut installed = processors(&names);
    installed.remove(processor);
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
        "rocBLAS has no kernels for {processor} in {}, only for [{installed}]; {fix}",
        folder.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folder_that_this_rocblas_reads_counts() {
        let root = tempfile::tempdir().unwrap();
        let install = |folder: &str, processor: &str| {
            let folder = root.path().join("lib/rocblas").join(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(format!("TensileLibrary_lazy_{processor}.dat")), "").unwrap();
        };
        let works = |major, target| {
            problem(&root.path().join("lib/librocblas.so"), major, target).is_none()
        };
        install("4.4.1/library", "gfx90a");
        install("5/library", "gfx942");
        install("5/library/gfx908-xnack+", "gfx908");
        assert!(
            works("4", "gfx90a:xnack-")
                && works("5", "gfx942")
                && works("5", "gfx908:sramecc+:xnack+")
        );
        assert!(!works("4", "gfx942") && !works("5", "gfx908:xnack-"));

        fs::create_dir(root.path().join("lib/rocblas/5/library/gfx942")).unwrap();
        assert!(!works("5", "gfx942"));
    }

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
