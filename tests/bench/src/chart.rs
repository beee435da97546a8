//! A table as an SVG bar chart.

use crate::table::Table;

/// These stand out from white and from near black alike, so the chart needs no background.
const TEXT_COLOUR: &str = "#767d86";
const BAR_COLOURS: [&str; 4] = ["#d9772b", "#2f81f7", "#2da44e", "#a371f7"];

const WIDTH: usize = 760;
const BARS_LEFT: usize = 230;
const LONGEST_BAR: f64 = 440.0;
const LINE: usize = 16;

/// Each figure has its own scale, from zero to its largest value.
pub(crate) fn svg(table: &Table) -> String {
    let (mut body, mut y) = (String::new(), LINE / 2);
    for (column, colour) in table.columns.iter().zip(BAR_COLOURS.iter().cycle()) {
        body += &bar(y, 12.0, colour, &column.name);
        y += LINE;
    }
    for (figure, values) in table.rows() {
        y += LINE * 3 / 4;
        body += &text(BARS_LEFT as f64 - 10.0, y + LINE * (values.len() - 1) / 2, "end", figure.label());
        let largest = values.iter().flatten().fold(f64::MIN_POSITIVE, |largest, &value| largest.max(value));
        for (value, colour) in values.iter().zip(BAR_COLOURS.iter().cycle()) {
            if let &Some(value) = value {
                body += &bar(y, (value.max(0.0) / largest * LONGEST_BAR).max(1.0), colour, &figure.show(value));
            }
            y += LINE;
        }
    }
    for note in [&table.sizes, "Shorter is better. Each figure has its own scale."] {
        y += LINE;
        body += &text(WIDTH as f64 / 2.0, y, "middle", note);
    }
    let (height, title) = (y + LINE * 3 / 2, escape(&table.title));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img"
 font-family="sans-serif" font-size="13" fill="{TEXT_COLOUR}">
<title>{title}</title>
{body}</svg>
"#
    )
}

fn bar(y: usize, length: f64, colour: &str, label: &str) -> String {
    let label = text(BARS_LEFT as f64 + length + 6.0, y, "start", label);
    format!(r#"<rect x="{BARS_LEFT}" y="{y}" width="{length:.1}" height="13" fill="{colour}"/>{label}"#)
}

fn text(x: f64, top: usize, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{}\" text-anchor=\"{anchor}\">{}</text>\n", top + 11, escape(words))
}

fn escape(words: &str) -> String {
    words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_in_proportion_and_text_stays_text() {
        let svg = svg(&crate::table::tests::example());
        let widths: Vec<_> = svg.split("<rect").skip(1).filter_map(|bar| bar.split('"').nth(5)).collect();
        // The legend; 1,000 and 50; a value beside an absent one; a value beside a negative one.
        assert_eq!(widths, ["12.0", "12.0", "440.0", "22.0", "440.0", "440.0", "1.0"]);
        assert!(svg.contains(">1,000 ms<") && svg.contains("3 runs &lt;&amp;&gt;."), "{svg}");
    }
}
