//! Nodes side by side, as Markdown.

use std::collections::BTreeSet;

use crate::figures::{Figure, Run, median, number};

const ABSENT: &str = "–";

pub(crate) struct Table {
    pub(crate) title: String,
    /// How much was measured: the numbers of pods and runs.
    pub(crate) sizes: String,
    pub(crate) versions: String,
    pub(crate) columns: Vec<Column>,
}

#[derive(Clone)]
pub(crate) struct Column {
    pub(crate) name: String,
    runs: Vec<Run>,
}

impl Column {
    pub(crate) fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), runs: Vec::new() }
    }

    /// Also prints the run, so that one can see progress and the spread behind a median.
    pub(crate) fn add(&mut self, run: Run) {
        let figures: Vec<_> =
            run.iter().map(|(figure, &value)| format!("{}: {}", figure.label(), figure.show(value))).collect();
        eprintln!("[{}] {}", self.name, figures.join("; "));
        self.runs.push(run);
    }

    /// The same runs under another name, with only the figures that `other` has too.
    pub(crate) fn beside(&self, other: &Self, name: &str) -> Self {
        let mut runs = self.runs.clone();
        runs.iter_mut().for_each(|run| run.retain(|&figure, _| other.median(figure).is_some()));
        Self { name: name.into(), runs }
    }

    fn median(&self, figure: Figure) -> Option<f64> {
        median(self.runs.iter().filter_map(|run| run.get(&figure).copied()))
    }
}

impl Table {
    /// Each figure that some column has, with each column's median.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (Figure, Vec<Option<f64>>)> {
        let runs = self.columns.iter().flat_map(|column| &column.runs);
        let figures: BTreeSet<Figure> = runs.flat_map(|run| run.keys().copied()).collect();
        figures.into_iter().map(|figure| (figure, self.columns.iter().map(|column| column.median(figure)).collect()))
    }

    /// The columns are followed by the ratio of the first to each other one.
    pub(crate) fn markdown(&self) -> String {
        let names: Vec<&str> = self.columns.iter().map(|column| column.name.as_str()).collect();
        let ratios = names.iter().skip(1).map(|name| format!("{} ÷ {name}", names[0]));
        let heads: Vec<String> = names.iter().map(|&name| name.to_owned()).chain(ratios).collect();
        let mut text = format!("## {}\n\n{}\n{}\n\n", self.title, self.versions, self.sizes);
        text += &format!("| | {} |\n|---|{}\n", heads.join(" | "), "--:|".repeat(heads.len()));
        for (figure, values) in self.rows() {
            let shown = values.iter().map(|value| value.map(|value| figure.show(value)));
            let ratios = values.iter().skip(1).map(|&other| ratio(values[0], other).map(number));
            let cells: Vec<String> = shown.chain(ratios).map(|cell| cell.unwrap_or_else(|| ABSENT.into())).collect();
            text += &format!("| {} | {} |\n", figure.label(), cells.join(" | "));
        }
        text
    }
}

/// Memory per pod is a difference, which a few pods can leave at zero or below.
fn ratio(first: Option<f64>, other: Option<f64>) -> Option<f64> {
    Some(first.filter(|&value| value > 0.0)? / other.filter(|&value| value > 0.0)?)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn example() -> Table {
        let kubelet =
            [900.0, 1000.0, 5000.0].map(|ready| Run::from([(Figure::Ready, ready), (Figure::MemoryPerPod, 3800.0)]));
        let edge = Run::from([(Figure::Ready, 50.0), (Figure::MemoryPerPod, -4.0), (Figure::Requests, 9.0)]);
        let columns = vec![
            Column { name: "kubelet".into(), runs: kubelet.into() },
            Column { name: "edge".into(), runs: vec![edge] },
        ];
        Table { title: "Nodes".into(), sizes: "3 runs <&>.".into(), versions: "Kubernetes v1.".into(), columns }
    }

    #[test]
    fn a_table_holds_medians_and_the_ratios_that_mean_something() {
        let expected = "## Nodes

Kubernetes v1.
3 runs <&>.

| | kubelet | edge | kubelet ÷ edge |
|---|--:|--:|--:|
| Bound to Ready, pod network | 1,000 ms | 50.0 ms | 20.0 |
| API requests in a pod's life | – | 9.00 | – |
| Memory per pod | 3,800 KiB | -4.00 KiB | – |
";
        assert_eq!(example().markdown(), expected);
    }

    #[test]
    fn a_column_alone_has_no_ratio() {
        let mut table = example();
        table.columns = vec![table.columns[1].beside(&table.columns[0], "off")];
        let rows = "| | off |\n|---|--:|\n| Bound to Ready, pod network | 50.0 ms |\n| Memory per pod | -4.00 KiB |\n";
        assert!(table.markdown().ends_with(rows), "{}", table.markdown());
    }
}
