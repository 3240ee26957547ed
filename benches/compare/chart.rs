//! The bar chart in the docs.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use crate::common::Times;

const COLOURS: [RGBColor; 5] = [
    RGBColor(176, 176, 176),
    RGBColor(120, 120, 120),
    RGBColor(120, 176, 224),
    RGBColor(16, 96, 176),
    RGBColor(224, 176, 96),
];

/// One panel per workload, with the speed of each of `bars` relative to `baseline`.
pub(crate) fn draw(
    path: &Path,
    results: &[(&str, Times)],
    bars: &[&str],
    baseline: &str,
) -> Result<(), Box<dyn Error>> {
    let height = 40 + 150 * results.len() as u32;
    let root = SVGBackend::new(path, (720, height)).into_drawing_area();
    root.fill(&WHITE)?;
    let title = format!("Training speed relative to {baseline} (median and quartiles)");
    let panels = root
        .titled(&title, ("sans-serif", 20))?
        .split_evenly((results.len(), 1));
    let speeds = |times: &Times| {
        bars.iter()
            .map(|bar| times.speed(bar, baseline))
            .collect::<Vec<_>>()
    };
    let fastest = results
        .iter()
        .flat_map(|(_, times)| speeds(times))
        .map(|s| s.high)
        .fold(1.0, f64::max);

    let x = |speed: f64| 230 + (speed / fastest * 430.0) as i32;
    let font = ("sans-serif", 16).into_font();
    for (panel, (name, times)) in panels.iter().zip(results) {
        panel.draw(&Text::new(*name, (12, 10), font.style(FontStyle::Bold)))?;
        for (index, (bar, speed)) in bars.iter().zip(speeds(times)).enumerate() {
            let y = 32 + 22 * index as i32;
            let fill = COLOURS[index % COLOURS.len()].filled();
            panel.draw(&Text::new(*bar, (12, y + 3), font.clone()))?;
            panel.draw(&Rectangle::new(
                [(x(0.0), y), (x(speed.median), y + 18)],
                fill,
            ))?;
            panel.draw(&PathElement::new(
                [(x(speed.low), y + 9), (x(speed.high), y + 9)],
                BLACK,
            ))?;
            panel.draw(&Text::new(
                format!("{:.2}x", speed.median),
                (x(speed.high) + 8, y + 3),
                font.clone(),
            ))?;
        }
    }
    Ok(root.present()?)
}
