//! Greedy decoding on every replica, each of which keeps the cache of its own rows.

use burn_data_parallel::{DataParallel, Error, Kept, Rows};

use crate::model::{Cache, Gpt2};

/// The tokens that follow each prompt: `limit` of them, or fewer if one is `end`. `progress` is told
/// how many each step has added.
pub(crate) fn decode(
    model: &DataParallel<Gpt2>,
    prompts: &[Vec<u32>],
    limit: usize,
    end: u32,
    mut progress: impl FnMut(usize),
) -> Result<Vec<Vec<u32>>, Error> {
    let step = |net: &Gpt2, (rows, cache): (Rows<Vec<u32>>, Option<Kept<Cache>>)| {
        let mut cache = cache.map(Kept::into_inner).unwrap_or_default();
        (Rows(net.next_tokens(&rows, &mut cache)), Kept::new(cache))
    };
    let mut texts = vec![Vec::new(); prompts.len()];
    let mut input = (Rows(prompts.to_vec()), None);
    let goes_on = |text: &Vec<u32>| text.len() < limit && text.last() != Some(&end);
    while texts.iter().any(goes_on) {
        let (next, cache) = model.par_run(input, step)?;
        // A row that has ended stays in the batch, since the cache has a row for it.
        let open = texts
            .iter_mut()
            .zip(&next)
            .filter(|(text, _)| goes_on(text));
        progress(open.map(|(text, &token)| text.push(token)).count());
        input = (next.iter().map(|&token| vec![token]).collect(), Some(cache));
    }
    Ok(texts)
}
