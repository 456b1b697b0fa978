//! Finds out whether rocBLAS and hipBLASLt have kernels for a GPU. rocBLAS aborts the process if it
//! has none.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use stream_executor_gpu::Gpu;
use stream_executor_gpu::system::{Advice, System, entries, file_name, matching};

use crate::target;

const VARIABLE: &str = "ROCBLAS_TENSILE_LIBPATH";

/// Claims the libraries' tables of kernels for the processor of `gpu`. The first claim in a process
/// stands, so this gives the processor that holds them, if that is another.
pub(crate) fn claim_kernel_tables(gpu: &'static Gpu) -> Result<(), &'static str> {
    static HOLDER: OnceLock<&str> = OnceLock::new();
    let processor = target::processor(&gpu.info.target);
    let holder = *HOLDER.get_or_init(|| processor);
    if holder == processor { Ok(()) } else { Err(holder) }
}

/// The folder that rocBLAS will read, given its file under its soname.
fn folder(system: &System<'_>, library: &Path) -> PathBuf {
    if let Some(named) = std::env::var_os(VARIABLE) {
        return system.path(named);
    }
    let beside = library.parent().unwrap_or(library);
    // Debian and Ubuntu patch it to look under its version, so that several can be installed.
    let major = library.extension().unwrap_or_default().display();
    let versioned = format!("rocblas/{major}*/library");
    let places =
        ["../../Tensile/library", "library", "../rocblas/library", "rocblas/library", &versioned];
    let found =
        places.iter().find_map(|place| matching(vec![beside.to_owned()], place).into_iter().next());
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
    folders.into_iter().flat_map(|folder| entries(&folder)).map(|path| file_name(&path)).collect()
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

/// Every processor that the rocBLAS at `library` has files for.
pub(crate) fn installed(system: &System<'_>, library: &Path) -> Vec<String> {
    let root = folder(system, library);
    let names = file_names(matching(vec![root.clone()], "gfx*").into_iter().chain([root]));
    processors(&names).into_iter().map(str::to_owned).collect()
}

/// Whether the hipBLASLt at `library` has kernels for `target`.
pub(crate) fn hipblaslt_has_kernels(system: &System<'_>, library: &Path, target: &str) -> bool {
    let beside = library.parent().unwrap_or(library);
    let root = match std::env::var_os("HIPBLASLT_TENSILE_LIBPATH") {
        Some(named) => system.path(named),
        None => beside.join("hipblaslt/library"),
    };
    let mut names = file_names([folder_for(&root, target)]);
    // An index may be compressed.
    for name in &mut names {
        name.truncate(name.trim_end_matches(".zlib").len());
    }
    processors(&names).contains(target::processor(target))
}

/// Why the rocBLAS at `library` cannot run on `target`, and the fix. `variable` is the override
/// that would apply to this GPU.
pub(crate) fn problem(
    system: &System<'_>,
    library: &Path,
    target: &str,
    variable: &str,
) -> Option<Advice> {
    let folder = folder_for(&folder(system, library), target);
    let processor = target::processor(target);
    if processors(&file_names([folder.clone()])).contains(processor) {
        return None;
    }
    let mut installed = installed(system, library);
    installed.retain(|other| other != processor);
    let mut fix = format!("install a rocBLAS that was built for {processor}");
    if let Some(relative) = target::relative(processor)
        && installed.iter().any(|other| other == relative.processor)
    {
        let version = relative.version;
        fix = format!("`export {variable}={version}` to run the kernels of its family, or {fix}");
    }
    if std::env::var_os(VARIABLE).is_some() {
        fix = format!("`unset {VARIABLE}`, which names that folder, or {fix}");
    }
    let message = format!(
        "rocBLAS has no kernels for {processor} in {}, only for [{}]",
        system.shown(&folder).display(),
        installed.join(", ")
    );
    Some(Advice { message, fix })
}

#[cfg(test)]
mod tests {
    use std::fs;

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
            problem(
                &System::LIVE,
                &root.path().join(format!("lib/librocblas.so.{major}")),
                target,
                "",
            )
            .is_none()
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
