//! Real processes, under MPI.

use std::process::Output;
use std::time::Duration;

use burn::tensor::Distribution;
use burn_data_parallel::ServiceConfig;
use signal_hook::consts::{SIGKILL, SIGSTOP};

use super::*;
use crate::common::launch::{SETTINGS, launch, passes, text};
use crate::common::process::{alone, is_child};

/// Signals the calling thread, which therefore gets no further. A signal to the whole process may go to another thread,
/// and take effect only once that has a core.
fn signal_self(signal: i32) {
    signal_hook::low_level::raise(signal).unwrap();
}

#[test]
fn training_is_as_on_threads() {
    passes(SIZE, &[], |group| {
        training::PROGRAMS.iter().for_each(|program| program(group))
    });
}

#[test]
fn calls_state_and_failures_are_as_on_threads() {
    passes(SIZE, &[], |group| {
        let all = [
            calls::PROGRAMS,
            state::PROGRAMS,
            failures::PROGRAMS,
            recipes::PROGRAMS,
        ]
        .concat();
        all.iter().for_each(|program| program(group));
    });
}

#[test]
fn sharded_weights_are_as_on_threads() {
    passes(SIZE, &[], |group| {
        let programs = [sharded::training::PROGRAMS, sharded::tuning::PROGRAMS].concat();
        programs.iter().for_each(|program| program(group))
    });
}

#[test]
fn tensors_of_any_size_arrive_whole() {
    passes(SIZE, &[], |group| {
        // These go in the header, in one frame, in several, and at last in the frames of a fast link.
        for len in [
            0,
            3,
            48 << 10,
            (48 << 10) + 1,
            (63 << 10) * 3 + 5,
            9 << 20,
            (3 << 20) + 7,
        ] {
            let of = |rank: u8| [rank, 7, 8, 9, 10].repeat(len / 5 + 1)[..len].to_vec();
            let own = TensorData::new(of(group.rank() as u8), [len]);
            let own = Tensor::<1, Int>::from_data(own, (&flex(), burn::tensor::DType::U8));
            let all = group.all_gather(own).unwrap().into_data();
            assert!(all.as_bytes() == [0, 1, 2].map(of).concat(), "{len}");
        }
    });
}

#[test]
fn processes_that_were_seeded_alike_draw_different_numbers() {
    passes(2, &[], |group| {
        assert_eq!(ProcessGroup::from_env().unwrap(), *group);
        let draw = || {
            flex().seed(7);
            drop(join(group, Mlp::new(&home())));
            let own = Tensor::<1>::random([4], Distribution::Default, &flex());
            values(&group.all_gather(own).unwrap())
        };
        let first = draw();
        assert!(first[..4] != first[4..] && first == draw());
    });
}

#[test]
fn a_process_that_returns_early_is_named_and_the_job_ends() {
    passes(SIZE, &[], failures::leave_early);
}

#[test]
fn a_service_that_is_still_at_work_does_not_keep_its_process_in_the_group() {
    passes(2, &[], |group| {
        let model = || join(group, Mlp::new(&home())).valid();
        for is_swapped in [false, true] {
            let (begin, has_begun) = std::sync::mpsc::channel();
            let never_ends = move |_: &Mlp, _: Tensor<2>| -> Tensor<2> {
                begin.send(()).unwrap();
                loop {
                    std::thread::park();
                }
            };
            let service = ServiceConfig::new().init(model(), never_ends).unwrap();
            if is_swapped {
                service.swap(model()).unwrap();
            }
            let _pending = service.submit(batch(1, 0, &flex()).0);
            has_begun.recv().unwrap();
        }
    });
}

/// As `launch`, for a program that takes its handle of the group.
fn launch_with_handle(program: fn(ProcessGroup)) -> Option<Output> {
    if !is_child() {
        return launch(2, &[], |_| {});
    }
    with_deadline(move || program(ProcessGroup::from_env().unwrap()));
    None
}

#[test]
fn a_handle_that_outlives_main_is_no_crash() {
    if let Some(output) = launch_with_handle(std::mem::forget) {
        assert!(output.status.success(), "{}", text(&output));
    }
}

#[test]
fn main_waits_for_a_thread_that_is_leaving() {
    let program = |group: ProcessGroup| {
        // The thread of rank 0 cannot be done before rank 1 leaves, by when its `main` has ended.
        let nap = Duration::from_millis(if group.is_main() { 100 } else { 1000 });
        if group.is_main() {
            std::thread::spawn(move || drop(group));
        }
        std::thread::sleep(nap);
    };
    if let Some(output) = launch_with_handle(program) {
        assert!(output.status.success(), "{}", text(&output));
    }
}

#[test]
fn an_exit_in_the_middle_of_a_call_ends_the_job() {
    let program = |group: ProcessGroup| {
        let _ = join(&group, Mlp::new(&home())).par_backward_gathered(
            batch(2, 0, &home()).0,
            |net, x| net.hidden.forward(x),
            |_, _| std::process::exit(7),
        );
    };
    if let Some(output) = launch_with_handle(program) {
        assert_eq!(output.status.code(), Some(7), "{}", text(&output));
    }
}

#[test]
fn a_stopped_process_is_named_and_the_job_ends() {
    let program = |group: &ProcessGroup| {
        failures::wait_for_the_frozen(group, || signal_self(SIGSTOP));
        println!("it was named");
    };
    if let Some(output) = launch(SIZE, &[], program) {
        assert!(
            !output.status.success() && text(&output).contains("it was named"),
            "{}",
            text(&output)
        );
    }
}

#[test]
fn a_kill_ends_the_job_and_the_checkpoint_resumes_it() {
    let program = |group: &ProcessGroup| {
        let path = std::path::PathBuf::from(std::env::var("CHECKPOINT").unwrap());
        let (mut trainer, mut bare) = (trainer(group, Net::new()), Bare::new(Net::new(), adamw()));
        if path.exists() {
            trainer.load(&path).unwrap();
            for seed in 0..2 {
                bare.step(|net| net.loss(deal(&[4, 1, 7], 0, seed).0));
            }
            return step(group, &mut trainer, &mut bare);
        }
        (0..2).for_each(|_| step(group, &mut trainer, &mut bare));
        trainer.save(&path).unwrap();
        // The others would wait for ten minutes, which is far beyond this test's deadline.
        let _ = trainer.step(RATE, rows(group, 2).1, |net, batch| {
            if group.rank() == 1 {
                signal_self(SIGKILL);
            }
            net.mean_loss(batch)
        });
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.bpk");
    let variables = [("CHECKPOINT", path.to_str().unwrap())];
    if let Some(output) = launch(SIZE, &variables, program) {
        let text = text(&output);
        assert!(
            !output.status.success() && path.exists() && !text.contains("hangs"),
            "{text}"
        );
        passes(2, &variables, program);
    }
}

#[test]
fn a_launcher_that_gives_each_process_a_world_of_one_is_refused() {
    alone(&[&SETTINGS[..], &[("PMI_SIZE", "2")]].concat(), || {
        assert_error(
            ProcessGroup::from_env(),
            &["PMI_SIZE is 2", "world of one", "--mpi=pmix"],
        );
    });
}

/// Checks that the job ends by itself, long before the launcher's own timeout, and that its output has `words`.
fn ends_and_says(words: &str, program: fn(&ProcessGroup)) {
    if let Some(output) = launch(3, &[("MPIEXEC_TIMEOUT", "60")], program) {
        let text = text(&output);
        assert!(
            !output.status.success() && !text.contains("time limit"),
            "{text}"
        );
        assert!(text.contains(words), "{text}");
    }
}

fn set_short_timeout(group: &ProcessGroup) {
    let config = config(group).with_timeout(Duration::from_secs(2));
    drop(config.init(Scale::new(1.0, &home()), [flex()]).unwrap());
    group.barrier().unwrap();
}

#[test]
fn a_process_that_is_stopped_while_much_is_on_its_way_to_it_is_named() {
    ends_and_says("ranks [1] do not answer", |group| {
        let large = Tensor::<1>::ones([4 << 20], &flex());
        set_short_timeout(group);
        if group.rank() == 1 {
            signal_self(SIGSTOP);
        }
        assert_blames(group.all_gather(large), Some(1), &["timeout"]);
    });
}

#[test]
fn a_process_that_is_stopped_after_the_last_call_is_named() {
    ends_and_says("ranks [2] do not answer", |group| {
        set_short_timeout(group);
        if group.rank() == 2 {
            std::thread::sleep(Duration::from_millis(200));
            signal_self(SIGSTOP);
        }
    });
}

#[test]
fn a_process_that_is_only_busy_after_the_last_call_is_waited_for() {
    passes(2, &[], |group| {
        set_short_timeout(group);
        std::thread::sleep(Duration::from_secs(7 * group.rank() as u64));
    });
}

#[test]
fn a_group_in_a_static_ends_cleanly_though_another_thread_joined_it() {
    static KEPT: std::sync::OnceLock<ProcessGroup> = std::sync::OnceLock::new();
    passes(2, &[], |group| KEPT.set(group.clone()).unwrap());
}
