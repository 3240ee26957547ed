//! Loading and saving a model with its config and tokenizer.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use tokenizers::Tokenizer;

use crate::batch::Masker;
use crate::hub::Source;
use crate::model::{MaskedLm, RobertaConfig};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const PYTORCH_WEIGHTS: &str = "model.safetensors";
const BURN_WEIGHTS: &str = "model.bpk";

/// The replacements, applied in order, that turn a tensor's name in `transformers` into its name here.
const RENAMES: [(&str, &str); 14] = [
    (r"^roberta\.", "transformer."),
    (r"^lm_head\.", "head."),
    (r"\.word_embeddings\.", ".words."),
    (r"\.position_embeddings\.", ".positions."),
    (r"\.token_type_embeddings\.", ".segments."),
    (r"\.layer\.", ".layers."),
    (r"\.attention\.self\.", ".mha."),
    (r"\.attention\.output\.dense\.", ".mha.output."),
    (r"\.attention\.output\.LayerNorm\.", ".norm_1."),
    (r"\.intermediate\.dense\.", ".pwff.linear_inner."),
    (r"\.output\.dense\.", ".pwff.linear_outer."),
    (r"\.output\.LayerNorm\.", ".norm_2."),
    (r"\.LayerNorm\.", ".norm."),
    (r"\.layer_norm\.", ".norm."),
];

pub(crate) struct Checkpoint {
    pub(crate) config: RobertaConfig,
    pub(crate) tokenizer: Tokenizer,
    source: Source,
}

impl Checkpoint {
    /// Opens a folder, or else downloads the model of that name.
    pub(crate) fn open(name: &str) -> Result<Self> {
        let source = Source::new(name);
        let path = source.file(CONFIG)?;
        let config = fs::read(&path).with_context(|| cannot_load(&path))?;
        let config: RobertaConfig = serde_json::from_slice(&config)
            .with_context(|| format!("{} as a RoBERTa model's", cannot_load(&path)))?;
        let kind = (config.model_type.as_str(), config.hidden_act.as_str());
        ensure!(
            matches!(kind, ("roberta" | "xlm-roberta", "gelu")),
            "`{name}` is a {} model with {}; name a RoBERTa model with gelu",
            kind.0,
            kind.1
        );
        let path = source.file(TOKENIZER)?;
        let mut tokenizer = Tokenizer::from_file(&path)
            .map_err(|error| anyhow!("{}: {error}", cannot_load(&path)))?;
        // Rows are cut and padded here, and a `<mask>` in the text is only text.
        tokenizer.with_truncation(None).map_err(|e| anyhow!(e))?;
        tokenizer.with_padding(None).set_encode_special_tokens(true);
        Ok(Self {
            config,
            tokenizer,
            source,
        })
    }

    pub(crate) fn masker(&self) -> Result<Masker> {
        let mask = self.tokenizer.token_to_id("<mask>");
        Ok(Masker {
            mask: mask.context("the tokenizer has no `<mask>`; name a RoBERTa model")?,
            pad: self.config.pad_token_id,
            vocabulary: self.config.vocab_size as u32,
        })
    }

    /// The bare model, with the weights that `save` wrote or else with PyTorch's.
    pub(crate) fn load(&self, dropout: f64, device: &Device) -> Result<MaskedLm> {
        let mut net = self.config.init(dropout, device);
        if let Source::Folder(folder) = &self.source
            && let path = folder.join(BURN_WEIGHTS)
            && path.exists()
        {
            return net.try_load_file(&path).with_context(|| cannot_load(&path));
        }
        let path = self.source.file(PYTORCH_WEIGHTS)?;
        let store = SafetensorsStore::from_file(&path).with_from_adapter(PyTorchToBurnAdapter);
        let rename = |store: SafetensorsStore, (from, to)| store.with_key_remapping(from, to);
        let loaded = net.load_from(&mut RENAMES.into_iter().fold(store, rename));
        loaded.with_context(|| cannot_load(&path))?;
        Ok(net)
    }

    /// Writes a folder that `open` takes. `net` may be wrapped or bare: the files are the same.
    pub(crate) fn save(&self, net: impl Module, folder: &Path) -> Result<()> {
        // The files are written to a temporary folder first, so that a full disk leaves an earlier result whole.
        let aside = tempfile::tempdir_in(folder)?;
        net.save_file(aside.path().join(BURN_WEIGHTS))?;
        for file in [CONFIG, TOKENIZER] {
            fs::copy(self.source.file(file)?, aside.path().join(file))?;
        }
        for file in [CONFIG, TOKENIZER, BURN_WEIGHTS] {
            fs::rename(aside.path().join(file), folder.join(file))?;
        }
        Ok(())
    }
}

fn cannot_load(path: &Path) -> String {
    format!("cannot load {}", path.display())
}
