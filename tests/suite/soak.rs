//! A long run. `cargo test --release soak -- --ignored --nocapture`
#![cfg(target_os = "linux")]

use burn::optim::SgdConfig;
use burn_data_parallel::Exchange;

use crate::common::process::status;
use crate::common::*;

const STEPS: usize = 100_000;

#[test]
#[ignore = "takes minutes"]
fn a_hundred_thousand_steps_stay_right_in_flat_memory() {
    let (mut model, mut optim) = (wrap(Mlp::new(&home()), 4), SgdConfig::new().init());
    let (mut worst, mut resident) = (0.0_f64, Vec::new());
    for step in 0..STEPS {
        let (x, y) = batch(1 + step % 13, step % 17, &home());
        let grads = match step % 2 {
            0 => {
                model
                    .par_backward((x.clone(), y.clone()), Mlp::mean_loss)
                    .unwrap()
                    .grads
            }
            _ => {
                let logits = model.par_run(x.clone(), Mlp::logits).unwrap();
                gradients(&model, cross_entropy(logits, y.clone()))
            }
        };
        let oracle = model
            .named_gradients(&gradients(&model, model.loss((x, y))))
            .unwrap();
        let actual = model.named_gradients(&grads).unwrap();
        assert_named_gradients(&actual, &oracle, TOLERANCE);
        for (name, data) in &actual {
            let pairs = data.iter::<f64>().zip(oracle[name].iter::<f64>());
            worst = pairs.fold(worst, |worst, (a, b)| worst.max((a - b).abs()));
        }
        model = optim.step(0.01, model, grads);
        if (step + 1) % (STEPS / 10) == 0 {
            resident.push(status("VmRSS"));
        }
    }
    println!("largest gradient error {worst:.1e}; resident kB at each tenth: {resident:?}");
    assert!(resident[9] < resident[1] + 1024, "memory grows");
}
