//! The chart in the README.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use crate::table::{ONE_BUCKET, OVERLAPPED, Table};
use crate::train::{SERIAL, TRAINER};

const LINES: [(&str, &str, RGBColor); 4] = [
    (TRAINER, "Trainer", RGBColor(16, 96, 176)),
    (OVERLAPPED, "PyTorch DDP, overlapped", RGBColor(216, 96, 32)),
    (SERIAL, "Trainer without overlap", RGBColor(140, 188, 228)),
    (
        ONE_BUCKET,
        "PyTorch DDP, one bucket",
        RGBColor(240, 188, 140),
    ),
];

pub(crate) fn draw(path: &Path, table: &Table) -> Result<(), Box<dyn Error>> {
    let root = SVGBackend::new(path, (720, 400)).into_drawing_area();
    root.fill(&WHITE)?;
    let (most, font) = (*table.hosts.last().ok_or("no times")?, ("sans-serif", 17));
    let mut chart = ChartBuilder::on(&root)
        .caption(
            "Speed-up on 200 Mbit/s links; compute is a wait",
            ("sans-serif", 21),
        )
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(52)
        .build_cartesian_2d(1..most, 0.0..f64::from(most))?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("hosts")
        .y_desc("speed-up")
        .label_style(font)
        .draw()?;
    for (name, label, colour) in LINES {
        let points = Vec::from_iter(
            table
                .hosts
                .iter()
                .map(|&hosts| (hosts, table.speed_up(name, hosts))),
        );
        chart.draw_series(
            points
                .iter()
                .map(|point| Circle::new(*point, 4, colour.filled())),
        )?;
        chart
            .draw_series([PathElement::new(points, colour.stroke_width(3))])?
            .label(format!("{label}: {:.1}x", table.speed_up(name, most)))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(3)));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE)
        .label_font(font)
        .draw()?;
    Ok(root.present()?)
}
