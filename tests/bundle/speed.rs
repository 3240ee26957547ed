//! The wrapper on all devices beside the bare model on the first, with a whole batch on each.

use burn::prelude::*;
use burn_data_parallel::DataParallel;

use crate::bench::{
    Cnn, Job, Mlp, Transformer, Workload, bare_step, config, take_turns, timed, wrapped_step,
};

/// Steps per turn. A GPU's queue hides the host's time only if it is not emptied after each.
const STEPS: usize = 4;

fn compare<W: Workload>(devices: &[Device]) {
    let home = devices[0].clone().autodiff();
    let turn = |mut step: Job| {
        let home = home.clone();
        timed(Box::new(move || {
            (0..STEPS).for_each(|_| step());
            home.sync().unwrap();
        }))
    };
    let bare = bare_step(W::new(&home), W::data(W::ROWS, &home));
    let model = config().init(W::new(&home), devices.to_vec()).unwrap();
    let wrapped = wrapped_step(model, W::data(W::ROWS * devices.len(), &home));
    let times = take_turns(7, vec![("bare", turn(bare)), ("wrapper", turn(wrapped))]);
    let [bare, wrapper] = ["bare", "wrapper"].map(|name| times.median(name) / STEPS as f64);
    let ratio = times.speed("wrapper", "bare");
    println!("{:12}{bare:9.2}{wrapper:12.2}  {ratio}", W::NAME);
}

pub(crate) fn measure(devices: &[Device]) {
    println!("\nworkload      bare ms  wrapper ms  speed per replica");
    compare::<Mlp>(devices);
    compare::<Cnn>(devices);
    compare::<Transformer>(devices);
}
