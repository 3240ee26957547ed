//! Federated training: parties that each hold a skewed share of the digits, and never pool them.
//!
//! Only named tensors pass between the parties, so each could be another process, or PyTorch.
//!
//! `cargo run --release --example federated`

mod common;

use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Error, Exchange, NamedTensors};
use clap::Parser;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use common::{Batch, DeviceArgs, Digit, Mlp, Outcome};
use common::{accuracy, cross_entropy, load_digits, shuffled};

const PARTIES: usize = 4;
const BATCH: usize = 32;
const RATE: f64 = 0.05;

/// Trains one model across parties that keep their data to themselves.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    devices: DeviceArgs,

    /// Rounds, in each of which a party sees its data about once
    #[arg(long, default_value_t = 60)]
    rounds: usize,

    /// Average the gradients of every step, and not the weights of every round
    #[arg(long)]
    gradients: bool,
}

struct Party {
    model: DataParallel<Mlp>,
    optim: ModuleOptimizer,
    digits: Vec<Digit>,
    rng: StdRng,
}

impl Party {
    fn new(start: &NamedTensors, digits: Vec<Digit>, devices: &[Device]) -> Result<Self, Error> {
        let net = Mlp::new(&devices[0].clone().autodiff());
        let mut model = DataParallel::new(net, devices.to_vec())?;
        model.set_parameters(start)?;
        Ok(Self {
            model,
            optim: SgdConfig::new()
                .with_momentum(Some(MomentumConfig::new()))
                .init(),
            rng: StdRng::seed_from_u64(0),
            digits,
        })
    }

    fn gradients(&self, digits: &[Digit]) -> Result<GradientsParams, Error> {
        let batch = Batch::new(digits, &self.model.devices()[0]);
        let step = self.model.par_backward(batch, |net, batch| {
            cross_entropy(net.forward(batch.images), batch.labels)
        })?;
        Ok(step.grads)
    }

    fn update(&mut self, grads: GradientsParams) {
        self.model = self.optim.step(RATE, self.model.clone(), grads);
    }

    fn train_one_epoch(&mut self) -> Result<(), Error> {
        for digits in shuffled(&self.digits, &mut self.rng).chunks(BATCH) {
            self.update(self.gradients(digits)?);
        }
        Ok(())
    }

    fn score(&self, test: &[Digit]) -> Result<f64, Error> {
        let model = self.model.valid();
        let images = Batch::new(test, &model.devices()[0]).images;
        Ok(accuracy(model.par_run(images, Mlp::forward)?, test))
    }
}

/// The mean of what the parties sent, weighted by their numbers of images.
fn average(sent: &[NamedTensors], parties: &[Party]) -> Result<NamedTensors, Error> {
    let sizes = parties.iter().map(|party| party.digits.len() as f64);
    NamedTensors::weighted_mean(sent.iter().zip(sizes))
}

/// One round of FedAvg.
fn share_weights(parties: &mut [Party]) -> Result<(), Error> {
    let mut sent = Vec::new();
    for party in parties.iter_mut() {
        party.train_one_epoch()?;
        sent.push(party.model.named_parameters()?);
    }
    let mean = average(&sent, parties)?;
    parties
        .iter_mut()
        .try_for_each(|party| party.model.set_parameters(&mean))
}

/// One step of FedSGD, on up to `batch` images of each party.
fn share_gradients(parties: &mut [Party], batch: usize) -> Result<(), Error> {
    let mut sent = Vec::new();
    for party in parties.iter_mut() {
        let mut digits = shuffled(&party.digits, &mut party.rng);
        digits.truncate(batch);
        sent.push(party.model.named_gradients(&party.gradients(&digits)?)?);
    }
    let mean = average(&sent, parties)?;
    for party in parties {
        party.update(party.model.gradients_from(&mean)?);
    }
    Ok(())
}

/// Nine in ten images of a class go to one party, and the rest to any.
fn deal(digits: Vec<Digit>) -> Vec<Vec<Digit>> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut shares = vec![Vec::new(); PARTIES];
    for digit in digits {
        let party = match rng.random_bool(0.9) {
            true => digit.label as usize % PARTIES,
            false => rng.random_range(0..PARTIES),
        };
        shares[party].push(digit);
    }
    shares
}

fn main() -> std::process::ExitCode {
    common::exit(run(&Args::parse()))
}

fn run(args: &Args) -> Outcome {
    let devices = args.devices.devices()?;
    devices[0].seed(0);
    let start = Mlp::new(&devices[0]).named_parameters()?;
    let (train, test) = load_digits();
    let steps_per_round = train.len() / (PARTIES * BATCH);

    let mut parties = Vec::new();
    for (index, digits) in deal(train).into_iter().enumerate() {
        let mut alone = Party::new(&start, digits.clone(), &devices)?;
        (0..args.rounds).try_for_each(|_| alone.train_one_epoch())?;
        let (size, score) = (digits.len(), alone.score(&test)?);
        println!("party {index} alone, with {size} images: accuracy {score:.4}");
        parties.push(Party::new(&start, digits, &devices)?);
    }

    for _ in 0..args.rounds {
        match args.gradients {
            true => (0..steps_per_round).try_for_each(|_| share_gradients(&mut parties, BATCH))?,
            false => share_weights(&mut parties)?,
        }
    }
    let shared = if args.gradients {
        "gradients"
    } else {
        "weights"
    };
    println!(
        "the federation, sharing {shared} for {} rounds:",
        args.rounds
    );
    println!("test accuracy {:.4}", parties[0].score(&test)?);
    Ok(())
}

/// With one step on all its images per party, either way of sharing is one step on the pool.
#[test]
fn a_federation_learns_what_its_pooled_data_would_teach() -> Result<(), Error> {
    let (devices, digits) = (vec![Device::flex(); 2], load_digits().0);
    let start = Mlp::new(&devices[0]).named_parameters()?;
    let party = |range| {
        Party::new(
            &start,
            digits.get::<std::ops::Range<_>>(range).unwrap().to_vec(),
            &devices,
        )
    };
    let mut pooled = party(0..BATCH)?;
    pooled.train_one_epoch()?;
    let expected = pooled.model.named_parameters()?;
    assert_ne!(expected, start);

    for share in [share_weights, |parties: &mut [Party]| {
        share_gradients(parties, BATCH)
    }] {
        let mut parties = [party(0..5)?, party(5..BATCH)?];
        share(&mut parties)?;
        for (name, data) in &parties[0].model.named_parameters()? {
            data.assert_approx_eq::<f32>(&expected[name], burn::tensor::Tolerance::absolute(1e-6));
        }
    }
    Ok(())
}
