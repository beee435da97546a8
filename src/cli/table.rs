//! Prints rows in columns, as kubectl does.

use std::io::Write;

pub(super) fn print<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    for row in rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        // A reader such as `head` may have gone.
        let _ = writeln!(std::io::stdout(), "{}", cells.join("   ").trim_end());
    }
}
