//! Population-based training: weak members take a strong member's weights, and vary its settings.
//!
//! `cargo run --release --example pbt -- --set epochs_per_generation=25`

mod common;

use burn::optim::{ModuleOptimizer, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Error, Exchange, Expose, Watch};
use clap::Parser;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use common::{Batch, DeviceArgs, Digit, Mlp, Outcome};
use common::{accuracy, cross_entropy, load_digits, shuffled};

const POPULATION: usize = 8;
const MAX_DROPOUT: f64 = 0.9;

/// Tunes dropout and the learning rate while a population of models trains.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    devices: DeviceArgs,

    /// Rounds of training and selection
    #[arg(long, default_value_t = 8)]
    generations: usize,

    /// Set a field of every member, such as epochs_per_generation=25 or sgd.learning_rate=0.01
    #[arg(long, value_name = "PATH=VALUE")]
    set: Vec<String>,

    /// While the members train, set their fields from lines of PATH=VALUE on standard input
    #[arg(long)]
    live: bool,
}

#[derive(Module, Debug, Expose)]
struct Net {
    mlp: Mlp,
    pub dropout: f64,
    #[expose(nested)]
    sgd: Sgd,
    pub epochs_per_generation: usize,
}

#[derive(Module, Debug, Expose)]
struct Sgd {
    pub learning_rate: f64,
}

#[derive(Clone)]
struct Member {
    model: DataParallel<Net>,
    optim: ModuleOptimizer,
    /// The settings that this member's weights have been trained with, one line per generation.
    schedule: Vec<String>,
    score: f64,
}

fn optimizer() -> ModuleOptimizer {
    SgdConfig::new()
        .with_momentum(Some(MomentumConfig::new()))
        .init()
}

impl Member {
    fn new(devices: &[Device], rng: &mut StdRng) -> Result<Self, Error> {
        let net = Net {
            mlp: Mlp::new(&devices[0].clone().autodiff()),
            dropout: rng.random_range(0.05..0.7),
            sgd: Sgd {
                learning_rate: 10_f64.powf(rng.random_range(-4.0..-2.0)),
            },
            epochs_per_generation: 3,
        };
        Ok(Self {
            model: DataParallel::new(net, devices.to_vec())?,
            optim: optimizer(),
            schedule: Vec::new(),
            score: 0.0,
        })
    }

    fn train(&mut self, digits: &[Digit], rng: &mut StdRng) -> Result<(), Error> {
        let device = self.model.devices().remove(0);
        for _ in 0..self.model.epochs_per_generation {
            for digits in shuffled(digits, rng).chunks(64) {
                let step = self
                    .model
                    .par_backward(Batch::new(digits, &device), |net, batch| {
                        let logits = net.mlp.forward_with_dropout(batch.images, net.dropout);
                        cross_entropy(logits, batch.labels)
                    })?;
                let rate = self.model.sgd.learning_rate;
                self.model = self.optim.step(rate, self.model.clone(), step.grads);
            }
        }
        let (rate, dropout) = (self.model.sgd.learning_rate, self.model.dropout);
        self.schedule
            .push(format!("learning rate {rate:.5}, dropout {dropout:.2}"));
        Ok(())
    }

    fn evaluate(&self, digits: &[Digit]) -> Result<f64, Error> {
        let model = self.model.valid();
        let images = Batch::new(digits, &model.devices()[0]).images;
        Ok(accuracy(
            model.par_run(images, |net, x| net.mlp.forward(x))?,
            digits,
        ))
    }

    /// Takes the weights of `strong`, and a variation of its settings.
    fn follow(&mut self, strong: &Self, rng: &mut StdRng) -> Result<(), Error> {
        self.model
            .set_parameters(&strong.model.named_parameters()?)?;
        for (name, limit) in [("sgd.learning_rate", 1.0), ("dropout", MAX_DROPOUT)] {
            let factor = if rng.random() { 2.0 } else { 0.5 };
            let value = strong.model.field::<f64>(name)? * factor;
            self.model.set_field(name, value.min(limit))?;
        }
        self.optim = optimizer();
        self.schedule.clone_from(&strong.schedule);
        Ok(())
    }
}

/// Applies `path=value`, unless the model could not train with it.
fn set(net: &mut Net, assignment: &str) -> Result<(), String> {
    let (path, text) = (assignment.split_once('='))
        .ok_or_else(|| format!("write `{assignment}` as PATH=VALUE"))?;
    let mut changed = net.clone();
    changed
        .parse_field(path.trim(), text)
        .map_err(|error| error.to_string())?;
    if !((0.0..1.0).contains(&changed.dropout) && (0.0..=1.0).contains(&changed.sgd.learning_rate))
    {
        return Err(format!(
            "`{path}` needs a number from 0 to under 1, not `{text}`"
        ));
    }
    *net = changed;
    Ok(())
}

/// Applies `assignment` to each member after its next step.
fn set_live(watches: &[Watch<Net>], assignment: &str) {
    let Some(first) = watches.first() else { return };
    if let Err(error) = set(&mut first.snapshot().model, assignment) {
        return eprintln!("error: {error}");
    }
    for watch in watches {
        let assignment = assignment.to_owned();
        watch.edit(move |net| set(net, &assignment));
    }
}

/// Trains the population, with selection or without, and returns its best member.
fn evolve(
    mut members: Vec<Member>,
    digits: &[Digit],
    generations: usize,
    select: bool,
) -> Result<Member, Error> {
    let mut rng = StdRng::seed_from_u64(1);
    let digits = shuffled(digits, &mut rng);
    let (validation, train) = digits.split_at(digits.len() / 5);
    for generation in 0..generations {
        if select && generation > 0 {
            let (strong, weak) = members.split_at_mut(POPULATION / 2);
            for (index, member) in weak.iter_mut().enumerate() {
                member.follow(&strong[index % 2], &mut rng)?;
            }
        }
        for member in &mut members {
            member.train(train, &mut rng)?;
            member.score = member.evaluate(validation)?;
        }
        members.sort_by(|a, b| b.score.total_cmp(&a.score));
    }
    Ok(members.remove(0))
}

fn main() -> std::process::ExitCode {
    common::exit(run(&Args::parse()))
}

fn run(args: &Args) -> Outcome {
    let devices = args.devices.devices()?;
    devices[0].seed(0);
    let mut rng = StdRng::seed_from_u64(0);
    let mut members = Vec::new();
    for _ in 0..POPULATION {
        let mut member = Member::new(&devices, &mut rng)?;
        args.set
            .iter()
            .try_for_each(|text| set(&mut member.model, text))?;
        members.push(member);
    }
    println!("the first member's fields:");
    for field in members[0].model.describe_fields() {
        let value = field.value.unwrap_or_default();
        println!("  {}: {} = {value}", field.path, field.type_name);
    }
    let controls = members.clone();
    if args.live {
        let watches = Vec::from_iter(controls.iter().chain(&members).map(|it| it.model.watch()));
        std::thread::spawn(move || {
            let lines = std::io::stdin().lines().map_while(Result::ok);
            lines.for_each(|line| set_live(&watches, &line));
        });
    }

    let (train, test) = load_digits();
    let untuned = evolve(controls, &train, args.generations, false)?;
    let tuned = evolve(members, &train, args.generations, true)?;
    println!("generation  {:38}best untuned", "best schedule");
    for (generation, (ours, theirs)) in tuned.schedule.iter().zip(&untuned.schedule).enumerate() {
        println!("{:10}  {ours:38}{theirs}", generation + 1);
    }
    println!(
        "left untuned, the best member reaches {:.4}",
        untuned.evaluate(&test)?
    );
    println!("test accuracy {:.4}", tuned.evaluate(&test)?);
    Ok(())
}

#[test]
fn a_weak_member_takes_the_weights_and_varies_the_settings() -> Outcome {
    let (devices, mut rng) = (vec![Device::flex(); 2], StdRng::seed_from_u64(0));
    let mut strong = Member::new(&devices, &mut rng)?;
    let mut weak = Member::new(&devices, &mut rng)?;
    strong.train(&load_digits().0[..8], &mut rng)?;
    weak.follow(&strong, &mut rng)?;
    let weights = weak
        .model
        .par_each(|net, _, _| net.named_parameters().unwrap())?;
    assert_eq!(weights, vec![strong.model.named_parameters()?; 2]);
    let factor = weak.model.sgd.learning_rate / strong.model.sgd.learning_rate;
    assert!([0.5, 2.0].contains(&factor));
    assert_eq!((weak.schedule.len(), &weak.schedule), (1, &strong.schedule));
    Ok(())
}

#[test]
fn the_command_line_overrides_the_default_on_every_replica() -> Outcome {
    let mut model = Member::new(&vec![Device::flex(); 2], &mut StdRng::seed_from_u64(0))?.model;
    set(&mut model, "epochs_per_generation=25")?;
    assert_eq!(
        model.par_each(|net, _, _| net.epochs_per_generation)?,
        [25, 25]
    );
    for (text, cure) in [
        ("epochs=1", "dropout, "),
        ("dropout=2", "under 1"),
        ("x", "PATH="),
    ] {
        assert!(set(&mut model, text).unwrap_err().contains(cure));
    }
    Ok(())
}

#[test]
fn a_live_setting_reaches_a_member_that_trains() -> Outcome {
    let mut rng = StdRng::seed_from_u64(0);
    let mut member = Member::new(&[Device::flex()], &mut rng)?;
    set_live(&[member.model.watch()], "sgd.learning_rate = 0.25");
    member.train(&load_digits().0[..8], &mut rng)?;
    assert_eq!(member.model.sgd.learning_rate, 0.25);
    Ok(())
}
