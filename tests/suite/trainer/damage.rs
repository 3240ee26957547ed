//! Checkpoints that have been damaged, and saves that have been cut short.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::checkpoint::{scratch, train};
use super::*;

#[test]
fn no_damaged_checkpoint_loads() {
    let (_folder, path) = scratch();
    let mut trainer = TrainerConfig::new()
        .with_ema(0.9)
        .init(wrap(Mlp::new(&home()), 1), adam())
        .unwrap();
    train(&mut trainer, 2);
    trainer.save_with(&path, "state").unwrap();
    train(&mut trainer, 3);
    let (whole, before) = (std::fs::read(&path).unwrap(), state(trainer.model()));
    let mut refuses = |damage: &mut dyn FnMut(&mut [u8])| {
        let mut bytes = whole.clone();
        damage(&mut bytes);
        std::fs::write(&path, bytes).unwrap();
        assert_error(trainer.load(&path), &["run.bpk", "damaged"]);
    };
    let mut rng = StdRng::seed_from_u64(7);
    for at in 0..whole.len() {
        refuses(&mut |bytes| bytes[at] ^= rng.random_range(1..=255_u8));
    }
    for start in (0..whole.len()).step_by(509) {
        refuses(&mut |bytes| bytes[start..whole.len().min(start + 4096)].fill(0));
        refuses(&mut |bytes| bytes[start..].fill(0));
    }
    assert_eq!((state(trainer.model()), trainer.steps()), (before, 3));
}

/// A limit on the size of files stands in for a full disk. Past it the system kills the process, or
/// if that signal is ignored, fails the write.
#[cfg(unix)]
#[test]
fn a_save_that_is_killed_or_finds_the_disk_full_leaves_the_old_checkpoint() {
    let mut trainer = trainer(wide(), 1, adam());
    if process::is_child() {
        train(&mut trainer, 1);
        assert_error(
            trainer.save(std::env::var("DP_TEST_PATH").unwrap()),
            &["cannot access"],
        );
        return;
    }
    let (folder, path) = scratch();
    trainer.save(&path).unwrap();
    let old = std::fs::read(&path).unwrap();
    for (trap, survives) in [
        ("trap '' XFSZ", true),
        ("ulimit -c 0", false),
        ("ulimit -c 0", false),
    ] {
        let child = process::child(std::thread::current().name().unwrap());
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &format!("{trap}; ulimit -f 8; exec \"$@\""), "sh"]);
        shell.arg(child.get_program()).args(child.get_args());
        shell.envs(
            child
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        let output = shell.env("DP_TEST_PATH", &path).output().unwrap();
        assert_eq!(output.status.code(), survives.then_some(0), "{output:?}");
        assert_eq!(std::fs::read(&path).unwrap(), old);
        assert_eq!(
            folder.path().read_dir().unwrap().count(),
            if survives { 1 } else { 2 }
        );
    }
    trainer.save(&path).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
