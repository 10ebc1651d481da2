//! `tpusim sweep`.

use crate::command::tpusim;

#[test]
fn collectives_are_close_to_their_measurements() {
    let lines = tpusim("sweep $CRATE/measurements/collectives.csv --json", &[]).json();
    let error =
        |line: &serde_json::Value| line["relative_error"]["seconds"].as_f64().unwrap().abs();
    let mut errors: Vec<_> = lines.iter().map(error).collect();
    errors.sort_by(f64::total_cmp);
    assert!(
        errors[errors.len() / 2] <= 0.06 && errors[errors.len() * 9 / 10] <= 0.20,
        "{errors:?}"
    );
}

#[test]
fn rows_keep_their_order_and_a_bad_one_loses_no_other() {
    let row =
        |id: usize| format!("{id},{},{}\n", if id == 300 { "v5e-3" } else { "v5e-8" }, id << 20);
    let csv = (0..1000)
        .map(row)
        .fold("id,hardware.slice,benchmark.bytes\n".to_owned(), |all, row| all + &row);
    let output = tpusim("sweep rows.csv --json --set benchmark.op=permute", &[("rows.csv", &csv)]);
    output.assert_refused("1 of 1000 scenarios failed");
    let mut lines = output.json();
    assert!(
        lines.iter().map(|line| line["id"].as_str().unwrap().parse::<u32>().unwrap()).eq(0..1000)
    );
    assert!(
        lines.remove(300)["error"].as_str().unwrap().starts_with("rows.csv:302: `hardware.slice`")
    );
    assert!(lines.iter().map(|line| line["metrics"]["seconds"].as_f64().unwrap()).is_sorted());
}

#[test]
fn a_rows_fault_does_not_reach_the_next_row() {
    let rows = "v5e-8,permute,1,,\nv5e-8,permute,1,chip_down,3\n".repeat(20);
    let csv =
        "hardware.slice,benchmark.op,benchmark.bytes,faults.kind,faults.chip\n".to_owned() + &rows;
    let lines = tpusim("sweep rows.csv --json", &[("rows.csv", &csv)]).json();
    assert!(lines.iter().map(|line| line.get("error").is_some()).eq([false, true].repeat(20)));
}

#[test]
fn broken_tables_are_refused() {
    for (csv, cause) in [
        ("hardware.slice,Hardware.Slice\n", "two columns"),
        ("hardware.slice\nv5e-8,1\n", "rows.csv:2: this row has 2 cells"),
        ("id,hardware.slice\n\"a,v5e-8\nb,v5e-8\n", "rows.csv:2: a quote"),
    ] {
        tpusim("sweep rows.csv", &[("rows.csv", csv)]).assert_refused(cause);
    }
}

#[test]
fn a_spreadsheets_file_gives_the_clean_ones_result_or_says_what_is_unclear() {
    let sweep = |csv: &str| {
        tpusim("sweep rows.csv --json --set benchmark.op=permute", &[("rows.csv", csv)])
    };
    let clean =
        sweep("id,hardware.slice,benchmark.bytes,measured.seconds\n\"1,5\",v5e-8,1.5 MB,0.125\n");
    let saved = "\u{feff}sep=;\r\nRuns of v1.2, in May;;\r\n;;\r\nid;Hardware.Slice;benchmark.bytes;measured.seconds\r\n";
    assert_eq!(sweep(&format!("{saved}1,5;V5E-8;1,5 MB;0,125\r\n;;\r\n")).json(), clean.json());
    sweep(&format!("{saved}a;v5e-8;1,500;1\r\n"))
        .assert_refused("rows.csv:5: `benchmark.bytes`: `1,500` is not clear");
}
