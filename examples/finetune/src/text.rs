//! The training text, as rows of tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;

use crate::model::RobertaConfig;

pub(crate) const SAMPLE: &str = include_str!("../sample.txt");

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

/// One row per line, between the start and end tokens. A line over `limit` tokens becomes several.
pub(crate) fn tokenize(
    text: &str,
    tokenizer: &Tokenizer,
    config: &RobertaConfig,
    limit: usize,
) -> Result<Vec<Vec<u32>>> {
    let longest = config.longest_row();
    ensure!(
        (3..=longest).contains(&limit),
        "--max-tokens is {limit}; this model takes 3 to {longest}"
    );
    let mut rows = Vec::new();
    for line in lines(text) {
        let tokens = tokenizer.encode(line, false).map_err(|e| anyhow!(e))?;
        let row = |part: &[u32]| [&[config.bos_token_id], part, &[config.eos_token_id]].concat();
        rows.extend(tokens.get_ids().chunks(limit - 2).map(row));
    }
    ensure!(
        !rows.is_empty(),
        "the text is blank; give at least one line"
    );
    Ok(rows)
}
