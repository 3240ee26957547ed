//! Text files, as users save them.

use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Reads UTF-8, or UTF-16 with a byte order mark.
pub(crate) fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 without its mark passes for UTF-8 that is full of zeros.
    ensure!(
        !is_malformed && !text.contains('\0'),
        "{} is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8",
        path.display()
    );
    Ok(text.into_owned())
}

/// The lines that are not blank, whatever ends them.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> {
    // Files that were joined carry a byte order mark at each seam.
    let is_padding = |c: char| c.is_whitespace() || c == '\u{feff}';
    let lines = text.split(['\n', '\r']);
    lines
        .map(move |line| line.trim_matches(is_padding))
        .filter(|line| !line.is_empty())
}
