//! The manual's links lead to files and headings that exist.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The text of each page, by its real path.
pub fn pages() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap();
    let entries = [root.join("docs"), root].into_iter().flat_map(|it| fs::read_dir(it).unwrap());
    let paths = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "md"));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// What a link to a heading ends in.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect()
}

#[test]
fn every_link_has_its_target() {
    let pages = pages();
    let mut broken = Vec::new();
    for (page, text) in &pages {
        let prose = text
            .split("```")
            .step_by(2)
            .flat_map(|part| part.split('`').step_by(2))
            .collect::<String>();
        let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                Ok(page.clone())
            } else {
                page.with_file_name(file).canonicalize()
            };
            let has_heading = |text: &String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !target.is_ok_and(|target| {
                heading.is_empty() || pages.get(&target).is_some_and(has_heading)
            }) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(pages.len() > 2 && broken.is_empty(), "{broken:#?}");
}
