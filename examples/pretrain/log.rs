//! The progress bar, and the losses of a run with their chart.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use plotters::prelude::*;
use serde::{Deserialize, Serialize};

use crate::args::Args;

pub(crate) struct Log {
    /// The output folder. It is `None` outside the main process, which alone shows and writes anything.
    folder: Option<PathBuf>,
    bar: ProgressBar,
    losses: Losses,
    tokens_per_row: u64,
    /// The number of rows that this job has trained on.
    rows: u64,
}

/// Each loss has the number of its update.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Losses {
    pub(crate) training: Vec<(u64, f64)>,
    pub(crate) held_out: Vec<(u64, f64)>,
}

impl Log {
    /// The log of a job that begins after the update `done`.
    pub(crate) fn open(args: &Args, is_main: bool, done: u64) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {msg}, {eta} left")?;
        let bar = match is_main {
            true => ProgressBar::new(args.steps.saturating_sub(done)).with_style(style),
            false => ProgressBar::hidden(),
        };
        // The chart is no reason to stop a run, and a killed job may have left half a file.
        let mut losses = Losses::read(&args.output).unwrap_or_default();
        losses.training.retain(|(update, _)| *update <= done);
        losses.held_out.retain(|(update, _)| *update <= done);
        if is_main && done > 0 {
            println!("going on after update {done}");
        }
        Ok(Self {
            folder: is_main.then(|| args.output.clone()),
            bar,
            losses,
            tokens_per_row: args.context.get() as u64,
            rows: 0,
        })
    }

    pub(crate) fn trained(&mut self, done: u64, loss: f64, rows: u64) {
        self.losses
            .training
            .extend(loss.is_finite().then_some((done, loss)));
        self.rows += rows;
        let speed = (self.rows * self.tokens_per_row) as f64 / self.bar.elapsed().as_secs_f64();
        self.bar
            .set_message(format!("loss {loss:.4}, {speed:.0} tokens/s"));
        self.bar.inc(1);
    }

    pub(crate) fn evaluated(&mut self, done: u64, loss: f64) -> Result<()> {
        self.losses
            .held_out
            .extend(loss.is_finite().then_some((done, loss)));
        let Some(folder) = &self.folder else {
            return Ok(());
        };
        self.bar
            .suspend(|| println!("update {done}: held-out loss {loss:.6}"));
        self.losses.write(folder)
    }

    pub(crate) fn close(self, done: u64) -> Result<()> {
        self.bar.abandon();
        let Some(folder) = &self.folder else {
            return Ok(());
        };
        println!("saved in {} after update {done}", folder.display());
        self.losses.write(folder)
    }
}

impl Losses {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(
            folder.join("losses.json"),
        )?)?)
    }

    fn write(&self, folder: &Path) -> Result<()> {
        fs::write(folder.join("losses.json"), serde_json::to_vec(self)?)?;
        self.draw(&folder.join("loss.svg"))
    }

    fn draw(&self, path: &Path) -> Result<()> {
        let lines = [
            ("training", self.training.clone(), RGBColor(140, 188, 228)),
            ("held out", self.held_out.clone(), RGBColor(216, 96, 32)),
        ];
        let points = lines.iter().flat_map(|(_, points, _)| points);
        let (last, highest) = points.fold((1, 1.0), |(last, highest), &(at, loss)| {
            (at.max(last), loss.max(highest))
        });
        let root = SVGBackend::new(path, (720, 400)).into_drawing_area();
        root.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&root)
            .margin(16)
            .x_label_area_size(40)
            .y_label_area_size(48)
            .build_cartesian_2d(0..last, 0.0..highest)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .x_desc("update")
            .y_desc("loss per byte")
            .draw()?;
        for (label, points, colour) in lines {
            let dot = |at| Circle::new(at, 3, colour.filled());
            chart.draw_series(points.last().copied().map(dot))?;
            chart
                .draw_series([PathElement::new(points, colour.stroke_width(2))])?
                .label(label)
                .legend(move |at| Circle::new(at, 4, colour.filled()));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .draw()?;
        Ok(root.present()?)
    }
}
