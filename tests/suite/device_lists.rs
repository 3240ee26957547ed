//! Finding, parsing and checking lists of devices.

use burn::tensor::FloatDType;
use burn_data_parallel::{DataParallel, available_devices, parse_devices};

use crate::common::process::alone;
use crate::common::*;

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

#[cfg(not(any(feature = "cuda", feature = "rocm", feature = "wgpu", feature = "tch")))]
#[test]
fn without_a_gpu_there_is_one_replica_per_core() {
    alone(&[], || {
        assert_eq!(available_devices(), vec![flex(); cores()])
    });
}

#[cfg(feature = "wgpu")]
#[test]
fn a_software_renderer_is_not_taken_for_a_gpu() {
    let is_software =
        |device| format!("{device:?}").contains("Wgpu") && !format!("{device:?}").contains("Gpu(");
    assert!(!available_devices().iter().any(is_software));
}

#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[test]
#[ignore = "it needs an OpenGL driver with EGL"]
fn opengl_is_refused_with_the_name_of_the_missing_driver() {
    alone(&[("VK_ICD_FILENAMES", "/dev/null")], || {
        let words = ["OpenGL", "no Vulkan driver", "`mesa-vulkan-drivers`"];
        assert_error(parse_devices("wgpu:default"), &words);
        let device = burn::tensor::Device::wgpu(Default::default());
        assert_error(
            DataParallel::new(Mlp::new(&home()), [flex(), device]),
            &words,
        );
    });
}

#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[test]
fn resuming_without_the_default_device_names_the_cure_and_loses_nothing() {
    use burn_data_parallel::{ShardedOptimizer, TrainerConfig};

    let no_driver = [
        ("BURN_DEVICE", "wgpu"),
        ("VK_ICD_FILENAMES", "/dev/null"),
        ("__EGL_VENDOR_LIBRARY_FILENAMES", "/dev/null"),
    ];
    alone(&no_driver, || {
        let words = ["default device", "set BURN_DEVICE"];
        let (adam, data) = (burn::optim::AdamConfig::new().init(), batch(7, 0, &home()));
        let mut model = wrap(Mlp::new(&home()), 2);
        let file = tempfile::NamedTempFile::new().unwrap();
        let trainer = TrainerConfig::new().init(model.clone(), adam.clone());
        let mut trainer = trainer.unwrap();
        trainer.step(RATE, data.clone(), Mlp::mean_loss).unwrap();
        trainer.save(&file).unwrap();
        assert_error(trainer.load(&file), &words);

        let mut step = |optimizer: &mut ShardedOptimizer| {
            let step = model.par_backward(data.clone(), Mlp::mean_loss).unwrap();
            optimizer.step(RATE, &mut model, step.grads)
        };
        let mut optimizer = ShardedOptimizer::new(adam);
        step(&mut optimizer).unwrap();
        let record = optimizer.to_record().unwrap();
        let (len, mut optimizer) = (record.len(), optimizer.load_record(record));
        assert_error(step(&mut optimizer), &words);
        assert_eq!(optimizer.to_record().unwrap().len(), len);
    });
}

#[test]
fn burn_device_picks_the_back_end() {
    alone(&[("BURN_DEVICE", "ndarray")], || {
        assert_eq!(available_devices(), vec![ndarray(); cores()]);
    });
}

#[test]
fn burn_device_never_falls_back_quietly() {
    alone(
        &[("BURN_DEVICE", "cuda"), ("CUDA_VISIBLE_DEVICES", "")],
        || {
            assert!(std::panic::catch_unwind(available_devices).is_err());
        },
    );
}

#[test]
fn lists_are_read_as_people_type_them() {
    assert_eq!(parse_devices(" CPU:2, cpu:1,").unwrap(), vec![flex(); 3]);
    assert_eq!(parse_devices("cpu").unwrap().len(), cores());
    assert_eq!(parse_devices("auto").unwrap(), available_devices());
}

#[test]
fn a_device_that_is_missing_is_an_error_and_is_not_skipped() {
    assert_error(parse_devices("cpu:1,cuda:99"), &["`cuda:99`"]);
    assert_error(parse_devices("wgpu:99"), &["`wgpu:99`"]);
    for (vendor, is_enabled) in [
        ("rocm", cfg!(feature = "rocm")),
        ("metal", cfg!(feature = "metal")),
        ("vulkan", cfg!(feature = "vulkan")),
    ] {
        let error = assert_error(parse_devices(&format!("{vendor}:99")), &[vendor]);
        let cure = format!("build with the `{vendor}` feature");
        assert_eq!(error.to_string().contains(&cure), !is_enabled);
    }
    assert_error(parse_devices("tch-gpu:99"), &["`tch-gpu:99`"]);
    assert_error(parse_devices("gpu"), &["`gpu`", "cuda:INDEX"]);
    assert_error(parse_devices("cpu:0"), &["counts replicas"]);
    assert_error(parse_devices("cpu:1024,cpu:1"), &["more than 1024"]);
    assert_error(parse_devices(""), &["no devices"]);
}

#[test]
fn devices_whose_default_float_types_differ_are_refused() {
    alone(&[], || {
        ndarray().configure(FloatDType::F64).unwrap();
        let words = ["F32", "F64", "`Device::configure`"];
        assert_error(DataParallel::new(Mlp::new(&home()), mixed(2)), &words);
        assert_error(DataParallel::new(Mlp::new(&home()), [ndarray()]), &words);
    });
}

#[cfg(feature = "tch")]
#[test]
fn libtorch_replicas_divide_the_cores_and_leave_the_callers_threads_alone() {
    alone(&[], || {
        let before = tch::get_num_threads();
        let model = DataParallel::new(Mlp::new(&flex()), parse_devices("tch-cpu").unwrap());
        let threads = model.unwrap().par_each(|_, _, _| tch::get_num_threads());
        assert_eq!(threads.unwrap(), vec![1; cores()]);
        assert_eq!(
            std::thread::spawn(tch::get_num_threads).join().unwrap(),
            before
        );
    });
}
