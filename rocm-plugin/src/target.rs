//! The names of AMD's processors, as in `gfx90a:sramecc+:xnack-`, and what is known of each.

use stream_executor_gpu::Gpu;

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

/// A processor whose kernels another of its family can run.
pub(crate) struct Relative {
    pub processor: &'static str,
    /// The value of `HSA_OVERRIDE_GFX_VERSION` that names it.
    pub version: &'static str,
}

/// The relative whose kernels `processor` can run. A processor of another family is never offered:
/// its kernels start, and then crash.
pub(crate) fn relative(processor: &str) -> Option<Relative> {
    match processor {
        "gfx1031" | "gfx1032" | "gfx1033" | "gfx1034" | "gfx1035" | "gfx1036" => {
            Some(Relative { processor: "gfx1030", version: "10.3.0" })
        }
        "gfx1101" | "gfx1151" => Some(Relative { processor: "gfx1100", version: "11.0.0" }),
        "gfx1103" => Some(Relative { processor: "gfx1102", version: "11.0.2" }),
        "gfx90c" => Some(Relative { processor: "gfx900", version: "9.0.0" }),
        _ => None,
    }
}

/// The processor of a major, a minor and a stepping number. The last two are written in hex.
pub(crate) fn named([major, minor, stepping]: [u64; 3]) -> String {
    format!("gfx{major}{minor:x}{stepping:x}")
}

/// The processor that a value of `HSA_OVERRIDE_GFX_VERSION` names, if the runtime can read it.
pub(crate) fn overridden(value: &str) -> Option<String> {
    let numbers: Option<Vec<u64>> = value.split('.').map(|part| part.parse().ok()).collect();
    let version @ [major, minor, stepping] = numbers?.try_into().ok()?;
    (major < 64 && minor.max(stepping) < 256).then(|| named(version))
}

/// The processors within which one can run the code of another.
const FAMILIES: &[&[&str]] = &[
    &["gfx801", "gfx802", "gfx803", "gfx805", "gfx810"],
    &["gfx900", "gfx902", "gfx904", "gfx909", "gfx90c"],
    &["gfx906"],
    &["gfx908"],
    &["gfx90a"],
    &["gfx940", "gfx941", "gfx942"],
    &["gfx950"],
    &["gfx1010", "gfx1011", "gfx1012", "gfx1013"],
    &["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"],
    &["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"],
    &["gfx1170", "gfx1171", "gfx1172"],
    &["gfx1200", "gfx1201"],
    &["gfx1250"],
    &["gfx1251"],
];

pub(crate) fn is_known(processor: &str) -> bool {
    FAMILIES.iter().any(|family| family.contains(&processor))
}

pub(crate) fn runs_code_of(processor: &str, other: &str) -> bool {
    // The gfx906 only adds instructions to the gfx900's.
    (processor, other) == ("gfx906", "gfx900")
        || FAMILIES.iter().any(|family| family.contains(&processor) && family.contains(&other))
}

pub(crate) fn is_integrated(processor: &str) -> bool {
    let number = processor.trim_start_matches("gfx");
    ["902", "909", "90c", "1033", "1035", "1036", "1103"].contains(&number)
        || number.starts_with("115")
        || number.starts_with("117")
}

/// The first ROCm whose runtime knows the processor, for those that came after 6.0.
pub(crate) fn first_release(processor: &str) -> [u64; 2] {
    match processor {
        "gfx1150" | "gfx1151" => [6, 1],
        "gfx1200" | "gfx1201" => [6, 2],
        "gfx950" => [6, 3],
        _ => [0, 0],
    }
}

/// The processor of a PCI id, for the GPUs of kernels that are too old to name it. Empty if
/// unknown.
pub(crate) fn of_device(id: u64) -> &'static str {
    match id {
        0x67c0..=0x67ff => "gfx803",
        0x6860..=0x687f => "gfx900",
        0x66a0..=0x66af => "gfx906",
        0x7388..=0x7390 => "gfx908",
        0x7408..=0x7410 => "gfx90a",
        0x73a0..=0x73bf => "gfx1030",
        _ => "",
    }
}

/// Whether every release of hipBLASLt that we use can be built for the processor.
pub(crate) fn is_served_by_hipblaslt(processor: &str) -> bool {
    matches!(
        processor,
        "gfx90a" | "gfx942" | "gfx950" | "gfx1100" | "gfx1101" | "gfx1200" | "gfx1201"
    )
}

/// Whether the libraries can round `f32` inputs on `gpu` as TF32 does.
pub(crate) fn has_tf32(gpu: &Gpu) -> bool {
    matches!(processor(&gpu.info.target), "gfx940" | "gfx941" | "gfx942" | "gfx950")
}

/// The workspace that rocBLAS gives itself, and so what the kernels of products are tuned for.
pub(crate) fn max_workspace_bytes(gpu: &Gpu) -> usize {
    match processor(&gpu.info.target) {
        "gfx940" | "gfx941" | "gfx942" | "gfx950" => 128 << 20,
        _ => 32 << 20,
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
