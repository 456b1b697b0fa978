//! Finds the name that was most likely meant, for the error about a missing tensor.

/// Longer names are not compared, since one comparison takes the product of the two lengths.
const MAX_NAME_BYTES: usize = 256;
/// The search gives up after comparing this many pairs of characters, which is enough for about
/// 30,000 names of 60 characters.
const MAX_WORK: usize = 100_000_000;

/// The one of `names` that takes the fewest edits to turn into `wanted`, if any is near it.
///
/// Of equally near names, the first wins. If there are too many to compare, there is no answer,
/// since the best so far may not be the nearest.
pub(super) fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    nearest_within(wanted, names, MAX_WORK)
}

fn nearest_within<'a>(
    wanted: &str,
    names: impl Iterator<Item = &'a str>,
    mut budget: usize,
) -> Option<&'a str> {
    if wanted.len() > MAX_NAME_BYTES {
        return None;
    }
    let wanted = wanted.to_ascii_lowercase();
    let mut best = None;
    let mut best_distance = usize::MAX;
    for name in names {
        // The distance is at least the difference of the lengths.
        if name.len() > MAX_NAME_BYTES || name.len().abs_diff(wanted.len()) >= best_distance {
            continue;
        }
        budget = budget.checked_sub(wanted.len() * name.len())?;
        if let Some(distance) = distance_if_near(&wanted, &name.to_ascii_lowercase())
            && distance < best_distance
        {
            best = Some(name);
            best_distance = distance;
        }
    }
    best
}

/// The edit distance of two names, if it is at most a third of the longer one, or if the longer
/// one only adds a scope, as `module.fc.weight` does to `fc.weight`.
fn distance_if_near(a: &str, b: &str) -> Option<usize> {
    let (shorter, longer) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    if let Some(scope) = longer.strip_suffix(shorter)
        && scope.ends_with('.')
        && scope.len() <= shorter.len()
    {
        return Some(scope.len());
    }
    let distance = strsim::osa_distance(a, b);
    (distance <= longer.chars().count() / 3).then_some(distance)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_that_runs_over_its_budget_suggests_nothing() {
        let search = |budget| nearest_within("abcdef", ["abcdxx", "abcdex"].into_iter(), budget);
        assert_eq!(search(72), Some("abcdex"));
        assert_eq!(search(71), None);
    }

    #[test]
    fn a_very_long_name_is_not_compared() {
        let longest = "a".repeat(MAX_NAME_BYTES);
        let too_long = "a".repeat(MAX_NAME_BYTES + 1);
        assert_eq!(nearest(&longest[1..], [&*longest].into_iter()), Some(&*longest));
        assert_eq!(nearest(&longest, [&*too_long].into_iter()), None);
        assert_eq!(nearest(&too_long, [&*longest].into_iter()), None);
    }
}
