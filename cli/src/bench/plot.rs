//! Renders the results as one SVG page with a panel for each case.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::comparison::table::format_number;
use crate::comparison::{Results, Row, Stack};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const PANEL_SIZE: (u32, u32) = (340, 260);
const MAX_COLUMN_COUNT: usize = 3;
const LEGEND_HEIGHT: u32 = 40;
const FONT: &str = "sans-serif";
const GRID_COLOR: RGBColor = RGBColor(228, 228, 228);

/// Returns a color that color-blind readers can distinguish from the other stacks'.
fn get_color(stack: Stack) -> RGBColor {
    match stack {
        Stack::Ob1 => RGBColor(130, 130, 130),
        Stack::Ucx => RGBColor(86, 180, 233),
        Stack::UcxUcc => RGBColor(0, 114, 178),
        Stack::Tandem => RGBColor(213, 94, 0),
    }
}

pub fn render_page(results: &Results) -> Result<String> {
    let panels: Vec<_> = results.groups().flat_map(|rows| rows.chunk_by(|a, b| a.case.name == b.case.name)).collect();
    let column_count = panels.len().min(MAX_COLUMN_COUNT);
    let row_count = panels.len().div_ceil(column_count);
    let size = ((PANEL_SIZE.0 * column_count as u32).max(420), LEGEND_HEIGHT + PANEL_SIZE.1 * row_count as u32);
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (legend, body) = page.split_vertically(LEGEND_HEIGHT);
        for (&stack, left) in results.stacks.iter().zip((20..).step_by(100)) {
            legend.draw(&Rectangle::new([(left, 17), (left + 22, 23)], get_color(stack).filled()))?;
            legend.draw(&Text::new(stack.to_string(), (left + 28, 14), (FONT, 17)))?;
        }
        for (rows, area) in panels.into_iter().zip(body.split_evenly((row_count, column_count))) {
            let case = &rows[0].case;
            let area = area.margin(8, 4, 4, 24).titled(&format!("{}: {}", case.group, case.name), (FONT, 18))?;
            let better = if case.unit.higher_is_better() { "higher" } else { "lower" };
            let y_label = format!("{} ({better} is better)", case.unit.symbol());
            match rows {
                [row] => draw_bar_chart(&area, &results.stacks, row, &y_label)?,
                _ => draw_line_chart(&area, &results.stacks, rows, &y_label)?,
            }
        }
        page.present()?;
    }
    Ok(svg)
}

fn iterate_values(rows: &[Row]) -> impl Iterator<Item = f64> + Clone {
    rows.iter().flat_map(|row| &row.cells).filter_map(|cell| cell.value())
}

fn create_chart_builder<'a, 'b, 'c>(area: &'a Area<'c>) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin_top(6).x_label_area_size(26).y_label_area_size(58);
    builder
}

/// Both axes are logarithmic.
fn draw_line_chart(area: &Area, stacks: &[Stack], rows: &[Row], y_label: &str) -> Result<()> {
    let (Some(y_min), Some(y_max)) = (iterate_values(rows).reduce(f64::min), iterate_values(rows).reduce(f64::max))
    else {
        return Ok(());
    };
    let sizes: Vec<_> = rows.iter().map(|row| row.case.size as u64).collect();
    let x_axis = (sizes[0]..sizes[sizes.len() - 1]).log_scale().with_key_points(sizes.clone());
    let (y_min, y_max) = (y_min / 1.3, y_max * 1.3);
    let steps: &[f64] = if y_max / y_min > 300.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let ticks = (-4..8).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    let y_axis =
        (y_min..y_max).log_scale().with_key_points(ticks.filter(|tick| (y_min..y_max).contains(tick)).collect());
    let mut chart = create_chart_builder(area).build_cartesian_2d(x_axis, y_axis)?;
    chart
        .configure_mesh()
        .bold_line_style(GRID_COLOR)
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 13))
        .y_desc(y_label)
        .x_label_formatter(&|size| rows[0].case.group.format_size(*size as usize))
        .y_label_formatter(&|value| (*value as f32).to_string())
        .draw()?;
    for (column, &stack) in stacks.iter().enumerate() {
        let points = rows.iter().filter_map(|row| Some((row.case.size as u64, row.cells[column].value()?)));
        chart.draw_series(LineSeries::new(points, get_color(stack).filled().stroke_width(2)).point_size(2))?;
    }
    Ok(())
}

fn draw_bar_chart(area: &Area, stacks: &[Stack], row: &Row, y_label: &str) -> Result<()> {
    let y_max = iterate_values(std::slice::from_ref(row)).reduce(f64::max).unwrap_or(1.0);
    let mut chart = create_chart_builder(area).build_cartesian_2d(0.0..stacks.len() as f64, 0.0..y_max * 1.15)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().x_labels(0).y_labels(5).bold_line_style(GRID_COLOR).light_line_style(TRANSPARENT);
    mesh.label_style((FONT, 13)).y_desc(y_label).draw()?;
    for (column, (&stack, cell)) in stacks.iter().zip(&row.cells).enumerate() {
        let (left, Some(value)) = (column as f64 + 0.2, cell.value()) else { continue };
        chart.draw_series([Rectangle::new([(left, 0.0), (left + 0.6, value)], get_color(stack).filled())])?;
        chart.draw_series([Text::new(format_number(value), (left, value + y_max * 0.08), (FONT, 13))])?;
    }
    Ok(())
}
