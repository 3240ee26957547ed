//! The heap of a trainer's processes, with whole and with sharded weights, beside that of bare burn.

use std::process::Command;

use burn::module::Lora;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Loss, ProcessGroup, Reduce, Trainer, TrainerConfig};

use crate::checkpoints::heap;
use crate::home;

const WIDTH: usize = 512;

fn net() -> TransformerEncoder {
    TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 8, 12)
        .with_dropout(0.0)
        .init(&home())
}

fn rows() -> Tensor<3> {
    Tensor::ones([1, 16, WIDTH], &home())
}

fn loss(net: &TransformerEncoder, x: Tensor<3>) -> Tensor<1> {
    net.forward(TransformerEncoderInput::new(x)).tanh().mean()
}

fn show(name: &str, peak: f64) {
    println!(
        "{name:44}{:8.0} MB{:8.1} bytes per parameter",
        peak / 1e6,
        peak / net().num_params() as f64
    );
}

pub(crate) fn measure() {
    let group = ProcessGroup::from_env().expect("a group");
    if group.size() > 1 {
        return in_group(&group);
    }
    println!(
        "Peak heap for a 12-layer transformer of {} parameters, with AdamW",
        net().num_params()
    );
    let bare = heap(|| {
        let (mut net, mut optimizer) = (net(), AdamWConfig::new().init());
        for _ in 0..3 {
            let grads = GradientsParams::from_grads(loss(&net, rows()).backward(), &net);
            net = optimizer.step(1e-3, net, grads);
        }
    });
    show("one process, bare burn", bare[0]);
    let alone = |config| heap(|| train(&mut whole(config, &group)))[0];
    show("one process, Trainer", alone(TrainerConfig::new()));
    show(
        "one process, in place",
        alone(TrainerConfig::new().with_in_place(true)),
    );
    for processes in ["2", "8"] {
        let mut launcher = Command::new("mpirun");
        launcher.args("--allow-run-as-root --oversubscribe --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -n".split(' '));
        launcher
            .arg(processes)
            .arg(std::env::current_exe().expect("this program"))
            .arg("sharded");
        assert!(launcher.status().expect("Open MPI's `mpirun`").success());
    }
}

fn train<W>(trainer: &mut Trainer<TransformerEncoder, W>) {
    for _ in 0..3 {
        trainer
            .step(1e-3, rows(), |net, x| Loss::mean(loss(net, x)))
            .expect("a step");
    }
}

fn whole(config: TrainerConfig, group: &ProcessGroup) -> Trainer<TransformerEncoder> {
    let wrapper = DataParallelConfig::new().with_group(group);
    let model = wrapper.init(net(), [Device::flex()]).expect("a wrapper");
    config
        .init(model, AdamWConfig::new().init())
        .expect("a trainer")
}

fn in_group(group: &ProcessGroup) {
    let folder = tempfile::tempdir().expect("a folder");
    let [checkpoint, exported] =
        ["run.bpk", "model.safetensors"].map(|name| folder.path().join(name));
    let measure = |name: &str, work: &mut dyn FnMut()| {
        let own = Tensor::<1>::from_floats([heap(work)[0]], &Device::flex());
        let most = group
            .all_reduce(own, Reduce::Max)
            .expect("a maximum")
            .into_scalar();
        if group.is_main() {
            show(&format!("the fullest of {}, {name}", group.size()), most);
        }
    };
    for (name, in_place) in [("Trainer", false), ("in place", true)] {
        let mut trainer = None;
        measure(&format!("{name}: building"), &mut || {
            trainer = Some(whole(TrainerConfig::new().with_in_place(in_place), group));
        });
        measure(&format!("{name}: training"), &mut || {
            let mut trainer = trainer.take().expect("a trainer");
            train(&mut trainer);
            // This waits for the weights of the last step.
            trainer.into_model();
        });
    }
    let sharded = |config: TrainerConfig| {
        let trainer = config.init_sharded(net(), group, &home(), AdamWConfig::new().init());
        trainer.expect("a trainer")
    };
    measure("sharded, in place: training", &mut || {
        train(&mut sharded(TrainerConfig::new().with_in_place(true)));
    });
    measure("sharded, LoRA: training", &mut || {
        let mut trainer = sharded(TrainerConfig::new());
        trainer.apply_lora(Lora::new(8, 16.0)).expect("adapters");
        train(&mut trainer);
    });
    let mut trainer = None;
    measure("sharded: building", &mut || {
        trainer = Some(sharded(TrainerConfig::new()));
    });
    let mut trainer = trainer.expect("a trainer");
    measure("sharded: training", &mut || train(&mut trainer));
    measure("sharded: saving", &mut || {
        trainer.save(&checkpoint).expect("a save")
    });
    measure("sharded: exporting", &mut || {
        trainer.export_pytorch(&exported).expect("an export")
    });
    measure("sharded: importing", &mut || {
        drop(trainer.import_pytorch(&exported).expect("an import"))
    });
    measure("sharded: loading", &mut || {
        trainer.load(&checkpoint).expect("a load")
    });
}
