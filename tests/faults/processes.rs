//! The workers and the trainer as processes, which end when they are dropped.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::trainer::{Oracle, Update};

const HANG: Duration = Duration::from_secs(30);

struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Self {
        command
            .env("BURN_REMOTE_TOKEN", "not a secret")
            .stdout(Stdio::piped());
        Self(command.spawn().expect("a process"))
    }

    fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    fn await_success(&mut self) {
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < HANG, "a process does not end");
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) struct Worker {
    process: Process,
    program: String,
    pub(crate) url: String,
}

impl Worker {
    pub(crate) fn start(program: &str, address: &str) -> Self {
        let mut command = Command::new(program);
        command
            .args(["--devices", "cpu:1", "--listen", address])
            .stderr(Stdio::null());
        let (mut process, mut greeting) = (Process::start(&mut command), String::new());
        BufReader::new(process.0.stdout.as_mut().unwrap())
            .read_line(&mut greeting)
            .unwrap();
        let url = greeting
            .split_whitespace()
            .last()
            .expect("the worker starts")
            .to_owned();
        Self {
            process,
            program: program.to_owned(),
            url,
        }
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill();
    }

    pub(crate) fn restart(&mut self) {
        self.kill();
        *self = Self::start(&self.program, &self.url["ws://".len()..]);
    }

    pub(crate) fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.process.0.id());
        assert!(
            Command::new("sh")
                .args(["-c", &command])
                .status()
                .unwrap()
                .success()
        );
    }

    /// The process's resident memory in kB, and the number of its open files.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let folder = format!("/proc/{}", self.process.0.id());
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        let resident = status
            .split_whitespace()
            .skip_while(|word| *word != "VmRSS:")
            .nth(1);
        (
            resident.unwrap().parse().unwrap(),
            std::fs::read_dir(format!("{folder}/fd")).unwrap().count(),
        )
    }

    /// Whatever it has been through, it ends cleanly.
    pub(crate) fn terminate(mut self) {
        self.signal("TERM");
        self.process.await_success();
    }
}

/// One training run, through any number of trainer processes.
pub(crate) struct Run {
    trainer: (Process, Receiver<Update>),
    devices: String,
    folder: TempDir,
    oracle: Oracle,
}

fn start_trainer(devices: &str, bucket: usize, folder: &TempDir) -> (Process, Receiver<Update>) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["train", devices, &bucket.to_string()])
        .arg(folder.path().join("run"));
    let mut process = Process::start(command.stdin(Stdio::piped()));
    let (lines, (sender, updates)) = (
        BufReader::new(process.0.stdout.take().unwrap()).lines(),
        mpsc::channel(),
    );
    let mut whole = lines
        .map_while(Result::ok)
        .filter_map(|line| Update::parse(&line));
    std::thread::spawn(move || whole.try_for_each(|update| sender.send(update)));
    (process, updates)
}

impl Run {
    pub(crate) fn start(devices: String, bucket: usize, oracle: Oracle) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let trainer = start_trainer(&devices, bucket, &folder);
        Self {
            trainer,
            devices,
            folder,
            oracle,
        }
    }

    pub(crate) fn restart(&mut self, bucket: usize) {
        self.trainer.0.kill();
        self.trainer = start_trainer(&self.devices, bucket, &self.folder);
    }

    /// Checks the updates up to the first that `is_awaited`.
    pub(crate) fn until(&mut self, is_awaited: impl Fn(&Update) -> bool) -> Update {
        let start = Instant::now();
        loop {
            let update = self
                .trainer
                .1
                .recv_timeout(HANG)
                .expect("the trainer goes on");
            self.oracle.check(&update);
            if is_awaited(&update) {
                return update;
            }
            assert!(
                start.elapsed() < HANG,
                "a worker is not missed, or not taken back"
            );
        }
    }

    /// Ends it, and gives its updates and the largest gap to the oracle's weights.
    pub(crate) fn finish(mut self) -> (u64, f64) {
        // A trainer that has just resumed is behind the oracle.
        let furthest = self.oracle.steps();
        self.until(|update| update.step > furthest);
        self.trainer.0.0.stdin = None;
        self.trainer.0.await_success();
        let last = self.trainer.1.iter().last().expect("a last update");
        self.oracle.check(&last);
        (
            last.step,
            self.oracle.gap_to(&self.folder.path().join("run")),
        )
    }
}
