//! `with_seed`. Its test runs alone, since a process has one generator.

use burn::nn::DropoutConfig;

use super::checkpoint::scratch;
use super::*;

#[test]
fn a_resumed_run_with_dropout_and_a_skipped_update_has_the_same_bits() {
    process::alone(&[], || {
        let (_folder, path) = scratch();
        let start = |seed| {
            let model = DataParallelConfig::new()
                .with_repeatable(true)
                .init(wide(), vec![flex(); 2]);
            TrainerConfig::new()
                .with_seed(seed)
                .init(model.unwrap(), adam())
                .unwrap()
        };
        let train = |trainer: &mut Trainer<Mlp>, until| {
            let mut masks = Vec::new();
            while trainer.attempts() < until {
                let poison = if trainer.attempts() == 1 {
                    f32::NAN
                } else {
                    0.0
                };
                let loss = |net: &Mlp, (x, y): (Tensor<2>, _)| {
                    let mask = DropoutConfig::new(0.5).init().forward(x.ones_like());
                    Loss::mean(net.loss((x * mask.clone(), y)) + poison).with_output(mask)
                };
                let batch = batch(8, trainer.attempts() as usize, &home());
                masks.push(values(&trainer.step(RATE, batch, loss).unwrap().output));
            }
            masks
        };
        let (mut first, mut second) = (start(7), start(7));
        let masks = train(&mut first, 3);
        assert!(masks[0] != masks[1] && masks[1] != masks[2] && masks != train(&mut start(8), 3));
        first.save(&path).unwrap();
        train(&mut first, 5);
        second.load(&path).unwrap();
        assert_eq!([second.steps(), second.attempts()], [2, 3]);
        train(&mut second, 5);
        assert_eq!(state(second.model()), state(first.model()));
    });
}
