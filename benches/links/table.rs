//! The table of all contenders, from the lines that they printed.

use std::collections::{BTreeSet, HashMap};

use crate::train::{CLIPPED, HALF, PLAIN, SERIAL, SHARDED, TRAINER, WORKERS};
use crate::wait::COMPUTE;

pub(crate) const ONE_BUCKET: &str = "DDP, one bucket";
pub(crate) const OVERLAPPED: &str = "DDP, overlapped";
const COMPRESSED: &str = "DDP, overlapped, f16";

/// The median step times in ms.
#[derive(Default)]
pub(crate) struct Table {
    names: Vec<String>,
    pub(crate) hosts: BTreeSet<u32>,
    times: HashMap<(String, u32), f64>,
}

impl Table {
    pub(crate) fn read() -> Self {
        let mut table = Self::default();
        for line in std::io::stdin()
            .lines()
            .map(|line| line.expect("the times"))
        {
            let [name, hosts, ms] = line.split('\t').collect::<Vec<_>>()[..] else {
                panic!("`{line}` is not a time");
            };
            let (name, hosts) = (name.to_owned(), hosts.parse().expect("a number of hosts"));
            table
                .times
                .insert((name.clone(), hosts), ms.parse().expect("a time"));
            table.hosts.insert(hosts);
            table
                .names
                .extend((!table.names.contains(&name)).then_some(name));
        }
        table
    }

    /// NaN for a contender that has not run.
    pub(crate) fn ms(&self, name: &str, hosts: u32) -> f64 {
        *self
            .times
            .get(&(name.to_owned(), hosts))
            .unwrap_or(&f64::NAN)
    }

    pub(crate) fn speed_up(&self, name: &str, hosts: u32) -> f64 {
        f64::from(hosts) * COMPUTE.as_secs_f64() * 1e3 / self.ms(name, hosts)
    }

    pub(crate) fn print(&self) {
        println!("Step time in ms, and speed-up over 600 ms per host");
        print!("{:24}", "hosts");
        self.hosts.iter().for_each(|hosts| print!("{hosts:15}"));
        for name in &self.names {
            print!("\n{name:24}");
            for &hosts in &self.hosts {
                match self.ms(name, hosts) {
                    ms if ms.is_nan() => print!("{:15}", ""),
                    ms => print!("{ms:9.0}{:5.1}x", self.speed_up(name, hosts)),
                }
            }
        }
        print!("\n\nRelative speed");
        let speed = |ours, theirs, hosts| self.ms(theirs, hosts) / self.ms(ours, hosts);
        for (ours, theirs) in [
            (SERIAL, ONE_BUCKET),
            (HALF, COMPRESSED),
            (SHARDED, "FSDP2"),
            (WORKERS, OVERLAPPED),
            (PLAIN, OVERLAPPED),
            (CLIPPED, OVERLAPPED),
            (TRAINER, OVERLAPPED),
        ] {
            print!("\n{:44}", format!("{ours} / {theirs}"));
            self.hosts.iter().for_each(|&hosts| {
                print!(
                    "{}",
                    format!("{:7.2}", speed(ours, theirs, hosts)).replace("NaN", "   ")
                )
            });
        }
        let most = *self.hosts.last().expect("a time");
        println!(
            "\n\nTrainer, f32, {most} hosts: of overlapped DDP {:.2}",
            speed(TRAINER, OVERLAPPED, most)
        );
    }
}
