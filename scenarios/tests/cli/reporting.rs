//! `tpusim compare` and `tpusim report`.

use serde_json::Value;

use crate::command::tpusim;

/// Written by the first release. Every later one must open it whole.
const FORMAT_1: &str = include_str!("../records/format-1.json");
const HOSTILE: &str = "<script>|=1+1";

/// The sample with a hostile name, and a copy in which its slowest op takes a millisecond more.
fn base_and_head() -> [String; 2] {
    let base = FORMAT_1.replace("model.py", HOSTILE);
    let mut head: Value = serde_json::from_str(&base).unwrap();
    let slow = |seconds: &mut Value| *seconds = (seconds.as_f64().unwrap() + 1e-3).into();
    slow(&mut head["metrics"]["seconds"]);
    slow(&mut head["programs"][0]["seconds"]);
    let ops = head["programs"][0]["ops"].as_array_mut().unwrap();
    slow(&mut ops.iter_mut().find(|op| op["kind"] == "matmul").unwrap()["seconds"]);
    [base, head.to_string()]
}

fn compare(options: &str) -> crate::command::Output {
    let [base, head] = base_and_head();
    tpusim(&format!("compare a b {options}"), &[("a", &base), ("b", &head)])
}

#[test]
fn format_1_opens_whole() {
    fn contains(whole: &Value, part: &Value) -> bool {
        match (whole, part) {
            (Value::Object(_), Value::Object(part)) => {
                part.iter().all(|(key, value)| contains(&whole[key], value))
            }
            (_, Value::Array(part)) => {
                part.iter().enumerate().all(|(i, it)| contains(&whole[i], it))
            }
            _ => whole == part,
        }
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/records/format-1.json");
    let record = tpusim_reports::Record::read(path.as_ref()).unwrap();
    let [read, stored] = [&record.to_json(), FORMAT_1].map(|it| serde_json::from_str(it).unwrap());
    assert!(contains(&read, &stored));
}

#[test]
fn gates_decide_the_exit_status() {
    for (options, status) in [
        ("", 0),
        ("--fail-above 2%", 1),
        ("--fail-above 100000%", 0),
        ("--fail-memory-above 0", 0),
        ("--fail-above 2% --fail-time-above 100000%", 0),
        ("--fail-above 2% --each-program", 1),
        ("--fail-above 2% --program jit_step", 1),
        ("--fail-above 100000% --program jit_step", 0),
        ("--fail-above 100000% --program misspelt", 1),
    ] {
        assert_eq!(compare(options).status, status, "{options}");
    }
    compare("--fail-above 2").assert_refused("a percentage, such as 2%");
    compare("--each-program").assert_refused("need a limit");
}

#[test]
fn code_is_not_blamed_for_other_hardware_or_another_release() {
    let [base, head] = base_and_head();
    for (from, to, cause) in [
        ("\"v5e-4\"", "\"v6e-4\"", "hardware"),
        ("\"overrides\":{}", "\"overrides\":{\"flops\":\"1T\"}", "calibration"),
        ("\"version\":\"", "\"version\":\"9", "tpusim version"),
    ] {
        let files = [("a", &*base), ("b", &head.replace(from, to))];
        let output = tpusim("compare a b --fail-above 2% --json", &files);
        output.assert_refused(cause);
        assert_eq!(output.json()[0]["findings"], Value::Array(Vec::new()));
    }
}

#[test]
fn names_stay_text_in_every_format() {
    for (format, escaped) in [
        ("text", HOSTILE),
        ("json", HOSTILE),
        ("markdown", r"\<script\>\|=1+1"),
        ("html", "&#60;script&#62;|=1+1"),
        ("junit", "&#60;script&#62;|=1+1"),
    ] {
        let text = compare(&format!("--fail-above 2% --format {format}")).stdout;
        assert!(text.contains(escaped), "{format}: {text}");
        assert!(escaped == HOSTILE || !text.contains(HOSTILE), "{format}: {text}");
    }
}

#[test]
fn a_bad_record_is_called_what_it_is() {
    let newer = FORMAT_1.replace("\"format\": 1", "\"format\": 2");
    for (contents, cause) in [
        (&FORMAT_1[..FORMAT_1.len() / 2], "b is truncated"),
        ("{\"traceEvents\": []}", "b is not a tpusim run record"),
        (&newer, "b is a newer run record"),
    ] {
        let files = [("a", FORMAT_1), ("b", contents)];
        tpusim("compare a b", &files).assert_refused(cause);
        tpusim("report a b", &files).assert_refused(cause);
    }
}

#[test]
fn a_perfetto_trace_accounts_for_the_whole_call() {
    let record: tpusim_reports::Record = serde_json::from_str(FORMAT_1).unwrap();
    let seconds = record.programs[0].seconds;
    let trace = tpusim_reports::perfetto_trace(&[("run".to_owned(), record)]);
    let trace: Value = serde_json::from_str(&trace).unwrap();
    let slices = trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X");
    let ends = slices.map(|it| it["ts"].as_f64().unwrap() + it["dur"].as_f64().unwrap());
    assert!((ends.fold(0.0, f64::max) / 1e6 / seconds - 1.0).abs() < 1e-6);
}

#[test]
fn a_report_never_replaces_a_record() {
    let files = [("a.json", FORMAT_1), ("b.json", FORMAT_1)];
    tpusim("report a.json -o ./a.json", &files).assert_refused("would overwrite");
    tpusim("report a.json -o b.json", &files).assert_refused("this is a run record");
    tpusim("report a.json -o b.pdf", &files).assert_refused("must end in .html");
}
