//! A model's files, from the Hugging Face Hub or from a folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use hf_hub::api::sync::ApiBuilder;
use tokenizers::Tokenizer;

use crate::batch::Masker;
use crate::model::{MaskedLm, RobertaConfig};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const PYTORCH_WEIGHTS: &str = "model.safetensors";
const BURN_WEIGHTS: &str = "model.bpk";

/// From the names in `transformers` to ours, applied in turn.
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
    folder: PathBuf,
}

impl Checkpoint {
    /// Opens a folder, or else downloads the model of that name.
    pub(crate) fn open(name: &str) -> Result<Self> {
        let folder = match Path::new(name).is_dir() {
            true => PathBuf::from(name),
            false => download(name).with_context(|| {
                format!("`{name}` is no folder, and the Hub does not give a model of that name")
            })?,
        };
        let cannot_read = |file| format!("cannot read {}", folder.join(file).display());
        let config = fs::read(folder.join(CONFIG)).with_context(|| cannot_read(CONFIG))?;
        let config: RobertaConfig = serde_json::from_slice(&config)
            .with_context(|| format!("{} as a RoBERTa model's", cannot_read(CONFIG)))?;
        let kind = (config.model_type.as_str(), config.hidden_act.as_str());
        ensure!(
            matches!(kind, ("roberta" | "xlm-roberta", "gelu")),
            "`{name}` is a {} model with {}; name a RoBERTa model with gelu",
            kind.0,
            kind.1
        );
        let mut tokenizer = Tokenizer::from_file(folder.join(TOKENIZER))
            .map_err(|error| anyhow!("{}: {error}", cannot_read(TOKENIZER)))?;
        // Rows are cut and padded here, and a `<mask>` in the text is only text.
        tokenizer.with_truncation(None).map_err(|e| anyhow!(e))?;
        tokenizer.with_padding(None).set_encode_special_tokens(true);
        Ok(Self {
            config,
            tokenizer,
            folder,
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
        let cannot_load = |path: &Path| format!("cannot load {}", path.display());
        let path = self.folder.join(BURN_WEIGHTS);
        if path.exists() {
            return net.try_load_file(&path).with_context(|| cannot_load(&path));
        }
        let path = self.folder.join(PYTORCH_WEIGHTS);
        let store = SafetensorsStore::from_file(&path).with_from_adapter(PyTorchToBurnAdapter);
        let rename = |store: SafetensorsStore, (from, to)| store.with_key_remapping(from, to);
        let loaded = net.load_from(&mut RENAMES.into_iter().fold(store, rename));
        loaded.with_context(|| cannot_load(&path))?;
        Ok(net)
    }

    /// Writes a folder that `open` takes. `net` may be wrapped or bare: the files are the same.
    pub(crate) fn save(&self, net: impl Module, folder: &Path) -> Result<()> {
        // Written aside first, so that a full disk leaves an earlier result whole.
        let aside = tempfile::tempdir_in(folder)?;
        net.save_file(aside.path().join(BURN_WEIGHTS))?;
        for file in [CONFIG, TOKENIZER] {
            fs::copy(self.folder.join(file), aside.path().join(file))?;
        }
        for file in [CONFIG, TOKENIZER, BURN_WEIGHTS] {
            fs::rename(aside.path().join(file), folder.join(file))?;
        }
        Ok(())
    }
}

fn download(name: &str) -> Result<PathBuf> {
    let model = ApiBuilder::from_env().build()?.model(name.to_owned());
    let config = model.get(CONFIG)?;
    model.get(TOKENIZER)?;
    model.get(PYTORCH_WEIGHTS)?;
    Ok(config.with_file_name(""))
}
