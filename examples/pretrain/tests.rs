use std::path::Path;

use burn_data_parallel::{Exchange, NamedTensors};

use super::log::Losses;
use super::*;

const TEXT: &str =
    "A small text, of two lines.\nIt is enough for a few rows, and so for a few epochs too.\n";

fn args(folder: &Path, output: &str, more: &[&str]) -> Args {
    let [text, output] = ["text.txt", output].map(|name| folder.join(name).display().to_string());
    let small = "--steps 6 --batch-size 4 --piece 3 --context 8 --layers 1 --width 32 --learning-rate 3e-3 --devices cpu:1";
    let words = ["pretrain", &text, "--output", &output]
        .into_iter()
        .chain(small.split(' '));
    Args::parse_from(words.chain(more.iter().copied()))
}

fn checkpoint(args: &Args) -> std::path::PathBuf {
    let last = args.stop_at.unwrap_or(args.steps);
    args.output.join(format!("update-{last:08}.bpk"))
}

fn train(args: &Args, processes: usize) -> (NamedTensors, Losses) {
    ProcessGroup::threads(processes, |group| pretrain(args, &group).unwrap());
    let net = Gpt::new(args.sizes(), 0.0, &Device::flex()).load_file(checkpoint(args));
    (
        net.named_parameters().unwrap(),
        Losses::read(&args.output).unwrap(),
    )
}

fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("text.txt"), TEXT).unwrap();
    folder
}

#[test]
fn a_run_that_moves_from_three_processes_to_two_with_sharded_weights_ends_as_one_on_a_single_process()
 {
    let folder = folder();
    let args = |output, more: &[&str]| args(folder.path(), output, more);
    // Both begin from one checkpoint, since the tests share a generator.
    let [whole, moved] = ["whole", "moved"].map(|output| args(output, &["--stop-at", "1"]));
    train(&whole, 1);
    std::fs::create_dir(&moved.output).unwrap();
    std::fs::copy(checkpoint(&whole), checkpoint(&moved)).unwrap();
    let (expected, whole_log) = train(&args("whole", &[]), 1);
    assert_eq!(
        train(&args("moved", &["--stop-at", "3"]), 3)
            .1
            .training
            .len(),
        2
    );
    let (weights, log) = train(&args("moved", &["--sharded"]), 2);
    for (name, data) in &weights {
        assert!(
            data.iter::<f64>()
                .zip(expected[name].iter::<f64>())
                .all(|(a, b)| (a - b).abs() < 1e-5),
            "{name}"
        );
    }
    assert_eq!((log.training.len(), log.held_out.len()), (5, 1));
    assert!((log.held_out[0].1 - whole_log.held_out[0].1).abs() < 1e-5);
    assert!(log.held_out[0].1 < whole_log.training[0].1 - 0.1);
    assert!(
        std::fs::read_to_string(moved.output.join("loss.svg"))
            .unwrap()
            .contains("held out")
    );
}

#[test]
fn it_learns_in_bf16_and_does_not_go_on_with_other_rows() {
    let folder = folder();
    let (_, log) = train(
        &args(
            folder.path(),
            "run",
            &["--precision", "bf16", "--dropout", "0.1"],
        ),
        1,
    );
    assert!(log.held_out[0].1 < log.training[0].1 - 0.1);
    let other = pretrain(
        &args(folder.path(), "run", &["--seed", "1"]),
        &ProcessGroup::from_env().unwrap(),
    );
    assert!(
        other
            .err()
            .unwrap()
            .to_string()
            .contains("`with_shuffle` as Some(0)")
    );
}

#[test]
fn a_text_is_the_same_however_it_was_saved() {
    let folder = folder();
    let path = folder.path().join("text.txt");
    let read = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        text::read(&path)
    };
    let marked = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let wide = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [marked.as_bytes(), &wide, TEXT.trim_end().as_bytes()] {
        assert_eq!(*read(bytes).unwrap(), *TEXT.as_bytes());
    }
    assert!(
        read(b"caf\xe9")
            .unwrap_err()
            .to_string()
            .contains("save it as UTF-8")
    );
}
