//! The names of AMD's processors, as in `gfx90a:sramecc+:xnack-`.

/// The processor without its features.
pub(crate) fn processor(target: &str) -> &str {
    target.split(':').next().unwrap_or(target)
}

/// The target with only the features that its processor has.
///
/// Some runtimes report others too, and the compiler refuses those or takes the process down. A
/// feature that is left out means "either", so dropping one is always safe.
pub(crate) fn for_compiler(target: &str) -> String {
    let known: &[&str] = match processor(target) {
        "gfx906" | "gfx908" | "gfx90a" | "gfx940" | "gfx941" | "gfx942" | "gfx950" => {
            &["sramecc", "xnack"]
        }
        "gfx900" | "gfx904" | "gfx1010" | "gfx1011" | "gfx1012" | "gfx1013" => &["xnack"],
        _ => &[],
    };
    let stated = |feature: &&str| {
        target.split(':').find(|part| part.strip_suffix(['+', '-']) == Some(feature))
    };
    [processor(target)]
        .into_iter()
        .chain(known.iter().filter_map(stated))
        .collect::<Vec<_>>()
        .join(":")
}

/// The `HSA_OVERRIDE_GFX_VERSION` that runs the kernels of a relative, with that relative.
/// Processors of another family are never offered: they start, and then crash.
pub(crate) fn relative(processor: &str) -> Option<(&'static str, &'static str)> {
    match processor {
        "gfx1031" | "gfx1032" | "gfx1033" | "gfx1034" | "gfx1035" | "gfx1036" => {
            Some(("10.3.0", "gfx1030"))
        }
        "gfx1101" => Some(("11.0.0", "gfx1100")),
        "gfx1103" => Some(("11.0.2", "gfx1102")),
        "gfx90c" => Some(("9.0.0", "gfx900")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn features_that_the_processor_lacks_are_dropped() {
        assert_eq!(for_compiler("gfx900:sramecc-:xnack-"), "gfx900:xnack-");
        assert_eq!(for_compiler("gfx1030:xnack-"), "gfx1030");
        assert_eq!(for_compiler("gfx90a:xnack-:sramecc+"), "gfx90a:sramecc+:xnack-");
        assert_eq!(for_compiler("gfx942"), "gfx942");
    }
}
