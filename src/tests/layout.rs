//! The order of the folders, which the architecture page gives.

use std::fs;
use std::path::Path;

/// The names in the first column of the page's table, from the top down.
fn documented_order() -> Vec<&'static str> {
    let page = include_str!("../../docs/architecture.md");
    let section = page
        .split("\n## ")
        .find(|section| section.starts_with("The folders"))
        .unwrap();
    let cells = section
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    cells
        .map(|name| name.trim_end_matches('/').trim_end_matches(".rs"))
        .collect()
}

/// The code in a file or a folder, without comments and tests.
fn code(path: &Path) -> String {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect()
}

#[test]
fn a_folder_uses_only_those_below_it() {
    let (order, mut seen) = (documented_order(), 0);
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "tests"].contains(&name) {
            continue;
        }
        let place = order.iter().position(|listed| *listed == name);
        let place = place.unwrap_or_else(|| panic!("list `{name}` in docs/architecture.md"));
        for after in code(&path).split("crate::").skip(1) {
            let used = after
                .split(|c: char| !c.is_alphanumeric() && c != '_')
                .next()
                .unwrap();
            assert!(
                order[place..].contains(&used),
                "`{name}` uses `crate::{used}`, which is not below it"
            );
        }
        seen += 1;
    }
    assert_eq!(seen, order.len());
}
