//! burn's all-reduce, called as the crate calls it. The crate needs two cards for that, and this runs on one too.

use burn::prelude::*;
use burn::tensor::distributed::{ReduceOperation, all_reduce};
use burn::tensor::{DType, StreamId};

const LEN: usize = 1 << 20;

pub(crate) fn check(cards: &[Device]) {
    let background = StreamId::allocate();
    let sum = cards.len() * (cards.len() + 1) / 2;
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let on_card = |at: usize| {
            let term = Tensor::<1>::full([LEN], at as f32 + 1.0, (&cards[at], dtype));
            let total = background.executes(|| {
                let buffer = Tensor::<1>::full([LEN + 1], -0.0, (&cards[at], dtype))
                    .slice_assign(0..LEN, term);
                assert_eq!(
                    buffer.clone().slice(0..1).into_scalar::<f32>(),
                    at as f32 + 1.0
                );
                let total = all_reduce(buffer, ReduceOperation::Sum, cards.to_vec()).resolve();
                Vec::from_iter(total.into_data().iter::<f32>())
            });
            assert!(
                total[..LEN].iter().all(|value| *value == sum as f32),
                "{dtype:?}"
            );
            assert_eq!(total[LEN].to_bits(), (-0.0_f32).to_bits(), "{dtype:?}");
        };
        std::thread::scope(|scope| {
            for at in 0..cards.len() {
                scope.spawn(move || on_card(at));
            }
        });
    }
}
