//! Quick tests on a tiny random model, and ignored ones on the real one:
//! `cargo test --release -p finetune -- --ignored --nocapture --test-threads 1`

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use burn_data_parallel::{Exchange, NamedTensors};
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::*;

fn args(flags: &[&str]) -> Args {
    Args::parse_from([&["finetune", "--dropout", "0"], flags].concat())
}

/// A folder with a random model of three layers, whose tokens are the sample's words.
fn tiny_model() -> TempDir {
    let words: BTreeSet<_> = text::SAMPLE.split_whitespace().collect();
    let words = ["<s>", "<pad>", "</s>", "<mask>"].into_iter().chain(words);
    let vocab: serde_json::Map<_, _> = words.zip(0..).map(|(w, n)| (w.into(), n.into())).collect();
    let config = json!({
        "model_type": "roberta", "hidden_act": "gelu", "vocab_size": vocab.len(),
        "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3,
        "max_position_embeddings": 130, "type_vocab_size": 1, "layer_norm_eps": 1e-5,
        "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
    });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "<mask>" },
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let checkpoint = Checkpoint::open(name(&folder)).unwrap();
    let net = checkpoint.config.init(0.0, &Device::flex());
    checkpoint.save(net, folder.path()).unwrap();
    folder
}

fn name(folder: &TempDir) -> &str {
    folder.path().to_str().unwrap()
}

fn largest_gap(a: impl IntoIterator<Item = f32>, b: impl IntoIterator<Item = f32>) -> f32 {
    let gaps = a.into_iter().zip(b).map(|(a, b)| (a - b).abs());
    gaps.max_by(f32::total_cmp).unwrap()
}

/// The loss of each step.
fn curve(flags: &[&str]) -> Vec<f32> {
    let (_, trainer, course) = prepare(&args(flags)).unwrap();
    let folder = TempDir::new().unwrap();
    let mut run = course.start(trainer, folder.path()).unwrap();
    let updates = std::iter::from_fn(|| run.step(train::loss).unwrap());
    updates.map(|update| update.loss as f32).collect()
}

/// The largest gap between the loss curves of one replica and of two.
fn gap_between_curves(flags: &[&str]) -> f32 {
    let [one, two] = ["cpu:1", "cpu:2"].map(|on| curve(&[flags, &["--devices", on]].concat()));
    largest_gap(one, two)
}

fn weights(folder: &TempDir) -> NamedTensors {
    let net = Checkpoint::open(name(folder)).unwrap();
    let net = net.load(0.0, &Device::flex().autodiff()).unwrap();
    net.named_parameters().unwrap()
}

/// Runs `reference.py`, which leaves its answer in `file`.
fn reference(task: &str, file: &NamedTempFile, rest: &[&str]) -> NamedTensors {
    let mut python = Command::new(std::env::var("DP_TEST_PYTHON").unwrap_or("python3".into()));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/reference.py"));
    python
        .args([task, &args(&[]).model])
        .arg(file.path())
        .args(rest);
    assert!(python.status().unwrap().success());
    NamedTensors::load(file.path()).unwrap()
}

#[test]
fn two_replicas_have_the_loss_curve_of_one() {
    let folder = tiny_model();
    let flags = [
        "--model",
        name(&folder),
        "--steps",
        "3",
        "--batch-size",
        "5",
    ];
    assert!(gap_between_curves(&flags) < 1e-4);
}

#[test]
fn the_result_loads_bare_and_its_frozen_layers_have_not_moved() {
    let folder = tiny_model();
    let before = weights(&folder);
    let folders = ["--model", name(&folder), "--output", name(&folder)];
    let flags = ["--steps", "1", "--batch-size", "4", "--max-tokens", "6"];
    run(&args(&[&folders[..], &flags].concat())).unwrap();
    let after = weights(&folder);
    for name in before.names().filter(|name| name.ends_with("weight")) {
        let trains = name.starts_with("head.") || name.contains("layers.2.");
        assert_eq!(before[name] != after[name], trains, "{name}");
    }
}

#[test]
fn a_resumed_run_with_every_option_ends_where_the_whole_one_did() {
    let (start, output) = (tiny_model(), TempDir::new().unwrap());
    let flags = "--steps 3 --save-every 2 --batch-size 3 --max-tokens 6 --learning-rate 0.01 \
                 --precision bf16 --clip 1 --accumulate 2 --lora 2";
    let mut flags = Vec::from_iter(flags.split(' '));
    flags.extend(["--model", name(&start), "--output", name(&output)]);
    // This job makes all three steps, and is lost before it has saved the third.
    let (_, trainer, course) = prepare(&args(&flags)).unwrap();
    let mut first = course
        .start(trainer, &output.path().join(CHECKPOINTS))
        .unwrap();
    (0..3).for_each(|_| drop(first.step(train::loss).unwrap()));
    let whole = first.into_trainer().into_model().materialize().unfreeze();
    let (before, whole) = (weights(&start), whole.named_parameters().unwrap());
    // The adapters have been folded in.
    assert!(before.names().eq(whole.names()));
    let changed = before.names().filter(|name| before[*name] != whole[*name]);
    let expected =
        ["query", "value"].map(|n| format!("transformer.encoder.layers.2.mha.{n}.weight"));
    assert_eq!(Vec::from_iter(changed), expected);

    run(&args(&flags)).unwrap();
    assert_eq!(weights(&output), whole);
    assert!(!output.path().join(CHECKPOINTS).exists());
}

#[test]
fn bf16_learns_as_f32_does() {
    let start = tiny_model();
    let flags =
        "--steps 16 --batch-size 8 --max-tokens 16 --freeze 0 --learning-rate 0.05 --precision";
    let [full, half] = ["f32", "bf16"].map(|precision| {
        let mut flags = Vec::from_iter(flags.split(' '));
        flags.extend([precision, "--model", name(&start)]);
        let curve = curve(&flags);
        curve[..4].iter().sum::<f32>() - curve[12..].iter().sum::<f32>()
    });
    assert!(
        full > 0.0 && half > 0.8 * full,
        "the loss fell by {half} and not {full}"
    );
}

#[test]
fn text_reads_alike_however_it_was_saved() {
    let file = NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        text::read(file.path()).map(|text| text::lines(&text).collect::<Vec<_>>().join("|"))
    };
    let untidy = "\u{feff}caf\u{e9} one\r\n\r\n \t\r\ntwo \rthree";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| untidy.encode_utf16().flat_map(bytes).collect();
    let clean = "caf\u{e9} one\ntwo\nthree\n";
    let files: [Vec<u8>; 4] = [
        clean.into(),
        untidy.into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for bytes in files {
        assert_eq!(read(&bytes).unwrap(), "caf\u{e9} one|two|three");
    }
    for bytes in [&b"caf\xe9"[..], b"o\0n\0e\0"] {
        assert!(read(bytes).unwrap_err().to_string().contains("as UTF-8"));
    }
}

#[test]
fn bad_flags_are_named() {
    let folder = tiny_model();
    let flags = "--freeze=4 --max-tokens=129 --learning-rate=NaN --clip=0 --lora=9";
    for flag in flags.split(' ') {
        let error = prepare(&args(&["--model", name(&folder), flag])).err();
        let error = error.unwrap().to_string();
        assert!(
            flag.starts_with(error.split(' ').next().unwrap()),
            "{error}"
        );
    }
}

#[test]
#[ignore = "downloads RoBERTa, and takes minutes"]
fn roberta_on_two_replicas_has_the_loss_curve_of_one() {
    let gap = gap_between_curves(&[]);
    println!("largest gap between the loss curves {gap:.1e}");
    assert!(gap < 1e-4);
}

#[test]
#[ignore = "downloads RoBERTa, and needs DP_TEST_PYTHON to name a Python with transformers"]
fn robertas_logits_are_those_of_transformers() {
    let sentences = [
        "The capital of France is Paris.",
        "Short.",
        "A na\u{ef}ve caf\u{e9} sold 1,024 croissants before 9 o'clock, and then it closed.",
    ];
    let args = args(&["--devices", "cpu:2"]);
    let theirs = reference("logits", &NamedTempFile::new().unwrap(), &sentences);

    let (checkpoint, trainer, _) = prepare(&args).unwrap();
    let (config, text) = (&checkpoint.config, sentences.join("\n"));
    let rows = text::tokenize(&text, &checkpoint.tokenizer, config, 128).unwrap();
    let tokens = batch::padded(&rows, config.pad_token_id, &Device::flex());
    let ours = trainer.model().valid().par_run(tokens, |net, tokens| {
        let is_real = tokens
            .clone()
            .flatten::<1>(0, 1)
            .not_equal_elem(config.pad_token_id);
        net.logits(tokens, is_real.argwhere().squeeze_dim(1))
    });
    let (ours, theirs) = (ours.unwrap().into_data(), &theirs["logits"]);
    assert_eq!(ours.shape(), theirs.shape());
    let gap = largest_gap(ours.iter::<f32>(), theirs.iter::<f32>());
    println!("largest gap between the logits {gap:.1e}");
    assert!(gap < 1e-3);
}

#[test]
#[ignore = "downloads RoBERTa, and needs DP_TEST_PYTHON to name a Python with transformers"]
fn robertas_losses_are_those_of_pytorch() {
    let flags = [
        "--devices",
        "cpu:2",
        "--steps",
        "8",
        "--freeze",
        "8",
        "--clip",
        "1",
    ];
    let (_, _, course) = prepare(&args(&flags)).unwrap();
    let labelled = |(step, batch): (usize, batch::Batch)| {
        let [rows, width] = batch.tokens.dims();
        let mut both = Vec::from_iter(batch.tokens.to_data().iter::<i64>());
        for answers in batch.answers {
            let mut labels = vec![-100; width];
            answers
                .into_iter()
                .for_each(|(at, token)| labels[at] = token.into());
            both.extend(labels);
        }
        (step.to_string(), TensorData::new(both, [2, rows, width]))
    };
    let batches: NamedTensors = course
        .loader()
        .unwrap()
        .updates(..8)
        .flat_map(Result::unwrap)
        .enumerate()
        .map(labelled)
        .collect();
    let file = NamedTempFile::new().unwrap();
    batches.save(file.path()).unwrap();
    let theirs = reference("losses", &file, &["8", &course.rate.to_string(), "1"]);
    let gap = largest_gap(curve(&flags), theirs["losses"].iter::<f32>());
    println!("largest gap to PyTorch's losses {gap:.1e}");
    assert!(gap < 1e-3);
}
