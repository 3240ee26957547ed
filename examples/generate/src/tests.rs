//! Tests on a tiny model. `check.py` compares the real one with `transformers`.

use std::fs;

use burn::prelude::*;
use burn_data_parallel::Exchange;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::model::Cache;

const WORDS: [&str; 9] = ["a", "b", "c", "d", "e", "f", "g", "h", "."];

/// A folder with a model whose files have the names of `transformers`.
fn tiny_model() -> TempDir {
    let vocab: serde_json::Map<_, _> =
        (WORDS.iter().zip(0..).map(|(&w, n)| (w.into(), n.into()))).collect();
    let config = json!({
        "model_type": "gpt2", "activation_function": "gelu_new", "vocab_size": WORDS.len(),
        "n_positions": 20, "n_embd": 8, "n_head": 2, "n_layer": 2, "layer_norm_epsilon": 1e-5,
        "eos_token_id": 8,
    });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "." },
    });
    let folder = tempfile::tempdir().unwrap();
    let path = |file| folder.path().join(file);
    fs::write(path("config.json"), config.to_string()).unwrap();
    fs::write(path("tokenizer.json"), tokenizer.to_string()).unwrap();
    let net = checkpoint::config(&source(&folder))
        .unwrap()
        .init(&Device::flex());
    let (mut values, mut at) = (net.named_parameters().unwrap(), 0.0_f64);
    for (name, data) in &mut values {
        // Large positions and no offsets, so that the texts do not settle on one token.
        let size = match name.rsplit_once('.').unwrap() {
            ("wpe", _) => 3.0,
            (_, "bias" | "beta") => 0.1,
            _ => 1.0,
        };
        let wave = data.iter::<f32>().map(|_| {
            at += 1.0;
            (size * (at * at * 0.61).sin()) as f32
        });
        *data = TensorData::new(wave.collect(), data.shape().clone());
    }
    let theirs = |name: &str| {
        format!("transformer.{name}")
            .replace("gamma", "weight")
            .replace("beta", "bias")
    };
    values
        .rename(theirs)
        .unwrap()
        .save(path("model.safetensors"))
        .unwrap();
    folder
}

fn source(folder: &TempDir) -> Source {
    Source::Folder(folder.path().into())
}

fn output(folder: &TempDir, flags: &[&str]) -> Result<String> {
    let first = [
        "generate",
        "--json",
        "--model",
        folder.path().to_str().unwrap(),
    ];
    let mut out = Vec::new();
    run(Args::parse_from([&first, flags].concat()), &mut out)?;
    Ok(String::from_utf8(out)?)
}

#[test]
fn any_replicas_give_what_the_bare_model_gives_without_a_cache() {
    let folder = tiny_model();
    let config = checkpoint::config(&source(&folder)).unwrap();
    let net = checkpoint::weights(&source(&folder), &config, &Device::flex()).unwrap();
    let prompts = [
        vec![1],
        vec![2, 3, 4, 5, 0],
        vec![7, 7],
        vec![6, 1, 0],
        vec![4],
    ];
    let alone = |prompt: &Vec<u32>| {
        let mut text = prompt.clone();
        for _ in 0..9 {
            text.extend(net.next_tokens(&[text.clone()], &mut Cache::default()));
        }
        text.split_off(prompt.len())
    };
    let texts = prompts.each_ref().map(alone);
    // A token that ends some of the texts early, and not all.
    let is_mixed =
        |end: &u32| (1..5).contains(&texts.iter().filter(|t| t[..8].contains(end)).count());
    let end = (0..9).find(is_mixed).unwrap_or_else(|| panic!("{texts:?}"));
    let oracle = texts.map(|text| {
        text.split_inclusive(|&token| token == end)
            .next()
            .unwrap()
            .to_vec()
    });

    for replicas in [1, 2, 7] {
        let model = DataParallel::new(net.clone(), vec![Device::flex(); replicas]).unwrap();
        let mut count = 0;
        let texts = decode::decode(&model, &prompts, 9, end, |tokens| count += tokens);
        assert_eq!(texts.unwrap(), oracle);
        assert_eq!(count, oracle.concat().len());
    }
}

#[test]
fn a_file_gives_what_the_command_line_gives() {
    let folder = tiny_model();
    let path = folder.path().join("prompts.txt");
    fs::write(&path, "\u{feff}a b c\r\n\r\nd\r\ne f").unwrap();
    let flags = [
        "--max-tokens",
        "5",
        "--batch-size",
        "1",
        "--file",
        path.to_str().unwrap(),
    ];
    let oracle = output(&folder, &["--max-tokens", "5", "a b c", "d", "e f"]).unwrap();
    assert_eq!(oracle.lines().count(), 3);
    assert_eq!(output(&folder, &flags).unwrap(), oracle);
}

#[test]
fn prompts_that_cannot_be_continued_are_refused() {
    let folder = tiny_model();
    for (prompt, words) in [
        ("", "prompt 2 is empty"),
        ("a b c", "prompt 2 has 3 tokens"),
    ] {
        let error = output(&folder, &["--max-tokens", "18", "a", prompt]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
