//! PyTorch as two contenders, in a process that steps when it is told to.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::rc::Rc;

/// DistributedDataParallel over `cores` one-core ranks, and one process with `cores` threads.
/// The script ends when its input closes.
pub(crate) fn contenders(workload: &str, cores: usize) -> [Box<dyn FnMut() -> f64>; 2] {
    let python = std::env::var("DP_TEST_PYTHON").unwrap_or_else(|_| "python3".to_owned());
    let mut script = Command::new(python)
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/benches/compare/torch_steps.py"
        ))
        .args([workload, &cores.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("DP_TEST_PYTHON names a Python with torch");
    let orders = script.stdin.take().expect("a pipe");
    let answers = BufReader::new(script.stdout.take().expect("a pipe")).lines();
    std::thread::spawn(move || script.wait());

    let pipes = Rc::new(RefCell::new((orders, answers)));
    ["ddp", "threads"].map(|way| {
        let pipes = pipes.clone();
        Box::new(move || {
            let (orders, answers) = &mut *pipes.borrow_mut();
            writeln!(orders, "{way}").expect("the script runs");
            let time = answers
                .map_while(Result::ok)
                .find_map(|line| line.parse().ok());
            time.expect("the script answers; does that Python have torch?")
        }) as Box<dyn FnMut() -> f64>
    })
}
