//! The scenarios that XLA's own domain passes are held to.

use tpusim_import::hlo::DomainKind::{OpName, Sharding};
use tpusim_import::hlo::{DomainKind, HloModule, Instruction};

/// Short forms: `@1` is on device 1, `@(1,0)` a tuple on devices 1 and 0, `[0>1]` a fence from
/// device 0 to device 1, `#x` an op name, `F` an array and `T` a pair of them.
fn module(text: &str) -> HloModule<'static> {
    let one = |device: &str| format!("{{maximal device={device}}}");
    let sharding = |short: &str| match short.strip_prefix('(') {
        Some(list) => format!(
            "{{{}}}",
            list.trim_end_matches(')').split(',').map(one).collect::<Vec<_>>().join(", ")
        ),
        None => one(short),
    };
    let word = |word: &str| {
        if let Some(short) = word.strip_prefix('@') {
            format!(", sharding={}", sharding(short))
        } else if let Some(name) = word.strip_prefix('#') {
            format!(", metadata={{op_name={name:?}}}")
        } else if let Some((exit, entry)) =
            word.strip_prefix('[').and_then(|it| it.strip_suffix(']')?.split_once('>'))
        {
            format!(
                ", domain={{kind=\"sharding\", entry={}, exit={}}}",
                sharding(entry),
                sharding(exit)
            )
        } else {
            word.replace('T', "(F,F)").replace('F', "f32[4]")
        }
    };
    let lines =
        text.lines().map(|line| line.split_whitespace().map(word).collect::<Vec<_>>().join(" "));
    let body = lines.collect::<Vec<_>>().join("\n");
    let text = if body.contains("main {") { body } else { format!("main {{\n{body}\n}}") };
    HloModule::parse(format!("HloModule test\n{text}").leak()).unwrap()
}

fn get<'a>(module: &'a HloModule, name: &str) -> &'a Instruction<'a> {
    module.computations[module.entry].find(name).unwrap()
}

fn devices(instruction: &Instruction) -> String {
    let text = instruction.sharding.as_ref().map_or("none".to_owned(), ToString::to_string);
    text.replace("maximal device=", "").replace(['{', '}', ' '], "")
}

/// The edges that have a fence of `kind`, as `producer>user`.
fn fenced(module: &HloModule, kind: DomainKind) -> Vec<String> {
    let all = &module.computations[module.entry].instructions;
    let mut edges = Vec::new();
    for user in all.iter().filter(|it| it.domain.is_none()) {
        for &operand in &user.operands {
            let (mut producer, mut is_fenced) = (&all[operand], false);
            while let Some(domain) = &producer.domain {
                (producer, is_fenced) =
                    (&all[producer.operands[0]], is_fenced || domain.kind == kind);
            }
            edges.extend(is_fenced.then(|| format!("{}>{}", producer.name, user.name)));
        }
    }
    edges
}

#[test]
fn fences_go_where_shardings_change_and_come_out_again() {
    let mut module = module(
        "a = F parameter(0)
         b = F parameter(1)
         c = F add(a,b) @1
         d = F subtract(a,b) @1
         e = F multiply(c,d) @1",
    );
    assert!(module.isolate_domains(Sharding));
    assert_eq!(fenced(&module, Sharding), ["a>c", "b>c", "a>d", "b>d"]);
    assert_eq!(module.computations[0].instructions.len(), 7, "users share a fence");
    assert!(!module.isolate_domains(Sharding));
    module.verify_domains(&[]).unwrap();
    assert!(module.remove_domains(Sharding).unwrap());
    assert_eq!(module.computations[0].instructions.len(), 5);
}

#[test]
fn one_sharding_or_none_needs_no_fence() {
    assert!(!module("a = F parameter(0)\n b = F negate(a)").isolate_domains(Sharding));
    assert!(
        !module("t = token[] after-all() @-1\n r = (F,u32[],token[]) recv(t) @-1")
            .isolate_domains(Sharding)
    );
}

const SEND_AND_RECEIVE: &str = "t = token[] after-all() @0
    send = (F,u32[],token[]) send(a,t) @0
    sent = token[] send-done(send) @0
    recv = (F,u32[],token[]) recv(t) @0
    received = (F,token[]) recv-done(recv) @0";

#[test]
fn transfers_are_fenced_off_from_arithmetic_but_not_from_their_ends() {
    let mut module = module(&format!(
        "a = F parameter(0)\n {SEND_AND_RECEIVE}
         b = F get-tuple-element(received), index=0 @0
         c = F add(a,b)"
    ));
    assert!(module.isolate_domains(Sharding));
    assert_eq!(fenced(&module, Sharding), ["a>send", "b>c"]);
}

#[test]
fn removal_fills_in_shardings_even_without_fences() {
    let mut module = module(&format!(
        "a = F parameter(0) @0\n {SEND_AND_RECEIVE}
         b = F get-tuple-element(received), index=0 @0
         c = F add(b,b)"
    ));
    assert!(!module.remove_domains(Sharding).unwrap());
    assert_eq!(devices(get(&module, "c")), "0");
}

#[test]
fn each_kind_is_removed_apart() {
    let mut module = module(
        "a = F parameter(0) #x
         b = F negate(a) @1 #y
         c = F abs(a) @1 #y
         d = F add(b,c) @1 #z",
    );
    assert!(module.isolate_domains(Sharding) && module.isolate_domains(OpName));
    module.verify_domains(&[]).unwrap();
    assert!(module.remove_domains(Sharding).unwrap());
    assert!(fenced(&module, Sharding).is_empty());
    assert_eq!(fenced(&module, OpName), ["a>b", "a>c", "b>d", "c>d"]);
    assert!(module.remove_domains(OpName).unwrap());
    assert_eq!(module.computations[0].instructions.len(), 4);
}

#[test]
fn fences_that_disagree_are_an_error() {
    let module = module("a = F parameter(0)\n b = F domain(a) [0>1]\n c = F domain(b) [2>0]");
    let error = module.verify_domains(&[Sharding]).unwrap_err().to_string();
    assert!(
        error.contains(
            "Metadata mismatch at instruction c : {maximal device=1} vs {maximal device=2}"
        )
    );
    module.verify_domains(&[OpName]).unwrap();
}

#[test]
fn the_branches_of_a_mixed_tuple_take_their_own_devices() {
    let mut module = module(
        "p = T parameter(0) @0
         enter = T domain(p) [0>(1,0)]
         x = F get-tuple-element(enter), index=0
         y = F get-tuple-element(enter), index=1
         cx = F copy(x)
         cy = F copy(y)
         t = T tuple(cx,cy)
         exit = T domain(t) [(1,0)>0]
         out = T copy(exit) @0",
    );
    assert!(module.remove_domains(Sharding).unwrap());
    assert_eq!(
        ["x", "cx", "y", "cy", "t"].map(|name| devices(get(&module, name))),
        ["1", "1", "0", "0", "1,0"]
    );
}

#[test]
fn a_domain_that_is_only_the_root_keeps_its_device() {
    let mut module = module("p = F parameter(0) @0\n root = F domain(p) [0>1]");
    assert!(module.remove_domains(Sharding).unwrap());
    let main = &module.computations[0];
    assert_eq!(devices(&main.instructions[main.root]), "1");
}

#[test]
fn sides_without_a_sharding_print_and_parse() {
    let text = "HloModule m\n\nENTRY e {\n  p = f32[] parameter(0)\n  ROOT d = f32[] domain(p), domain={kind=\"sharding\", entry={}, exit={}}\n}\n";
    assert_eq!(HloModule::parse(text).unwrap().to_string(), text);
}

#[test]
fn a_tuple_that_loses_its_sharding_gets_it_back() {
    let tiled = "{devices=[2]<=[2]}";
    for (sharding, expected) in [
        ("@(1,0)", "1,0"),
        (&format!(",sharding={{{tiled},{tiled}}}"), "devices=[2]<=[2],devices=[2]<=[2]"),
    ] {
        let mut module = module(&format!(
            "a = F parameter(0) @0
             b = F parameter(1) @1
             t = T tuple(b,a) {sharding}
             x = F get-tuple-element(t), index=1 @0"
        ));
        assert!(module.isolate_domains(Sharding));
        module.computations[0]
            .instructions
            .iter_mut()
            .find(|it| it.name == "t")
            .unwrap()
            .sharding = None;
        assert!(module.remove_domains(Sharding).unwrap());
        assert_eq!(devices(get(&module, "t")), expected);
    }
}

#[test]
fn nested_tuples_recover_unless_part_of_one_is_unused() {
    let mut module = module(
        "p = (F,T) parameter(0) @0
         enter = (F,T) domain(p) [0>(1,1,0)]
         whole = (F,T) copy(enter)
         first = F get-tuple-element(whole), index=0
         pair = T get-tuple-element(enter), index=1
         copied = T copy(pair)
         t = (F,T) tuple(first,copied)
         exit = (F,T) domain(t) [(1,1,0)>0]
         out = (F,T) copy(exit) @0",
    );
    module.remove_domains(Sharding).unwrap();
    let found = ["t", "copied", "pair", "first", "whole"].map(|name| devices(get(&module, name)));
    assert_eq!(found, ["1,1,0", "1,0", "1,0", "1", "none"]);
}

#[test]
fn inlining_keeps_the_fences_that_are_needed_and_no_others() {
    for (inside, expected) in [(1, &["a>call.n", "call.n>b"][..]), (0, &[])] {
        let mut module = module(&format!(
            "callee {{
               p = F parameter(0) @{inside}
               n = F negate(p) @{inside}
             }}
             main {{
               a = F parameter(0) @0
               call = F call(a), to_apply=callee @1
               b = F abs(call) @0
             }}"
        ));
        assert!(module.isolate_domains(Sharding));
        module.inline_calls().unwrap();
        module.verify_domains(&[]).unwrap();
        assert_eq!(fenced(&module, Sharding), expected);
    }
}
