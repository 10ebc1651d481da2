//! `tpusim run` and `tpusim describe`.

use crate::command::tpusim;

const ALL_REDUCE: &str = "run $CRATE/examples/all-reduce.toml";
const FLOWS: &str = "run $CRATE/examples/flows.toml --json --set benchmark.flows=f.csv";

#[test]
fn every_example_runs() {
    assert_eq!(tpusim("", &[]).status, 0);
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "toml") {
            let (text, name) = (std::fs::read_to_string(&path).unwrap(), path.file_name().unwrap());
            let tables = [("[sweep]", "sweep"), ("[search]", "plan")];
            let command = tables.iter().find(|it| text.contains(it.0)).map_or("run", |it| it.1);
            let output = tpusim(&format!("{command} $CRATE/examples/{}", name.display()), &[]);
            assert_eq!(output.status, 0, "{}", output.stderr);
        }
    }
}

#[test]
fn all_problems_come_at_once_with_their_lines() {
    let scenario = "[hardware]\nslice = 'v5e-8'\nlink_bandwith = 1\nhop_latency = '1 GB'\n\
        [benchmark]\nop = 'all_reduce'\ngroup = '3x1'\n[[faults]]\nkind = 'chip_down'\nchip = 8\n[falts]";
    let expected = "\
error: s.toml:3: unknown key `hardware.link_bandwith`; did you mean `link_bandwidth`?
error: s.toml:4: `hardware.hop_latency`: `1 GB` is not a time, such as `1us`, `30 s` or `2h`
error: s.toml:5: `benchmark.bytes` is missing; for example, bytes = \"64 MiB\"
error: s.toml:7: `benchmark.group`: a group of 3x1x1 chips does not tile the 2x4 slice
error: s.toml:8: there is no chip 8: v5e-8 has 0 to 7
error: s.toml:11: unknown key `falts`; did you mean `faults`?
";
    let output = tpusim("run s.toml", &[("s.toml", scenario)]);
    assert_eq!((output.status, output.stderr.as_str(), output.stdout.as_str()), (2, expected, ""));
}

#[test]
fn bad_options_are_refused_with_their_cause() {
    for (options, cause) in [
        ("--slice v5e-12", "did you mean `v5e-8` or `v5e-16`?"),
        ("--set hardware.slices=4096", "262144 chips"),
        ("--set bytes=4", "did you mean `benchmark.bytes`?"),
        ("--set hardware", "is not KEY=VALUE"),
        ("--fault kind=link_down,link=0-2", "no link joins chips 0 and 2"),
        (
            "--slice v5e-4 --fault kind=link_down,link=0-1 --fault kind=link_down,link=2-3",
            "cut in two",
        ),
    ] {
        tpusim(&format!("{ALL_REDUCE} {options}"), &[]).assert_refused(cause);
    }
    let scenario = include_str!("../../examples/all-reduce.toml");
    tpusim("run s.toml --record ./s.toml", &[("s.toml", scenario)]).assert_refused("overwrite");
}

#[test]
fn a_stride_makes_groups_share_links() {
    let seconds = |stride: &str| {
        let options = format!(
            "--json --slice v6e-8 --set benchmark.group=1x2 --set benchmark.stride={stride}"
        );
        tpusim(&format!("{ALL_REDUCE} {options}"), &[]).json()[0]["metrics"]["seconds"]
            .as_f64()
            .unwrap()
    };
    assert!((1.8..2.0).contains(&(seconds("1x2") / seconds("1x1"))));
}

#[test]
fn flows_read_the_same_however_the_file_was_saved() {
    let finishes = |csv| tpusim(FLOWS, &[("f.csv", csv)]).json()[0]["flow_finish_seconds"].clone();
    let clean = finishes("source,destination,bytes\n0,1,45000000\n3,3,7\n");
    assert!((clean[0].as_f64().unwrap() - 0.001_000_9).abs() < 1e-12 && clean[1] == 0.0);
    assert_eq!(
        finishes("\u{feff}Bytes; SOURCE;destination\r\n\r\n45 MB;0;1\r\n;;\r\n7;3;3"),
        clean
    );
    let missing_chip = "source,destination,bytes\r\n\r\n0,1,1\r\n0,8,1\r\n";
    tpusim(FLOWS, &[("f.csv", missing_chip)]).assert_refused("f.csv:4: there is no chip 8");
}

#[test]
fn describe_lists_generations_and_devices() {
    assert!(tpusim("describe", &[]).stdout.contains("TPU v6 lite"));
    let slice = &tpusim("describe V5LITEPOD-16 --json", &[]).json()[0];
    assert_eq!((&slice["hardware"]["hosts"], &slice["devices"][2]["id"]), (&4.into(), &4.into()));
}
