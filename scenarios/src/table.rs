//! CSV files: read a row at a time as spreadsheets and people write them, and written for those.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use tpusim_core::units::{Comma, comma_in};

use crate::{Origin, Problems};

const SEPARATORS: [char; 3] = ['\t', ';', ','];
/// The most lines of titles and notes above a header.
const MAX_PREAMBLE: usize = 20;

pub(crate) struct Table<'a> {
    /// As written, without the spaces around them.
    pub columns: Vec<String>,
    /// The line on which the latest row began.
    pub line: usize,
    path: Arc<Path>,
    text: &'a str,
    /// Where that row began.
    offset: usize,
    rows: csv::Reader<&'a [u8]>,
    row: Row,
}

#[derive(Clone, Default)]
pub(crate) struct Row {
    cells: csv::StringRecord,
    /// Spreadsheets that write decimal commas separate cells with something else.
    may_have_decimal_commas: bool,
}

impl Row {
    /// Empty past the end of a short row.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default().trim()
    }

    /// The cell with a point for its decimal comma, if it has one that cannot mark thousands.
    pub fn quantity(&self, column: usize) -> Cow<'_, str> {
        let cell = self.cell(column);
        if self.may_have_decimal_commas && comma_in(cell) == Some(Comma::Decimal) {
            return cell.replacen(',', ".", 1).into();
        }
        cell.into()
    }
}

impl<'a> Table<'a> {
    /// The header is the first line with a name that `is_column` accepts in lower case, or else the
    /// first line. It says whether commas, semicolons or tabs separate the cells.
    pub fn new(
        text: &'a str,
        path: &Path,
        max_rows: usize,
        is_column: impl Fn(&str) -> bool,
    ) -> Result<Self, Problems> {
        let is_header = |line: &str| {
            line.split(SEPARATORS)
                .any(|name| is_column(&name.trim().trim_matches('"').to_lowercase()))
        };
        let skipped = text.lines().take(MAX_PREAMBLE).position(is_header).unwrap_or(0);
        let text = text.splitn(skipped + 1, '\n').last().unwrap_or(text);
        let header = text.trim_start().lines().next().unwrap_or_default();
        let separator =
            SEPARATORS.into_iter().max_by_key(|&it| header.matches(it).count()).unwrap_or(',');
        let mut format = csv::ReaderBuilder::new();
        format.delimiter(separator as u8).has_headers(false).flexible(true);
        let rows = format.from_reader(text.as_bytes());
        let row = Row { may_have_decimal_commas: separator != ',', ..Row::default() };
        let mut table = Self {
            columns: Vec::new(),
            line: skipped + 1,
            path: path.into(),
            text,
            offset: 0,
            rows,
            row,
        };
        let whole_file = |problem: String| Err(Problems::at(Origin::File(path.into()), problem));
        if text.len() > max_rows
            && text.lines().filter(|line| !line.is_empty()).nth(max_rows + 1).is_some()
        {
            return whole_file(format!("has more than the limit of {max_rows} rows"));
        }
        if !table.advance() {
            return whole_file("is empty; its first row must name the columns".to_owned());
        }
        table.columns = table.row.cells.iter().map(|name| name.trim().to_owned()).collect();
        while table.columns.last().is_some_and(String::is_empty) {
            table.columns.pop();
        }
        let mut seen = std::collections::HashSet::new();
        match table
            .columns
            .iter()
            .find(|name| !name.is_empty() && !seen.insert(name.to_lowercase()))
        {
            Some(name) => {
                Err(Problems::at(table.origin(), format!("two columns are called `{name}`")))
            }
            None => Ok(table),
        }
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|it| it.replace([' ', '-'], "_").eq_ignore_ascii_case(name))
    }

    /// The place of each of `names` among the columns.
    pub fn required<const N: usize>(&self, names: [&str; N]) -> Result<[usize; N], Problems> {
        let Some(missing) = names.iter().find(|name| self.column(name).is_none()) else {
            return Ok(names.map(|name| self.column(name).unwrap_or_default()));
        };
        let message = format!("there is no column `{missing}`; it needs {}", names.join(", "));
        Err(Problems::at(self.origin(), message))
    }

    /// Every row as `parse` reads it, of which there must be one; or the rows' problems.
    pub fn parse_rows<T>(
        &mut self,
        mut parse: impl FnMut(&Row) -> Result<T, String>,
    ) -> Result<Vec<T>, Problems> {
        let (mut items, mut problems) = (Vec::new(), Problems::default());
        while let Some(row) = self.next_row().filter(|_| !problems.is_full()) {
            match row.and_then(&mut parse) {
                Ok(item) => items.push(item),
                Err(problem) => problems.add(self.origin(), problem),
            }
        }
        problems.into_result()?;
        let empty = || Problems::at(Origin::File(self.path.clone()), "has a header but no rows");
        if items.is_empty() { Err(empty()) } else { Ok(items) }
    }

    /// The place of the latest row.
    pub fn origin(&self) -> Origin {
        Origin::Line(Arc::clone(&self.path), self.line)
    }

    /// The lines below the latest row's first that have something on them.
    pub fn lines_left(&self) -> usize {
        self.text[self.offset..].lines().skip(1).filter(|line| !line.trim().is_empty()).count()
    }

    pub fn latest_row(&self) -> &Row {
        &self.row
    }

    /// The next row that is not blank, or what is wrong with it.
    pub fn next_row(&mut self) -> Option<Result<&Row, String>> {
        self.advance().then(|| {
            let (cells, columns) = (self.row.cells.len(), self.columns.len());
            if (columns..cells).any(|extra| !self.row.cell(extra).is_empty()) {
                return Err(format!("this row has {cells} cells, and the header only {columns}"));
            }
            // A quote that is never closed takes the rest of the file into one cell.
            let read = &self.text[self.offset..self.rows.position().byte() as usize];
            if self.offset + read.len() == self.text.len()
                && read.matches('"').count() % 2 == 1
                && read.trim_end().contains('\n')
            {
                return Err("a quote in this row is never closed".to_owned());
            }
            Ok(&self.row)
        })
    }

    fn advance(&mut self) -> bool {
        loop {
            let rest = &self.text[self.rows.position().byte() as usize..];
            if !self.rows.read_record(&mut self.row.cells).expect("any text is flexible CSV") {
                return false;
            }
            let start = self.text.len() - rest.trim_start_matches(['\r', '\n']).len();
            self.line +=
                self.text[self.offset..start].bytes().filter(|&byte| byte == b'\n').count();
            self.offset = start;
            if self.row.cells.iter().any(|cell| !cell.trim().is_empty()) {
                return true;
            }
        }
    }
}

/// The rows must be equally long.
pub(crate) fn to_csv(rows: impl Iterator<Item = Vec<String>>) -> String {
    // A spreadsheet would run a cell that starts like a formula.
    let inert = |cell: String| {
        let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r']);
        if is_formula && cell.parse::<f64>().is_err() { format!("'{cell}") } else { cell }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.into_iter().map(inert)).expect("rows are equally long");
    }
    String::from_utf8(writer.into_inner().expect("memory takes any write")).expect("it is all text")
}
