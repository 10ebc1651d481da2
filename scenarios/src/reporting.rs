//! The commands that read run records: `compare` and `report`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use tpusim_core::Hardware;
use tpusim_reports::compare::{Comparison, Gates, Scope};
use tpusim_reports::{Record, perfetto_trace, report, xspace};

use crate::{Origin, Problems, is_same_file, write_file};

#[derive(Args)]
pub struct Compare {
    /// The record of the run before the change
    base: PathBuf,
    /// The record of the run after it
    head: PathBuf,
    /// Fails if time or peak HBM rises by more than this, such as 2%
    #[arg(long, value_name = "PERCENT", value_parser = rise)]
    fail_above: Option<f64>,
    /// The same for time alone
    #[arg(long, value_name = "PERCENT", value_parser = rise)]
    fail_time_above: Option<f64>,
    /// The same for peak HBM alone
    #[arg(long, value_name = "PERCENT", value_parser = rise)]
    fail_memory_above: Option<f64>,
    /// Applies the gates to one call of each program instead of the whole run
    #[arg(long)]
    each_program: bool,
    /// Applies the gates to one call of this program; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "each_program")]
    program: Vec<String>,
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Text,
    Markdown,
    Html,
    Junit,
    Json,
}

/// A comparison as it is printed, and whether its gates passed.
pub struct Compared {
    pub text: String,
    pub verdict: Result<bool, Problems>,
}

#[derive(Args)]
pub struct Report {
    /// Run records, oldest first: the report is of the last, with trends over all
    #[arg(required = true)]
    records: Vec<PathBuf>,
    /// A file ending in .html, .md, .txt, .json (Perfetto) or .xplane.pb (XProf) [default: text on stdout]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Compare {
    pub fn run(self) -> Result<Compared, Problems> {
        let (time, memory) =
            (self.fail_time_above.or(self.fail_above), self.fail_memory_above.or(self.fail_above));
        let is_gated = time.or(memory).is_some();
        let scope = match (self.each_program, self.program) {
            (true, _) => Scope::EachProgram,
            (false, names) if names.is_empty() => Scope::Overall,
            (false, names) => Scope::Programs(names),
        };
        if !is_gated && !matches!(scope, Scope::Overall) {
            return Err(Problems::new("gates on programs need a limit, such as --fail-above 2%"));
        }
        let (base, head) = std::thread::scope(|threads| {
            let base = threads.spawn(|| read(&self.base));
            let head = read(&self.head);
            (base.join().expect("reading does not panic"), head)
        });
        let (base, head) = (base?, head?);
        let comparison = Comparison::new(&base, &head, &Gates { time, memory, scope });
        let text = match if self.json { Format::Json } else { self.format } {
            Format::Text => comparison.document().to_text(),
            Format::Markdown => comparison.document().to_markdown(),
            Format::Html => comparison.document().to_html(),
            Format::Junit => comparison.to_junit(),
            Format::Json => comparison.to_json(),
        };
        let verdict = match comparison.incomparable.join("; ") {
            differences if is_gated && !differences.is_empty() => Err(Problems::new(format!(
                "no gate can be applied: {differences}. Record the base again, as the head was"
            ))),
            _ => Ok(comparison.passed()),
        };
        // The process ends next, and freeing large records takes a tenth of its time.
        std::mem::forget((base, head));
        Ok(Compared { text, verdict })
    }
}

impl Report {
    /// Returns what is to be printed.
    pub fn run(self) -> Result<String, Problems> {
        let named = |path: &PathBuf| Ok((path.display().to_string(), read(path)?));
        let records = self.records.iter().map(named).collect::<Result<Vec<_>, Problems>>()?;
        let document = || report(&records).expect("a record is required");
        let Some(path) = &self.output else { return Ok(document().to_text()) };
        let refuse = |cause: String| Problems::at(Origin::File(path.as_path().into()), cause);
        if self.records.iter().any(|input| is_same_file(input, path)) {
            return Err(refuse("this would overwrite a record that is being read".to_owned()));
        }
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let contents = match extension.as_str() {
            "html" | "htm" => document().to_html().into_bytes(),
            "md" | "markdown" => document().to_markdown().into_bytes(),
            "txt" => document().to_text().into_bytes(),
            // `-o *.json` or a forgotten name must not cost a record.
            "json" if Record::read(path).is_ok() => {
                return Err(refuse("this is a run record; a trace would replace it".to_owned()));
            }
            "json" => perfetto_trace(&records).into_bytes(),
            "pb" => {
                let (_, record) = &records[records.len() - 1];
                let hardware: Hardware = record.hardware.slice.parse().map_err(Problems::new)?;
                xspace(record, &hardware.chip().device_kind, 0)
            }
            _ => {
                let known = ".html, .md, .txt, .json (Perfetto) or .xplane.pb (XProf)";
                return Err(refuse(format!("the name must end in {known}")));
            }
        };
        write_file(path, &contents).map(|()| String::new())
    }
}

fn read(path: &Path) -> Result<Record, Problems> {
    Record::read(path).map_err(Problems::new)
}

/// `2` could mean 2% or 200%, so only 0 goes without the sign.
fn rise(text: &str) -> Result<f64, String> {
    let number = text.trim().strip_suffix('%').or((text == "0").then_some(text));
    let percent = number.and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent.map(|it| it / 100.0).ok_or_else(|| "expected a percentage, such as 2% or 0.5%".into())
}
