//! Where a model's files come from: a folder, or the Hugging Face Hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};
use indicatif::{ProgressBar, ProgressStyle};

pub(crate) enum Source {
    Folder(PathBuf),
    Hub(String),
}

impl Source {
    /// The folder called `name` if there is one, and else the Hub's model of that name.
    pub(crate) fn new(name: &str) -> Self {
        match Path::new(name).is_dir() {
            true => Self::Folder(name.into()),
            false => Self::Hub(name.to_owned()),
        }
    }

    /// The path of one of the model's files, which is downloaded if need be.
    pub(crate) fn file(&self, file: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.join(file)),
            Self::Hub(name) => download(name, file).with_context(|| {
                format!("`{name}` is no folder, and the Hub does not give its {file}")
            }),
        }
    }
}

fn download(name: &str, file: &str) -> Result<PathBuf> {
    let mirrored = Cache::from_env().path().join("mirrored");
    let mirrored = mirrored.join(format!("models--{}", name.replace('/', "--")));
    let path = mirrored.join(file);
    if path.exists() {
        return Ok(path);
    }
    let model = ApiBuilder::from_env().build()?.model(name.to_owned());
    match model.get(file) {
        // Some mirrors leave out the headers by which hf-hub files a download in its cache.
        Err(ApiError::MissingHeader(_)) => {}
        cached => return Ok(cached?),
    }
    let body = ureq::get(&model.url(file)).call()?.into_reader();
    std::fs::create_dir_all(&mirrored)?;
    let mut partial = tempfile::NamedTempFile::new_in(&mirrored)?;
    let style = ProgressStyle::with_template("{msg} {bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let mut body = bar.with_message(file.to_owned()).wrap_read(body);
    std::io::copy(&mut body, &mut partial)?;
    partial.persist(&path)?;
    Ok(path)
}
