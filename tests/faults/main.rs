//! Trains on 3 to 5 worker processes while they, and the trainer, are killed and stopped at random.
//!
//! `faults WORKER [SEED]`, where `WORKER` is the worker's program. The trainer is this program again. It
//! reports every update, and each is compared with the bare model's on one device.

mod cuts;
mod processes;
mod trainer;

use std::time::{Duration, Instant};

use rand::prelude::*;

use self::processes::{Run, Worker};
use self::trainer::Oracle;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Stop,
    KillTrainer,
}

const FAULTS: [(Fault, usize); 3] = [
    (Fault::Kill, 200),
    (Fault::Stop, 20),
    (Fault::KillTrainer, 50),
];

/// Half of the trainers have buckets so small that a step is mostly transfers between workers.
const BUCKETS: [usize; 2] = [16 << 20, 512];

/// Brings about `fault`, and gives the time until the next update was finished.
fn inflict(fault: Fault, workers: &mut [Worker], run: &mut Run, rng: &mut StdRng) -> Duration {
    let (all, victim) = (workers.len() + 1, rng.random_range(0..workers.len()));
    let (worker, is_back_at_once) = (&mut workers[victim], rng.random_bool(0.3));
    if std::env::var_os("DP_FAULTS_LOG").is_some() {
        eprintln!("{fault:?} of {}", worker.url);
    }
    let start = Instant::now();
    match fault {
        Fault::Kill if is_back_at_once => worker.restart(),
        Fault::Kill => worker.kill(),
        Fault::Stop => worker.signal("STOP"),
        Fault::KillTrainer => run.restart(*BUCKETS.choose(rng).unwrap()),
    }
    let update = run.until(|update| fault == Fault::KillTrainer || !update.lost.is_empty());
    let expected = Vec::from_iter((fault != Fault::KillTrainer).then(|| worker.url.clone()));
    assert_eq!(update.lost, expected, "the wrong name after {fault:?}");
    match fault {
        Fault::Kill if !is_back_at_once => worker.restart(),
        Fault::Stop => worker.signal("CONT"),
        _ => {}
    }
    run.until(|update| {
        assert!(update.lost.is_empty(), "{:?} is named too", update.lost);
        update.replicas == all
    });
    update.finished - start
}

/// Trainers that end cleanly leave nothing behind in a worker.
fn trainers_in_turn(program: &str) {
    let workers = [(); 3].map(|()| Worker::start(program, "127.0.0.1:0"));
    let devices = format!(
        "cpu:1,{}",
        workers
            .each_ref()
            .map(|worker| worker.url.as_str())
            .join(",")
    );
    let run = |_| {
        let mut run = Run::start(devices.clone(), BUCKETS[1], Oracle::new());
        run.until(|update| update.step > 5);
        let usage = workers[0].usage();
        run.finish();
        usage
    };
    let usage = Vec::from_iter((0..20).map(run));
    println!("a worker's resident kB and open files under 20 trainers in turn: {usage:?}");
    assert!(usage[19].0 < usage[4].0 + 10_000 && usage[19].1 <= usage[4].1 + 2);
}

fn main() {
    let args = Vec::from_iter(std::env::args().skip(1));
    let (program, seed) = match &Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["train", devices, bucket, checkpoint] => {
            return trainer::train(devices, bucket.parse().unwrap(), checkpoint.as_ref());
        }
        ["cuts"] => return cuts::run(),
        [program, "turns"] => return trainers_in_turn(program),
        [program] => (*program, 0),
        [program, seed] => (*program, seed.parse().expect("a number as the seed")),
        _ => return println!("start this with .ci/faults"),
    };
    let mut rng = StdRng::seed_from_u64(seed);
    let faults = FAULTS.iter().flat_map(|&(fault, count)| vec![fault; count]);
    let mut faults = Vec::from_iter(faults);
    faults.shuffle(&mut rng);

    let mut times = Vec::new();
    for (count, faults) in (3..).zip(faults.chunks(faults.len().div_ceil(3))) {
        let mut workers = Vec::from_iter((0..count).map(|_| Worker::start(program, "127.0.0.1:0")));
        let urls = Vec::from_iter(workers.iter().map(|worker| worker.url.as_str()));
        let mut run = Run::start(
            format!("cpu:1,{}", urls.join(",")),
            BUCKETS[count % 2],
            Oracle::new(),
        );
        run.until(|_| true);
        for &fault in faults {
            std::thread::sleep(Duration::from_micros(rng.random_range(0..200_000)));
            times.push((fault, inflict(fault, &mut workers, &mut run, &mut rng)));
        }
        let (steps, gap) = run.finish();
        println!(
            "{count} workers: {} faults in {steps} updates; weights within {gap:.1e} of one device's",
            faults.len()
        );
        workers.into_iter().for_each(Worker::terminate);
    }
    for (kind, count) in FAULTS {
        let mut times = Vec::from_iter(
            times
                .iter()
                .filter(|(fault, _)| *fault == kind)
                .map(|(_, time)| *time),
        );
        times.sort();
        println!(
            "{count} x {kind:?}: the next update ends after {:.0?} (median), {:.0?} at most",
            times[count / 2],
            times[count - 1]
        );
    }
    println!("no wrong name, no hang, and every worker came back");
}
