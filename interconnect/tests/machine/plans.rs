//! Steps, overlap, and loops against the same steps written out.

use proptest::prelude::*;
use tpusim_core::CollectiveKind::AllGather;
use tpusim_core::{Action, Count, Parameter, SimTime, Slot};

use super::*;

fn step(action: Action) -> Step {
    Step { tag: Tag(1), action }
}

fn gather(slot: u32, bytes: u64, axis: usize) -> Step {
    step(Action::Start(Slot(slot), collective(AllGather, bytes, &[4, 2], &[axis])))
}

#[test]
fn compute_hides_a_part_of_a_transfer() {
    let steps = [gather(0, 1 << 24, 0), compute(0, 1 << 24), step(Action::Wait(Slot(0)))];
    let timing = run(&mut machine("v5e-8"), steps).unwrap();
    assert_eq!(timing.total, timing.tag(Tag(1)).in_flight);
    assert_eq!(timing.overlapped, timing.compute);
    assert_eq!(timing.exposed, timing.total - timing.compute);
    assert_eq!((timing.tag(Tag(1)).time, timing.tag(Tag(1)).count), (timing.exposed, 1));
}

#[test]
fn parameters_choose_trips_and_arms_and_a_trillion_trips_are_quick() {
    let arms = vec![vec![], vec![gather(0, 1 << 20, 0), compute(0, 1 << 20)]];
    let body = vec![step(Action::Branch { selector: Parameter(1), arms })];
    let plan = Plan { steps: vec![step(Action::Loop { trips: Count::Bound(Parameter(0)), body })] };
    let run = |parameters: &[u64]| machine("v5e-8").run(&plan, &Placement::first(8), parameters);
    assert_eq!(run(&[1 << 40, 0]).unwrap().total, SimTime::ZERO);
    let long = run(&[1 << 40, 7]).unwrap();
    assert_eq!(long.total, run(&[1, 1]).unwrap().total * (1 << 40));
    assert_eq!(long.tag(Tag(0)).count, 1 << 40);
    assert!(run(&[1]).unwrap_err().to_string().contains("parameter 1"));
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let simple = prop_oneof![
        (10..26).prop_map(|power| compute(0, 1u64 << power)),
        (0..3u32, 10..24, 0..2usize).prop_map(|(slot, power, axis)| gather(
            slot,
            1u64 << power,
            axis
        )),
        (0..3u32).prop_map(|slot| step(Action::Wait(Slot(slot)))),
    ];
    let nested = simple.prop_recursive(2, 16, 5, |inner| {
        let repeat = |(trips, body)| step(Action::Loop { trips: Count::Fixed(trips), body });
        (0..40u64, prop::collection::vec(inner, 1..5)).prop_map(repeat)
    });
    prop::collection::vec(nested, 1..5)
}

fn unrolled(steps: &[Step]) -> Vec<Step> {
    let unroll = |step: &Step| match &step.action {
        Action::Loop { trips: Count::Fixed(trips), body } => {
            vec![unrolled(body); *trips as usize].concat()
        }
        _ => vec![step.clone()],
    };
    steps.iter().flat_map(unroll).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn loops_take_as_long_as_their_steps_written_out(steps in steps(), onset in 0..3000) {
        let [looped, flat] = [steps.clone(), unrolled(&steps)].map(|steps| {
            let mut machine = machine("v5e-8");
            machine.inject(format!("kind=chip_slow,chip=0,factor=3,at={onset}us").parse().unwrap()).unwrap();
            run(&mut machine, steps).unwrap()
        });
        prop_assert_eq!(looped.total, looped.compute + looped.exposed);
        prop_assert_eq!(looped.tag(Tag(0)).count, flat.tag(Tag(0)).count);
        prop_assert_eq!(looped.tag(Tag(1)).count, flat.tag(Tag(1)).count);
        let difference = (looped.total.seconds() - flat.total.seconds()).abs();
        prop_assert!(difference <= 1e-3 * flat.total.seconds(), "{} and {}", looped.total, flat.total);
    }
}
