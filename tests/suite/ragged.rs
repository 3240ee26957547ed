//! Batches and outputs that are not one block of rows.

use burn::nn::RnnState;
use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{
    Along, Apart, DataParallel, DataParallelConfig, Error, Forward, Gather, Loss, Measure, Rows,
    Samples, Scatter, Split,
};

use crate::common::*;

fn images(device: &Device) -> Samples<Tensor<3>> {
    (1..=4)
        .map(|side| pattern([3, side, side + 1], side, device))
        .collect()
}

#[test]
fn each_device_gets_two_whole_images() {
    let model = wrap(1.0_f32, 2);
    let seen = model.par_run(images(&flex()), |_, images| {
        images
            .iter()
            .map(|image| (image.dims(), image.device()))
            .collect::<Rows<_>>()
    });
    let expected = (1..=4).zip([flex(), flex(), ndarray(), ndarray()]);
    assert!(
        seen.unwrap()
            .into_iter()
            .eq(expected.map(|(side, on)| ([3, side, side + 1], on)))
    );
}

#[test]
fn boxes_come_home_image_by_image() {
    let boxes =
        |image: usize, device: &Device| Tensor::<1>::full([image + 1], image as f32, device);
    let model = wrap(Scale::new(1.0, &flex()), 2);
    let found = model.par_run(Rows(vec![0, 1, 2, 3]), |net, images| {
        images
            .iter()
            .map(|&image| boxes(image, &net.w.device()))
            .collect::<Samples<_>>()
    });
    for (image, found) in found.unwrap().into_iter().enumerate() {
        assert_eq!(
            (found.device(), values(&found)),
            (flex(), values(&boxes(image, &flex())))
        );
    }
    let too_few = model.par_run(Rows(vec![0; 4]), |net, _| Samples(vec![net.w.val()]));
    assert_error(too_few, &["1 elements for its 2 rows", "`Samples`"]);
}

#[derive(Clone, Debug, Scatter, Gather)]
struct Target {
    boxes: Tensor<2>,
    classes: Option<Tensor<1, Int>>,
    #[scatter(rows)]
    #[gather(rows)]
    notes: Vec<usize>,
}

#[derive(Clone, Debug, Scatter, Gather)]
struct Scene {
    #[scatter(samples)]
    #[gather(samples)]
    images: Vec<Tensor<3>>,
    #[scatter(samples)]
    #[gather(samples)]
    targets: Vec<Target>,
}

fn scene() -> Scene {
    let target = |count: usize| Target {
        boxes: Tensor::ones([count, 4], &home()),
        classes: (count > 1).then(|| Tensor::zeros([7], &home())),
        notes: (0..2 * count).collect(),
    };
    Scene {
        images: images(&home()).0,
        targets: (0..4).map(target).collect(),
    }
}

#[test]
fn a_detectors_batch_goes_out_and_comes_back_whole() {
    let describe = |scene: &Scene| {
        let target = |t: &Target| {
            (
                t.boxes.dims(),
                t.boxes.device(),
                t.classes.as_ref().map(Tensor::dtype),
                t.notes.clone(),
            )
        };
        (
            Vec::from_iter(scene.images.iter().map(values)),
            Vec::from_iter(scene.targets.iter().map(target)),
        )
    };
    for config in [
        DataParallelConfig::new(),
        DataParallelConfig::new().with_micro_batch(1),
    ] {
        let model = config.init(Scale::new(1.0, &flex()), mixed(3)).unwrap();
        assert_eq!(
            describe(&model.par_run(scene(), |_, scene| scene).unwrap()),
            describe(&scene())
        );
    }
}

#[test]
fn gradients_flow_through_samples_on_every_path() {
    let (model, bare) = (wrap(Scale::new(2.0, &home()), 3), Scale::new(2.0, &home()));
    let forward = |net: &Scale, images: Samples<Tensor<3>>| -> Samples<_> {
        images
            .into_iter()
            .map(|image| (image * net.w.val().unsqueeze()).sin())
            .collect()
    };
    let loss = |maps: Samples<Tensor<3>>| {
        Tensor::cat(maps.into_iter().map(Tensor::mean).collect(), 0).mean()
    };
    let x = || images(&home());
    for grads in [
        model
            .par_backward(x(), |net, x| Loss::mean(loss(forward(net, x))))
            .unwrap()
            .grads,
        model
            .par_backward_gathered(x(), forward, |_, maps| loss(maps))
            .unwrap()
            .grads,
        gradients(&model, loss(model.par_run(x(), forward).unwrap())),
    ] {
        assert_gradients(&model, &grads, &bare, loss(forward(&bare, x())));
    }
}

#[test]
fn a_list_with_one_element_from_each_shard_is_joined() {
    let scores = Tensor::<1>::from_floats([0.9, 0.1, 0.2, 0.8], &flex());
    let kept = wrap(1.0_f32, 2).par_run(scores, |_, scores| {
        let high = values(&scores)
            .iter()
            .position(|&score| score > 0.5)
            .unwrap();
        Along::<0, _>(scores.narrow(0, high, 1))
    });
    assert_values(&kept.unwrap().0, &[0.9, 0.8]);
}

#[derive(Clone, Scatter)]
struct SemiSupervised {
    labelled: (Tensor<2>, Tensor<1, Int>),
    #[scatter(apart)]
    unlabelled: Tensor<2>,
}

#[test]
fn parts_with_other_row_counts_are_split_each_by_itself() {
    let micro = DataParallelConfig::new().with_micro_batch(1);
    for (config, labelled, unlabelled) in [
        (DataParallelConfig::new(), 4, 12),
        (micro.clone(), 5, 13),
        (micro, 9, 2),
    ] {
        let (bare, labelled) = (Mlp::new(&home()), batch(labelled, 0, &home()));
        let model = config.init(bare.clone(), mixed(3)).unwrap();
        let unlabelled = pattern([unlabelled, 4], 1, &home());
        let oracle = bare.loss(labelled.clone()) + bare.logits(unlabelled.clone()).square().mean();
        let step = model.par_backward(
            SemiSupervised {
                labelled,
                unlabelled,
            },
            |net, batch| {
                let [rows, _] = batch.unlabelled.dims();
                net.mean_loss(batch.labelled)
                    + Loss::mean_over(net.logits(batch.unlabelled).square().mean(), rows)
            },
        );
        assert_gradients(&model, &step.unwrap().grads, &bare, oracle);
    }
    let (model, x) = (wrap(1.0_f32, 2), |rows| {
        Tensor::<2>::ones([rows, 1], &flex())
    });
    assert_error(
        model.par_run((x(4), x(12)), |_, _| ()),
        &["12 rows", "`Apart`"],
    );
    assert_error(
        model.par_run((x(4), Apart(x(0))), |_, _| ()),
        &["input.1", "`Option`"],
    );
}

#[test]
fn ints_take_each_back_ends_default_type_unless_a_value_would_change() {
    for (on, replicas) in [
        (flex(), mixed(2)),
        (ndarray(), mixed(2)),
        (flex(), vec![ndarray(); 2]),
    ] {
        let offset =
            burn::module::Param::initialized(0.into(), Tensor::<2, Int>::ones([1, 1], &on));
        let extend = |offset: &burn::module::Param<Tensor<2, Int>>,
                      (tokens, logits): (Tensor<2, Int>, Tensor<2>)| {
            Tensor::cat(vec![tokens + offset.val(), logits.argmax(1)], 1)
        };
        let input = (Tensor::ones([4, 2], &on), pattern([4, 5], 0, &on));
        let model = DataParallel::new(offset.clone(), replicas).unwrap();
        let output = model.par_run(input.clone(), extend).unwrap();
        assert_eq!(output.into_data(), extend(&offset, input).into_data());
    }
    for on in mixed(2) {
        let hashes = Tensor::<1, Int>::from_data([1_i64 << 40, 3, 1 << 41, 4], (&on, DType::I64));
        let model = DataParallel::new(Scale::new(1.0, &on), mixed(4)).unwrap();
        assert_eq!(
            model.par_run(hashes.clone(), |_, x| x).unwrap().into_data(),
            hashes.into_data()
        );
    }
}

#[derive(Debug, Scatter, Gather)]
#[allow(clippy::large_enum_variant, reason = "it is as a user would write it")]
enum Request {
    Image(Tensor<2>),
    Text {
        #[gather(pad = 50256)]
        tokens: Tensor<2, Int>,
        #[gather(pad = f32::NEG_INFINITY)]
        scores: Tensor<2>,
        #[gather(pad = true)]
        mask: Tensor<2, Bool>,
    },
}

#[test]
fn enums_are_batches_and_outputs_and_are_padded_with_any_value() {
    let model = wrap(1.0_f32, 2);
    let describe = |_: &f32, request| match request {
        Request::Image(x) if x.dims()[0] < 3 => {
            let (shape, on) = ([x.dims()[0]; 2], x.device());
            let (tokens, scores) = (Tensor::ones(shape, &on), Tensor::ones(shape, &on));
            Request::Text {
                mask: scores.clone().lower_elem(0),
                tokens,
                scores,
            }
        }
        other => other,
    };
    let text = model
        .par_run(Request::Image(column(&[0.; 3])), describe)
        .unwrap();
    let Request::Text {
        tokens,
        scores,
        mask,
    } = model.par_run(text, describe).unwrap()
    else {
        panic!("it is not text");
    };
    assert_eq!(values(&tokens), [1., 1., 1., 1., 1., 50256.]);
    assert_eq!(values(&scores), [1., 1., 1., 1., 1., f64::NEG_INFINITY]);
    assert_eq!(values(&mask), [0., 0., 0., 0., 0., 1.]);
    let mixed_up = model.par_run(Request::Image(column(&[0.; 5])), describe);
    assert_error(mixed_up, &["`Image`", "shard 1", "the same variant"]);
}

#[test]
fn burns_own_outputs_and_states_travel() {
    let attention = MultiHeadAttentionConfig::new(4, 2).init(&flex());
    let (model, x) = (wrap(attention, 2), pattern([3, 2, 4], 0, &flex()));
    let output = model
        .par_run(x.clone(), |net, x| net.forward(MhaInput::self_attn(x)))
        .unwrap();
    let oracle = (*model).forward(MhaInput::self_attn(x.clone()));
    assert_close(&output.context, &oracle.context);
    assert_close(&output.weights, &oracle.weights);

    let model = wrap(Scale::new(2.0, &flex()), 2);
    let state = model.par_run(RnnState::new(x.clone()), |net, state| {
        RnnState::new(
            net.forward(state.hidden.squeeze_dim(1))
                .unsqueeze_dim::<3>(1),
        )
    });
    assert_close(&state.unwrap().hidden, &(x * 2.0));
}

/// Cuts itself by the rows that it is told.
struct Labels(Vec<u8>);

impl Scatter for Labels {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.rows(self.0.len())
    }

    fn scatter(mut self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(split
            .shards()
            .map(|(rows, _)| Self(self.0.drain(..rows).collect()))
            .collect())
    }
}

#[test]
fn a_hand_written_part_of_a_sample_stays_whole() {
    let samples = images(&flex())
        .into_iter()
        .map(|image| (image, Labels(vec![0; 7])));
    let counts = wrap(1.0_f32, 2).par_run(Samples::from_iter(samples), |_, samples| {
        samples
            .iter()
            .map(|(_, labels)| labels.0.len())
            .collect::<Rows<_>>()
    });
    assert_eq!(counts.unwrap().0, [7; 4]);
}
