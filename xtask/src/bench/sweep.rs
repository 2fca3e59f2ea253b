//! A plot of bandwidth against size, for puts and messages on each link.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::samples::Samples;
use super::{LINKS, Link, peers};

const PLOT: &str = "docs/sweep.svg";

/// Each program's label and colour.
const LINES: [(&str, &str, RGBColor); 6] = [
    ("shmem", "Lamellae", RGBColor(213, 94, 0)),
    ("libfabric", "Lamellae, libfabric", RGBColor(213, 94, 0)),
    ("ucx", "Lamellae, UCX", RGBColor(230, 159, 0)),
    ("openmpi", "Open MPI", RGBColor(0, 114, 178)),
    ("mpich", "MPICH", RGBColor(0, 158, 115)),
    ("openshmem", "OpenSHMEM", RGBColor(120, 120, 120)),
];

pub fn plot(runs: usize) -> Result<()> {
    let samples = LINKS.iter().map(|link| peers::collect(link, true, runs)).collect::<Result<Vec<_>>>()?;
    let page = SVGBackend::new(PLOT, (1000, 720)).into_drawing_area();
    page.fill(&WHITE)?;
    for ((link, samples), row) in LINKS.iter().zip(&samples).zip(page.split_evenly((2, 2)).chunks(2)) {
        panel(&row[0], link, samples, "put_", "put and quiet")?;
        panel(&row[1], link, samples, "am_", "a stream of messages")?;
    }
    page.present()?;
    println!("\nwrote {PLOT}");
    Ok(())
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    link: &Link,
    samples: &Samples,
    prefix: &str,
    what: &str,
) -> Result<()> {
    // Each point is the logarithm of a size, and a bandwidth.
    let points = |program: &str| {
        let point = |kernel: &super::samples::Kernel| {
            let size: u32 = kernel.name.strip_prefix(prefix)?.parse().ok()?;
            Some((size.ilog2(), kernel.programs.get(program)?.median()))
        };
        samples.0.iter().filter_map(point).collect::<Vec<_>>()
    };
    let all = LINES.iter().flat_map(|line| points(line.0)).map(|point| point.1);
    let (low, high) = all.fold((f64::MAX, 0f64), |(low, high), value| (low.min(value), high.max(value)));
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}: {what}", link.title), ("sans-serif", 19))
        .margin(16)
        .margin_right(32)
        .x_label_area_size(24)
        .y_label_area_size(56)
        .build_cartesian_2d(
            (3..24u32).with_key_points((3..=24).step_by(3).collect()),
            (low / 1.5..high * 1.5).log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&|power| format!("{} {}", 1 << (power % 10), ["B", "KiB", "MiB"][*power as usize / 10]))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .y_desc("GB/s")
        .label_style(("sans-serif", 14))
        .draw()?;
    for (program, label, colour) in LINES.into_iter().filter(|line| !points(line.0).is_empty()) {
        let style = colour.stroke_width(if link.backends.contains(&program) { 3 } else { 1 });
        let line = chart.draw_series(LineSeries::new(points(program), style))?;
        line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend
        .position(SeriesLabelPosition::LowerRight)
        .background_style(WHITE)
        .label_font(("sans-serif", 14))
        .draw()?)
}
