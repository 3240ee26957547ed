//! The training text, as rows of tokens.

use anyhow::{Result, anyhow, ensure};
use tokenizers::Tokenizer;

use crate::model::RobertaConfig;
pub(crate) use crate::text_file::{lines, read};

pub(crate) const SAMPLE: &str = include_str!("../sample.txt");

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
