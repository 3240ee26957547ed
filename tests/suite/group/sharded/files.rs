//! The checkpoints of a `ShardedTrainer`, and PyTorch's files.

use burn_data_parallel::{Exchange, NamedTensors};

use super::*;

#[test]
fn a_checkpoint_passes_between_both_trainers_and_groups_of_any_size() {
    type Both = (Language, Net);
    let folder = tempfile::tempdir().unwrap();
    let (path, fresh) = (folder.path().join("run.bpk"), || (Language::lazy(), net()));
    let loss = |net: &Both, (tokens, rows)| net.0.loss(tokens) + net.1.loss(rows);
    let (data, mut bare) = (
        || (tokens(None), batch(6, 0, &home())),
        Bare::new(fresh(), adamw()),
    );
    let start = TrainerConfig::new().init(wrap(bare.net.clone(), 1), adamw());
    start.unwrap().save_with(&path, &0_usize).unwrap();
    for (round, (size, is_sharded)) in [(3, true), (2, false), (1, true), (2, true), (1, false)]
        .into_iter()
        .enumerate()
    {
        ProcessGroup::threads(size, |group| {
            macro_rules! go_on {
                ($trainer:expr) => {{
                    let mut trainer = $trainer;
                    assert_eq!(trainer.load_with::<usize>(&path).unwrap(), round);
                    trainer
                        .step_over(RATE, group.is_main().then(data), |net, data| {
                            Loss::mean(loss(net, data))
                        })
                        .unwrap();
                    trainer.save_with(&path, &(round + 1)).unwrap();
                }};
            }
            match is_sharded {
                true => go_on!(shard(&group, TrainerConfig::new(), fresh())),
                false => go_on!(
                    TrainerConfig::new()
                        .init(join(&group, fresh()), adamw())
                        .unwrap()
                ),
            }
        });
        bare.step(|net| loss(net, data()));
        assert_same_state(
            &fresh().load_file(&path).unfreeze(),
            &bare.net.clone().unfreeze(),
        );
    }
}

#[test]
fn pytorchs_files_come_in_and_go_out_as_for_a_whole_model() {
    let folder = tempfile::tempdir().unwrap();
    let (file, source) = (|name| folder.path().join(name), (Language::lazy(), net()));
    let expected = source.export_pytorch().unwrap();
    let mut shards = [expected.clone(), expected.clone()];
    let side = |name: &str| usize::from(name.ends_with("bias"));
    for (at, name) in ["a", "b"].into_iter().enumerate() {
        shards[at].retain(|name, _| side(name) == at);
        shards[at].insert("mask", TensorData::from([true]));
        shards[at].save(file(name)).unwrap();
    }
    let names = expected
        .names()
        .chain(["mask"])
        .map(|name| (name, ["a", "b"][side(name)]));
    let index = serde_json::json!({ "weight_map": std::collections::BTreeMap::from_iter(names) });
    std::fs::write(file("index.json"), index.to_string()).unwrap();
    let mut broken = (Language::lazy(), net()).export_pytorch().unwrap();
    broken.insert("1.unused.weight", TensorData::from([1.0_f32]));
    broken.save(file("broken")).unwrap();

    ProcessGroup::threads(SIZE, |group| {
        let mut trainer = shard(&group, TrainerConfig::new(), (Language::lazy(), net()));
        let imported = trainer.import_pytorch(file("index.json")).unwrap();
        assert!(imported.missing.is_empty() && imported.skipped == ["mask"]);
        assert_blames(
            trainer.import_pytorch(file("broken")),
            Some(0),
            &["`1.unused.weight`", "shape"],
        );
        assert_blames(
            trainer.export_pytorch(file("broken/out")),
            Some(0),
            &["cannot access"],
        );
        trainer.export_pytorch(file("out")).unwrap();
        assert_eq!(state(&trainer.into_model().unwrap()), state(&source));
    });
    assert_eq!(NamedTensors::load(file("out")).unwrap(), expected);
}
