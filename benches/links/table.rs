//! The table of all contenders, from the lines that they printed.

use std::collections::{BTreeSet, HashMap};

use crate::wait::COMPUTE;

const PEER: &str = "DDP, one bucket";

pub(crate) fn print() {
    let (mut names, mut counts, mut times) = (Vec::new(), BTreeSet::new(), HashMap::new());
    let input = std::io::read_to_string(std::io::stdin()).expect("the times");
    for line in input.lines() {
        let [name, hosts, ms] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("`{line}` is not a time");
        };
        let hosts: u32 = hosts.parse().expect("a number of hosts");
        times.insert((name, hosts), ms.parse::<f64>().expect("a time"));
        counts.insert(hosts);
        names.extend((!names.contains(&name)).then_some(name));
    }

    println!("Step time in ms, speed-up over 600 ms per host, and speed relative to {PEER}");
    print!("{:24}", "hosts");
    counts.iter().for_each(|hosts| print!("{hosts:20}"));
    for name in names {
        print!("\n{name:24}");
        for &hosts in &counts {
            let ms = times[&(name, hosts)];
            let speed_up = f64::from(hosts) * COMPUTE.as_secs_f64() * 1e3 / ms;
            print!("{ms:9.0}{speed_up:5.1}x{:5.2}", times[&(PEER, hosts)] / ms);
        }
    }
    println!();
}
