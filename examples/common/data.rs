//! The UCI "Optical Recognition of Handwritten Digits" data: 1,797 images of 8 x 8 pixels, by
//! E. Alpaydin and C. Kaynak (1998, CC BY 4.0), as the smartcore crate embeds them.

use burn::prelude::*;
use burn_data_parallel::Scatter;
use rand::Rng;
use rand::seq::SliceRandom;

#[derive(Clone, Debug)]
pub(crate) struct Digit {
    pixels: Vec<f32>,
    pub(crate) label: i32,
}

/// The training images, and every fifth image held out for the test.
pub(crate) fn load_digits() -> (Vec<Digit>, Vec<Digit>) {
    let data = smartcore::dataset::digits::load_dataset();
    let (mut train, mut test) = (Vec::new(), Vec::new());
    for (index, (pixels, label)) in data.data.chunks(64).zip(data.target).enumerate() {
        let part = if index % 5 == 0 {
            &mut test
        } else {
            &mut train
        };
        part.push(Digit {
            pixels: pixels.iter().map(|pixel| pixel / 16.0).collect(),
            label: label as i32,
        });
    }
    (train, test)
}

pub(crate) fn shuffled(digits: &[Digit], rng: &mut impl Rng) -> Vec<Digit> {
    let mut digits = digits.to_vec();
    digits.shuffle(rng);
    digits
}

#[derive(Clone, Debug, Scatter)]
pub(crate) struct Batch {
    pub(crate) images: Tensor<4>,
    pub(crate) labels: Tensor<1, Int>,
}

impl Batch {
    pub(crate) fn new(digits: &[Digit], device: &Device) -> Self {
        let pixels = digits.iter().flat_map(|digit| digit.pixels.iter().copied());
        let labels: Vec<_> = digits.iter().map(|digit| digit.label).collect();
        let images = TensorData::new(pixels.collect(), [digits.len(), 1, 8, 8]);
        Self {
            images: Tensor::from_data(images, device),
            labels: Tensor::from_data(labels.as_slice(), device),
        }
    }
}

/// The share of `digits` whose label has the largest of their `logits`.
pub(crate) fn accuracy(logits: Tensor<2>, digits: &[Digit]) -> f64 {
    let guesses = logits.argmax(1).into_data();
    let pairs = guesses.iter::<i32>().zip(digits);
    pairs.filter(|(guess, digit)| *guess == digit.label).count() as f64 / digits.len() as f64
}
