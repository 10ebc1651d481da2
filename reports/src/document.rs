//! What a report says, apart from its format, and that as plain text and as Markdown.
//!
//! Names in it come from users' programs and files, so every format treats all of it as text.

use std::fmt::Write;

use crate::figures::Figure;
use crate::text::{printable, table};

/// A headline and sections.
pub struct Document {
    pub(crate) title: String,
    pub(crate) sections: Vec<Section>,
}

pub(crate) struct Section {
    pub heading: String,
    pub blocks: Vec<Block>,
}

pub(crate) enum Block {
    Note(String),
    Table(Table),
    /// Only HTML shows it.
    Figure(Figure),
}

pub(crate) struct Table {
    /// `<` or `>` for each column.
    pub alignment: &'static str,
    /// Empty for a table without one.
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

pub(crate) struct Cell {
    pub text: String,
    /// The number to sort by.
    pub key: Option<f64>,
}

impl<T: ToString> From<T> for Cell {
    fn from(text: T) -> Self {
        Self { text: text.to_string(), key: None }
    }
}

impl Cell {
    pub fn of(amount: f64, print: impl FnOnce(f64) -> String) -> Self {
        Self { text: print(amount), key: Some(amount) }
    }
}

/// One row of a [`Table`], from cells and anything that prints.
macro_rules! cells {
    ($($cell:expr),* $(,)?) => { vec![$($crate::document::Cell::from($cell)),*] };
}
pub(crate) use cells;

impl Block {
    /// Nothing if there are no rows.
    pub fn table(
        alignment: &'static str,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> Option<Self> {
        let (header, rows) =
            (header.iter().map(ToString::to_string).collect(), Vec::from_iter(rows));
        (!rows.is_empty()).then_some(Self::Table(Table { alignment, header, rows }))
    }

    /// The first `shown` lines, and how many more there are.
    pub fn list(lines: &[String], shown: usize) -> Option<Self> {
        let more = (lines.len() > shown).then(|| format!("and {} more", lines.len() - shown));
        Self::table(
            "<",
            &[],
            lines.iter().take(shown).cloned().chain(more).map(|line| cells![line]),
        )
    }
}

impl Document {
    pub(crate) fn new(title: String) -> Self {
        Self { title, sections: Vec::new() }
    }

    /// Adds a section, unless it would be empty.
    pub(crate) fn add(&mut self, heading: &str, blocks: impl IntoIterator<Item = Option<Block>>) {
        let blocks: Vec<_> = blocks.into_iter().flatten().collect();
        self.sections
            .extend((!blocks.is_empty()).then(|| Section { heading: heading.to_owned(), blocks }));
    }

    fn written_sections(&self) -> impl Iterator<Item = &Section> {
        let has_words = |section: &&Section| !matches!(section.blocks[0], Block::Figure(_));
        self.sections.iter().filter(has_words)
    }

    pub fn to_text(&self) -> String {
        let mut text = printable(&self.title) + "\n";
        for Section { heading, blocks } in self.written_sections() {
            text += &format!("\n{}\n", printable(heading));
            for block in blocks {
                text += &match block {
                    Block::Note(note) => format!("  {}\n", printable(note)),
                    Block::Table(Table { alignment, header, rows }) => {
                        let rows = rows
                            .iter()
                            .map(|row| row.iter().map(|cell| cell.text.clone()).collect());
                        let header = (!header.is_empty()).then(|| header.clone());
                        table(alignment, &header.into_iter().chain(rows).collect::<Vec<_>>())
                    }
                    Block::Figure(_) => continue,
                };
            }
        }
        text
    }

    /// It is cut short where needed to fit a pull request's comment.
    pub fn to_markdown(&self) -> String {
        const MAX_BYTES: usize = 60_000;
        let mut text = format!("### {}\n", markdown(&self.title));
        for Section { heading, blocks } in self.written_sections() {
            text += &format!("\n#### {}\n", markdown(heading));
            for block in blocks {
                match block {
                    Block::Note(note) => text += &format!("\n{}\n", markdown(note)),
                    Block::Table(table) => {
                        table.write_markdown(&mut text).expect("a string can be written")
                    }
                    Block::Figure(_) => {}
                }
            }
        }
        if text.len() > MAX_BYTES {
            text.truncate(text[..text.floor_char_boundary(MAX_BYTES)].rfind('\n').unwrap_or(0));
            text += "\n\nThe rest is left out.\n";
        }
        text
    }
}

impl Table {
    fn write_markdown(&self, text: &mut String) -> std::fmt::Result {
        writeln!(text)?;
        if self.alignment.len() == 1 {
            return self
                .rows
                .iter()
                .try_for_each(|row| writeln!(text, "- {}", markdown(&row[0].text)));
        }
        let columns = 0..self.alignment.len();
        let line = |cell: &dyn Fn(usize) -> String| {
            columns.clone().map(|it| cell(it) + " | ").collect::<String>()
        };
        writeln!(
            text,
            "| {}",
            line(&|it| self.header.get(it).map_or(String::new(), |name| markdown(name)))
        )?;
        writeln!(
            text,
            "| {}",
            line(&|it| if self.is_numeric(it) { "--:" } else { "---" }.to_owned())
        )?;
        let row = |row: &Vec<Cell>| {
            line(&|it| row.get(it).map_or(String::new(), |cell| markdown(&cell.text)))
        };
        self.rows.iter().try_for_each(|cells| writeln!(text, "| {}", row(cells)))
    }

    pub fn is_numeric(&self, column: usize) -> bool {
        self.alignment.as_bytes().get(column) == Some(&b'>')
    }
}

fn markdown(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (position, character) in printable(text).chars().enumerate() {
        match character {
            '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '#' | '~' | '&' | '$' => {
                escaped.push('\\')
            }
            '-' | '+' | '=' if position == 0 => escaped.push('\\'),
            _ => {}
        }
        escaped.push(character);
        if character == '@' {
            // A backslash does not stop a mention; an empty comment does.
            escaped += "<!---->";
        }
    }
    escaped
}
