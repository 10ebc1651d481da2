//! The plain solver, which starts afresh at every event, and the tests that hold the fast one to it.

use proptest::collection::vec;
use proptest::prelude::*;

use super::solver::{Problem, solve};

fn solve_plainly(problem: &Problem) -> Vec<f64> {
    let mut left: Vec<_> = problem.flows.iter().map(|flow| flow.bytes).collect();
    let mut ends: Vec<_> = problem.flows.iter().map(|flow| flow.start).collect();
    let mut now = 0.0;
    while left.iter().any(|&bytes| bytes > 0.0) {
        let is_running = |flow: &usize| left[*flow] > 0.0 && problem.flows[*flow].start <= now;
        let rates = fair_rates(problem, (0..left.len()).filter(is_running).collect());
        let starts = problem.flows.iter().map(|flow| flow.start).filter(|&start| start > now);
        let finishes = rates.iter().map(|&(flow, rate)| now + left[flow] / rate);
        let next = starts.chain(finishes).fold(f64::INFINITY, f64::min);
        for (flow, rate) in rates {
            let is_done = now + left[flow] / rate <= next;
            left[flow] = if is_done { 0.0 } else { left[flow] - rate * (next - now) };
            ends[flow] = next;
        }
        now = next;
    }
    ends
}

/// Fills the link with the smallest fair share, again and again.
fn fair_rates(problem: &Problem, mut rising: Vec<usize>) -> Vec<(usize, f64)> {
    let links_of = |flow: usize| &problem.links[problem.flows[flow].links.clone()];
    let (mut spare, mut rates) = (problem.capacities.clone(), Vec::new());
    while !rising.is_empty() {
        let used: Vec<_> = rising.iter().flat_map(|&flow| links_of(flow)).collect();
        let share =
            |link: u32| spare[link as usize] / used.iter().filter(|l| ***l == link).count() as f64;
        let (rate, full) =
            used.iter().map(|&&l| (share(l), l)).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        for flow in rising.extract_if(.., |flow| links_of(*flow).contains(&full)) {
            links_of(flow).iter().for_each(|&link| spare[link as usize] -= rate);
            rates.push((flow, rate));
        }
    }
    rates
}

fn problem(capacities: Vec<f64>, flows: Vec<(f64, f64, Vec<u32>)>) -> Problem {
    let mut problem = Problem { capacities, ..Problem::default() };
    for (start, bytes, links) in flows {
        problem.links.extend(links);
        problem.end_flow(start, bytes);
    }
    problem
}

#[test]
fn a_long_flow_and_two_short_ones() {
    // Link 0 gives flows 0 and 1 a half each, which leaves flow 2 a rate of 2.5 on link 1. Flow 1
    // ends at 2. Then flow 0 has 1 byte left at rate 1, and flow 2 has 5 left: 2 of them at rate
    // 2 until time 3, and 3 at rate 3.
    let flows = vec![(0.0, 2.0, vec![0, 1]), (0.0, 1.0, vec![0]), (0.0, 10.0, vec![1])];
    assert_eq!(solve(&problem(vec![1.0, 3.0], flows)), [3.0, 2.0, 4.0]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Small whole numbers make ties, which are where an incremental solver goes wrong.
    #[test]
    fn the_incremental_solver_agrees_with_the_plain_one(
        capacities in vec((1..4).prop_map(f64::from), 12),
        flows in vec(((0..6).prop_map(f64::from), (0..9).prop_map(f64::from), vec(0..12u32, 1..5)), 1..40),
    ) {
        let problem = problem(capacities, flows);
        for (fast, plain) in solve(&problem).into_iter().zip(solve_plainly(&problem)) {
            prop_assert!((fast - plain).abs() <= 1e-7 * plain, "{fast} and {plain}");
        }
    }
}
