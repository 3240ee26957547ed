//! The report of where time goes.

use std::time::Duration;

use burn::optim::SgdConfig;
use burn_data_parallel::DataParallelConfig;

use crate::common::*;

#[test]
fn it_counts_rows_bytes_and_time_and_then_starts_afresh() {
    const NAP: Duration = Duration::from_millis(30);
    let config = DataParallelConfig::new().with_report(true);
    let mut model = config.init(Mlp::new(&home()), mixed(2)).unwrap();
    for _ in 0..2 {
        let step = model.par_backward(batch(5, 0, &home()).0, |net, x| {
            std::thread::sleep(NAP * u32::from(x.device() == ndarray()));
            burn_data_parallel::Loss::sum(net.logits(x).sum())
        });
        model = SgdConfig::new()
            .init()
            .step(0.1, model, step.unwrap().grads);
    }

    let report = model.take_report().unwrap();
    let ([fast, slow], [_, away]) = (&report.replicas[..], &report.traffic[..]) else {
        panic!("{report:?}")
    };
    assert_eq!((report.calls, fast.rows, slow.rows), (2, 6, 4));
    assert!(slow.compute >= 2 * NAP && report.update > Duration::ZERO);
    assert_eq!(fast.compute + fast.waiting, report.apply);
    assert!(report.serial_share() > 0.0 && report.serial_share() < 1.0);

    let model_bytes = 4 * (4 * 6 + 6 + 6 * 3 + 3);
    assert_eq!(
        (away.weight_bytes, away.gradient_bytes),
        (2 * model_bytes, 2 * model_bytes)
    );
    assert_eq!((away.batch_bytes, away.transfers), (2 * 2 * 4 * 4, 6));
    let table = report.to_string();
    assert!(
        ["2 calls", "waiting ms", "serial share", "NdArray"]
            .iter()
            .all(|t| table.contains(t))
    );

    assert_eq!(model.take_report().unwrap().calls, 0);
    assert!(wrap(Mlp::new(&home()), 2).take_report().is_none());
}
