//! Loading a GPT-2 model of `transformers`.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn_data_parallel::{Exchange, NamedTensors};
use tokenizers::Tokenizer;

use crate::hub::Source;
use crate::model::{Gpt2, Gpt2Config};

pub(crate) fn config(source: &Source) -> Result<Gpt2Config> {
    let path = source.file("config.json")?;
    let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let config: Gpt2Config = serde_json::from_slice(&text)
        .with_context(|| format!("cannot load {} as a GPT-2 model's", path.display()))?;
    let (kind, activation) = (&config.model_type, &config.activation_function);
    ensure!(
        kind == "gpt2" && activation == "gelu_new",
        "this is a {kind} model with {activation}; name a gpt2 model with gelu_new"
    );
    Ok(config)
}

pub(crate) fn tokenizer(source: &Source) -> Result<Tokenizer> {
    let path = source.file("tokenizer.json")?;
    let mut tokenizer = Tokenizer::from_file(&path)
        .map_err(|error| anyhow!("cannot load {}: {error}", path.display()))?;
    // Prompts are padded here, and an `<|endoftext|>` in one is only text.
    tokenizer.with_truncation(None).map_err(|e| anyhow!(e))?;
    tokenizer.with_padding(None).set_encode_special_tokens(true);
    Ok(tokenizer)
}

pub(crate) fn weights(source: &Source, config: &Gpt2Config, device: &Device) -> Result<Gpt2> {
    let path = source.file("model.safetensors")?;
    let load = || {
        // GPT-2's linear layers have burn's layout and not PyTorch's, so only names change.
        let mut values = NamedTensors::load(&path)?.rename(|name| {
            let name = name.strip_prefix("transformer.").unwrap_or(name);
            match name.contains("ln_") {
                true => name.replace("weight", "gamma").replace("bias", "beta"),
                false => name.to_owned(),
            }
        })?;
        // Older files store the attention's mask, and the tied output layer a second time.
        values.retain(|name, _| !name.ends_with(".attn.bias") && !name.ends_with(".masked_bias"));
        if values.get("lm_head.weight") == values.get("wte.weight") {
            values.remove("lm_head.weight");
        }
        let mut net = config.init(device);
        net.set_parameters(&values).map(|()| net)
    };
    load().with_context(|| format!("cannot load {}", path.display()))
}
