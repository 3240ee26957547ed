//! What a run remembers besides its trainer, and the chart of that.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Log {
    /// All that decides which rows an update gets, in words.
    pub(crate) data: String,
    /// Losses, each with the number of its update.
    pub(crate) training: Vec<(u64, f64)>,
    pub(crate) held_out: Vec<(u64, f64)>,
}

impl Log {
    pub(crate) fn draw(&self, path: &Path) -> Result<()> {
        let finite = |losses: &[(u64, f64)]| {
            Vec::from_iter(losses.iter().copied().filter(|(_, loss)| loss.is_finite()))
        };
        let lines = [
            ("training", finite(&self.training), RGBColor(140, 188, 228)),
            ("held out", finite(&self.held_out), RGBColor(216, 96, 32)),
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
