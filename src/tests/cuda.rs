//! CUDA's rules, which the fake driver holds every run to.

use super::*;

#[test]
fn every_path_keeps_the_rules_on_two_to_eight_cards() {
    for cards in 2..=8 {
        check_training(&DataParallelConfig::new(), devices(Kind::Cuda, cards));
        let fake = check_training(&ring(), devices(Kind::Cuda, cards));
        // The links of one ring, and those from the home.
        let pairs = &fake.world.lock().pairs;
        assert!(
            pairs.iter().all(|&[a, b]| a == 1 || b == a + 1),
            "{pairs:?}"
        );
    }
}

#[test]
fn replicas_that_share_a_card_hand_their_work_over() {
    for kind in [Kind::Cuda, Kind::Wgpu, Kind::OtherGpu] {
        check_training(&ring(), [1, 1, 2, 2, 3].map(|id| (id, kind)).to_vec());
    }
}

#[test]
fn cards_in_different_pairs_transfer_at_the_same_time() {
    let fake = check_training(&ring(), devices(Kind::Cuda, 8));
    assert!(fake.world.lock().most_in_flight >= 3);
}

#[test]
fn threads_that_share_the_cards_agree_on_the_order_of_transfers() {
    let (model, fake) = wrap(&ring(), linear(WIDTH, WIDTH, 0), devices(Kind::Cuda, 3));
    let step = || {
        model.par_backward(pattern([3, WIDTH], 0), |net, x| {
            Loss::sum(net.forward(x).sum())
        })
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..20).for_each(|_| drop(step().unwrap())));
        }
    });
    fake.assert_sound();
}

#[test]
fn types_that_nccl_refuses_still_travel() {
    let (model, fake) = wrap(&ring(), linear(1, 1, 0).valid(), devices(Kind::Cuda, 3));
    for dtype in [burn::tensor::DType::I16, burn::tensor::DType::U16] {
        let ids = Tensor::<1, Int>::from_data([1, 2, 3], (&Device::flex(), dtype));
        let output = model.par_run(ids.clone(), |_, ids| ids).unwrap();
        assert_eq!(output.into_data(), ids.into_data());
    }
    fake.assert_sound();
}

#[test]
fn without_nccl_the_report_says_so_with_the_cure() {
    for (kind, warnings) in [(Kind::Cuda, 0), (Kind::CudaWithoutNccl, 1)] {
        let (model, fake) = wrap(&ring().with_report(true), Net::new(), devices(kind, 3));
        gradients(&model, &fake, Path::Separate).unwrap();
        let report = model.take_report().unwrap();
        assert_eq!(report.warnings.len(), warnings);
        assert_eq!(report.to_string().contains("`libnccl.so`"), warnings == 1);
    }
}

/// The reads of a second step, in which no weights are left over to send or to compare.
fn reads_per_step(cards: usize) -> (usize, usize) {
    let (mut model, fake) = wrap(&ring(), linear(WIDTH, WIDTH, 0), devices(Kind::Cuda, cards));
    for _ in 0..2 {
        take_calls(&fake);
        let step = model.par_backward(pattern([8, WIDTH], 0), |net, x| {
            Loss::mean(net.forward(x).mean())
        });
        model = AdamConfig::new()
            .init()
            .step(0.1, model, step.unwrap().grads);
    }
    let calls = take_calls(&fake);
    assert!(
        calls
            .iter()
            .all(|call| matches!(call, Call::Copy { .. } | Call::Read { bytes: 4, .. }))
    );
    let transfers = calls
        .iter()
        .filter(|call| matches!(call, Call::Copy { .. }))
        .count();
    (calls.len() - transfers, transfers)
}

#[test]
fn the_host_reads_only_the_loss_and_the_fences() {
    // The loss, and the check that the gradients were computed.
    assert_eq!(reads_per_step(1), (2, 0));
    for cards in [2, 4, 8] {
        // Per card, the loss and its gradients' check, and a hand-over of the new weights. Per
        // transfer, at most its source, and its target before and after.
        let (reads, transfers) = reads_per_step(cards);
        assert_eq!(transfers, 3 * (cards - 1));
        assert!(
            reads <= 3 * cards + 3 * transfers,
            "{reads} reads on {cards} cards"
        );
    }
}
