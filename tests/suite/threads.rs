//! Many threads, many wrappers and many repeats.

use burn::prelude::*;
use burn_data_parallel::{DataParallel, Exchange, Forward, Loss, Shared};
use rayon::prelude::*;

use crate::common::process::with_deadline;
use crate::common::*;

/// A private field could take these away from users unnoticed.
const _: () = {
    use burn_data_parallel::*;
    const fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(DataParallel<Mlp>, DataParallelConfig, Watch<Mlp>, Workers)>();
    crosses_threads::<(Error, NamedTensors, Report, ShardedOptimizer, Shard<()>)>();
};

/// Threads that extend graphs which then merge can lose an operation. Many small leaves that meet
/// in a different order on each replica give that race the most chances.
#[test]
fn replicas_that_extend_one_graph_lose_no_operation() {
    with_deadline(|| {
        let layers = || (0..6).map(|_| Scale::new(1.0, &home())).collect::<Vec<_>>();
        let model = DataParallel::new(layers(), vec![flex(); 4]).unwrap();
        let x = column(&[0., 1., 2., 3.]).detach().require_grad();
        let extra = Tensor::<2>::ones([1, 1], &home()).require_grad();
        for _ in 0..1500 {
            let y = model.par_run((x.clone(), Shared(extra.clone())), |layers, (x, extra)| {
                let first = values(&x)[0] as usize;
                let ones = Tensor::ones([1, 1], &home());
                let terms = (0..6).map(|at| layers[(first + at) % 6].forward(ones.clone()));
                terms.fold(x * extra.0, |sum, term| sum + term)
            });
            let grads = y.unwrap().sum().backward();
            assert_values(&extra.grad(&grads).unwrap(), &[6.]);
            for layer in model.iter() {
                assert_values(&layer.w.grad(&grads).unwrap(), &[4.]);
            }
        }
    });
}

fn check_both_calls(model: &DataParallel<Scale>, serving: &DataParallel<Scale>, value: u16) {
    let (x, value) = (column(&[f32::from(value); 3]), f64::from(value));
    assert_values(
        &serving.forward(x.clone().without_autodiff()),
        &[2.0 * value; 3],
    );
    let step = model
        .par_backward(x, |net, x| Loss::sum(net.forward(x).sum()))
        .unwrap();
    assert_values(&step.grads.get::<1>(model.w.id).unwrap(), &[3.0 * value]);
}

#[test]
fn plain_threads_share_one_wrapper() {
    with_deadline(|| {
        let model = wrap(Scale::new(2.0, &home()), 3);
        let (model, serving) = (&model, &model.valid());
        std::thread::scope(|scope| {
            for thread in 0..8 {
                let calls = (0..50).map(move |call| thread * 50 + call);
                scope.spawn(move || calls.for_each(|call| check_both_calls(model, serving, call)));
            }
        });
    });
}

#[test]
fn a_rayon_pool_shares_one_wrapper() {
    with_deadline(|| {
        let model = wrap(Scale::new(2.0, &home()), 3);
        let serving = model.valid();
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(4)
            .build()
            .unwrap();
        let calls = (0..1500).into_par_iter().with_max_len(1);
        pool.install(|| calls.for_each(|call| check_both_calls(&model, &serving, call)));
    });
}

#[test]
fn cpu_replicas_divide_the_cores_and_keep_their_threads() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for replicas in [1, 2, cores + 1] {
        let model = wrap(Mlp::new(&flex()), replicas);
        let threads = model.par_each(|_, _, _| rayon::current_num_threads());
        assert_eq!(threads.unwrap(), vec![(cores / replicas).max(1); replicas]);
    }
    let model = wrap(Mlp::new(&home()), cores);
    let ids = |model: &DataParallel<Mlp>| model.par_each(|_, _, _| std::thread::current().id());
    assert_eq!(
        ids(&model).unwrap(),
        ids(&model.valid().fork(&flex())).unwrap()
    );
}

#[cfg(target_os = "linux")]
#[test]
fn dropped_wrappers_leave_no_thread_behind() {
    use crate::common::process::{alone, status};
    alone(&[], || {
        let round = || {
            let model = wrap(Scale::new(2.0, &flex()), 3);
            assert_values(&model.forward(column(&[1.; 3])), &[2.; 3]);
            status("Threads")
        };
        let at_first = round();
        let most = (0..1000).map(|_| round()).max().unwrap();
        // The kernel may count a joined thread for a moment longer.
        assert!(most <= 2 * at_first, "{at_first} threads became {most}");
        while status("Threads") > at_first - 3 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn the_same_inputs_give_bit_identical_gradients() {
    // Wide enough for the workers to share the reduction.
    let run = |devices: &[Device]| {
        let model = DataParallel::new(Mlp::wide(20_000, &home()), devices.to_vec()).unwrap();
        let (x, y) = batch(7, 0, &home());
        let separate = model
            .par_backward((x.clone(), y.clone()), Mlp::mean_loss)
            .unwrap();
        let joined = gradients(
            &model,
            cross_entropy(model.par_run(x, Mlp::logits).unwrap(), y),
        );
        [separate.grads, joined].map(|grads| model.named_gradients(&grads).unwrap())
    };
    for devices in [vec![flex(); 3], mixed(4)] {
        let first = run(&devices);
        assert_named_gradients(&first[0], &first[1], 1e-3);
        assert!((0..3).all(|_| run(&devices) == first));
    }
}
