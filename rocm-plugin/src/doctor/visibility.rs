//! Which GPUs the visibility variables leave. ROCr and HIP read their lists by different rules.

/// The variables in force, in the order that they apply, each with its value.
pub(super) fn filters() -> Vec<(&'static str, String)> {
    let set =
        |name: &'static str| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
    set("ROCR_VISIBLE_DEVICES")
        .into_iter()
        .chain(set("HIP_VISIBLE_DEVICES").or_else(|| set("CUDA_VISIBLE_DEVICES")))
        .collect()
}

/// The places in `uuids` that a variable keeps, in its order. A bad entry ends the list.
pub(super) fn apply(variable: &str, value: &str, uuids: &[Option<String>]) -> Vec<usize> {
    let is_rocr = variable.starts_with("ROCR");
    let unquoted = if is_rocr {
        None
    } else {
        value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'))
    };
    let mut kept = Vec::new();
    for entry in unquoted.unwrap_or(value).split(',') {
        let index = if is_rocr { rocr_entry(entry.trim(), uuids) } else { hip_entry(entry, uuids) };
        match index {
            Some(index) if index < uuids.len() && !kept.contains(&index) => kept.push(index),
            // HIP passes over a repeated entry, while ROCr ends the list there.
            Some(index) if index < uuids.len() && !is_rocr => {}
            _ => break,
        }
    }
    kept
}

fn matches(uuids: &[Option<String>], fits: impl Fn(&str) -> bool) -> Vec<usize> {
    (0..uuids.len()).filter(|&index| uuids[index].as_deref().is_some_and(&fits)).collect()
}

fn rocr_entry(entry: &str, uuids: &[Option<String>]) -> Option<usize> {
    let entry = entry.to_uppercase();
    if entry.starts_with("GPU-") {
        let found =
            matches(uuids, |uuid| entry.len() >= 5 && uuid.to_uppercase().starts_with(&entry));
        return (found.len() == 1).then(|| found[0]);
    }
    // A number as C reads it.
    match entry.strip_prefix("0X") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None => usize::from_str_radix(&entry, if entry.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

fn hip_entry(entry: &str, uuids: &[Option<String>]) -> Option<usize> {
    if entry.starts_with("GPU-") {
        return matches(uuids, |uuid| uuid.starts_with(entry)).first().copied();
    }
    entry.parse().ok().filter(|index: &usize| index.to_string() == entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_layer_reads_its_list_by_its_own_rules() {
        let uuids = ["GPU-ab00", "GPU-cd00", "GPU-cd00"].map(|uuid| Some(uuid.to_owned()));
        for (value, rocr, hip) in [
            ("", &[][..], &[][..]),
            ("2,0", &[2, 0], &[2, 0]),
            ("0x1, 02", &[1, 2], &[]),
            ("\"1\"", &[], &[1]),
            ("0,0,1", &[0], &[0, 1]),
            ("1,-1,0", &[1], &[1]),
            ("0,3", &[0], &[0]),
            ("gpu-AB", &[0], &[]),
            ("GPU-cd", &[], &[1]),
        ] {
            assert_eq!(apply("ROCR_VISIBLE_DEVICES", value, &uuids), rocr, "{value}");
            assert_eq!(apply("HIP_VISIBLE_DEVICES", value, &uuids), hip, "{value}");
        }
    }
}
