//! Collecting a report.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use burn::tensor::Device;
use parking_lot::Mutex;

use super::{ReplicaReport, Report, Traffic};
use crate::device::Endpoint;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    Scatter,
    Replicate,
    Apply,
    Gather,
    Reduce,
    Update,
    /// The reference run on one device in `par_verify`, whose time is left out of the report.
    Verify,
}

impl Stage {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Scatter => "scatter",
            Self::Replicate => "replicate",
            Self::Apply => "apply",
            Self::Gather => "gather",
            Self::Reduce => "reduce",
            Self::Update => "update",
            Self::Verify => "one-device",
        }
    }
}

/// What a transfer between devices carries, which decides the column of the traffic report that counts its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Content {
    Weights,
    Gradients,
    Statistics,
    Batch,
}

/// Collects times and traffic into a [`Report`]. It does nothing if reporting is off.
#[derive(Debug, Default)]
pub(crate) struct Meter(Option<Mutex<Report>>);

impl Meter {
    pub(crate) fn on(replicas: &[Device]) -> Self {
        Self(Some(Mutex::new(blank(replicas.iter().cloned()))))
    }

    pub(crate) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Times `work`, and then `finish`, which waits for the devices that `work` queued work on.
    pub(crate) fn time<T>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> T,
        finish: impl FnOnce(&T),
    ) -> T {
        #[cfg(feature = "tracing")]
        let _span = tracing::debug_span!("data_parallel", stage = stage.name()).entered();
        let Some(report) = &self.0 else { return work() };
        let start = Instant::now();
        let result = work();
        finish(&result);
        let mut report = report.lock();
        *match stage {
            Stage::Scatter => &mut report.scatter,
            Stage::Replicate => &mut report.replicate,
            Stage::Apply => &mut report.apply,
            Stage::Gather => &mut report.gather,
            Stage::Reduce => &mut report.reduce,
            Stage::Update => &mut report.update,
            Stage::Verify => return result,
        } += start.elapsed();
        result
    }

    /// Records one parallel call, with the number of rows and the compute time of each replica.
    pub(crate) fn call(&self, rows: &[usize], compute: &[Duration]) {
        let Some(report) = &self.0 else { return };
        let mut report = report.lock();
        report.calls += 1;
        for ((replica, &rows), &compute) in report.replicas.iter_mut().zip(rows).zip(compute) {
            replica.rows += rows as u64;
            replica.compute += compute;
        }
    }

    pub(crate) fn transfer<const N: usize>(
        &self,
        ends: [&Endpoint; N],
        content: Content,
        bytes: usize,
    ) {
        let Some(report) = &self.0 else { return };
        let all = &mut report.lock().traffic;
        for end in ends {
            let traffic = match all.iter().position(|known| known.endpoint == *end) {
                Some(index) => &mut all[index],
                None => all.push_mut(Traffic {
                    device: end.device.clone(),
                    weight_bytes: 0,
                    gradient_bytes: 0,
                    statistic_bytes: 0,
                    batch_bytes: 0,
                    transfers: 0,
                    endpoint: end.clone(),
                }),
            };
            traffic.transfers += 1;
            *match content {
                Content::Weights => &mut traffic.weight_bytes,
                Content::Gradients => &mut traffic.gradient_bytes,
                Content::Statistics => &mut traffic.statistic_bytes,
                Content::Batch => &mut traffic.batch_bytes,
            } += bytes as u64;
        }
    }

    /// Records time in which gradient transfers overlapped with the replicas' computation.
    pub(crate) fn hide(&self, time: Duration) {
        let Some(report) = &self.0 else { return };
        report.lock().hidden += time;
    }

    /// Adds `warning` to the report, and prints it on standard error the first time that it occurs in this process.
    pub(crate) fn alert(&self, warning: &str) {
        static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        if SAID.lock().insert(warning.to_owned()) {
            eprintln!("burn-data-parallel: {warning}");
        }
        self.warn(warning);
    }

    pub(crate) fn warn(&self, warning: &str) {
        let Some(report) = &self.0 else { return };
        let warnings = &mut report.lock().warnings;
        if !warnings.iter().any(|known| known == warning) {
            warnings.push(warning.to_owned());
        }
    }

    /// Returns the report so far, and starts a new one. Returns `None` if reporting is off.
    pub(crate) fn take(&self) -> Option<Report> {
        let mut current = self.0.as_ref()?.lock();
        let next = blank(current.replicas.iter().map(|r| r.device.clone()));
        let mut report = std::mem::replace(&mut *current, next);
        for replica in &mut report.replicas {
            replica.waiting = report.apply.saturating_sub(replica.compute);
        }
        Some(report)
    }
}

fn blank(replicas: impl Iterator<Item = Device>) -> Report {
    let idle = |device| ReplicaReport {
        device,
        rows: 0,
        compute: Duration::ZERO,
        waiting: Duration::ZERO,
    };
    Report {
        replicas: replicas.map(idle).collect(),
        ..Report::default()
    }
}
