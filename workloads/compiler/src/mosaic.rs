//! The time and the on-chip memory of Pallas kernels.

mod constants;
mod limits;
mod walk;

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_core::{Action, Bytes, ChipSpec, Plan, Step, Work};
use tpusim_ir::mosaic::Mosaic;
use tpusim_ir::{BinaryOp, Module, OpId, OpKind, TensorType};

pub use self::limits::refuse_kernels;
use self::walk::Steering;
use crate::Compiled;
use crate::layout::{LANES, SUBLANES};
use crate::price::{Load, dot_shape, element_ops, product};

/// The kind of op. Its traffic to HBM is what its blocks and copies move, not its whole operands.
pub(crate) const KIND: &str = "pallas kernel";

/// A core has this many, and reductions along rows use them all.
const CROSS_LANE_UNITS: f64 = 2.0;

/// What a kernel's steps come to.
#[derive(Clone)]
pub(crate) struct Pallas {
    pub work: Work,
    pub flops: f64,
    /// Its steps depend on values that are not known.
    pub is_guessed: bool,
}

/// Prices a module's kernels, each distinct one once.
#[derive(Default)]
pub(crate) struct Kernels {
    constants: Option<constants::Constants>,
    priced: FxHashMap<(usize, Steering), Pallas>,
}

impl Kernels {
    /// `None` if the op is no Pallas kernel.
    pub fn price(&mut self, module: &Module, op: OpId, chip: &ChipSpec) -> Option<&Pallas> {
        let kernel = module.mosaics.get(&op)?;
        let constants = self.constants.get_or_insert_with(|| constants::Constants::new(module));
        let steering = module[op].operands[..kernel.steering_operands()].iter();
        let steering = steering.map(|&value| constants.integers(module, value)).collect_vec();
        let priced = self.priced.entry((Arc::as_ptr(kernel).addr(), steering));
        Some(priced.or_insert_with_key(|key| work_of(kernel, &key.1, chip)))
    }
}

impl Compiled {
    /// The plan, with each of these kernels timed for the values that steered it in a launch.
    pub fn plan_for(
        &self,
        module: &Module,
        chip: &ChipSpec,
        steering: &BTreeMap<OpId, Vec<Vec<i64>>>,
    ) -> Plan {
        fn visit(steps: &mut [Step], each: &dyn Fn(usize, &mut Work)) {
            for step in steps {
                match &mut step.action {
                    Action::Compute(work) => each(step.tag.0 as usize, work),
                    Action::Loop { body, .. } => visit(body, each),
                    Action::Branch { arms, .. } => arms.iter_mut().for_each(|arm| visit(arm, each)),
                    Action::Start(..) | Action::StartWindowed(..) | Action::Wait(_) => {}
                }
            }
        }
        let mut plan = self.plan.clone();
        visit(&mut plan.steps, &|tag, work| {
            let op = self.ops[tag].op.filter(|_| self.ops[tag].kind == KIND);
            if let Some((kernel, values)) =
                op.and_then(|op| module.mosaics.get(&op).zip(steering.get(&op)))
            {
                let values = values.iter().cloned().map(Some).collect();
                *work = Work { kernels: work.kernels, ..work_of(kernel, &values, chip).work };
            }
        });
        plan
    }
}

fn work_of(kernel: &Mosaic, steering: &Steering, chip: &ChipSpec) -> Pallas {
    let loads = kernel.computations.iter().map(|module| load_of(module, chip)).collect_vec();
    let walked = walk::walk(kernel, steering, &loads, chip);
    let Load { mxu_flops, flops, hbm_bytes, .. } = walked.load;
    let mut work = Work { mxu_flops, hbm_bytes: Bytes(hbm_bytes as u64), ..Work::default() };
    work.stall_seconds = (walked.seconds - work.seconds(chip)).max(0.0);
    Pallas { work, flops, is_guessed: walked.is_guessed }
}

/// One stretch of vector arithmetic.
fn load_of(module: &Module, chip: &ChipSpec) -> Load {
    let (mut work, mut flops) = (Work::default(), 0.0);
    let definitions = module.definitions();
    let is_constant =
        |value| definitions[value].is_some_and(|op| matches!(module[op].kind, OpKind::Constant(_)));
    for op in module[module.main].ops.iter().map(|&op| &module[op]) {
        let (Some(&operand), &[result]) = (op.operands.first(), &op.results[..]) else { continue };
        let (input, output) = (&module[operand], &module[result]);
        let last = |ty: &TensorType| ty.dims.last().copied().unwrap_or(1);
        let rows = |ty: &TensorType| lanes(ty) / last(ty).max(1).div_ceil(LANES) as f64;
        match &op.kind {
            // A power of a constant is `exp2`, which the hardware has.
            OpKind::Binary(BinaryOp::Power) if is_constant(operand) => {
                work.transcendentals += lanes(output);
            }
            kind if kind.is_elementwise() => {
                let (each, transcendentals) = element_ops(kind, input.dtype);
                work.vpu_ops += each * lanes(output);
                work.transcendentals += transcendentals * lanes(output);
            }
            OpKind::DotGeneral(dot) => {
                let rhs = &module[op.operands[1]];
                let shape = dot_shape(dot, input, rhs);
                let matmul = product(shape, [input.dtype, rhs.dtype], dot.precision);
                work.mxu_flops += matmul.mxu_flops(chip);
                flops += matmul.flops();
            }
            OpKind::Reduce { dimensions } => {
                work.vpu_ops += lanes(input);
                if dimensions.contains(&(input.rank().max(1) - 1)) {
                    work.shuffles += rows(input) / CROSS_LANE_UNITS;
                }
            }
            OpKind::Transpose { .. } | OpKind::Gather(_) => work.shuffles += lanes(output),
            OpKind::Composite(_) => work.transcendentals += lanes(output),
            _ => {}
        }
    }
    Load::of(&work, flops, chip)
}

/// The elements of the registers that hold a vector. A scalar takes none.
fn lanes(ty: &TensorType) -> f64 {
    let padded =
        ty.dims.iter().rev().zip([LANES, SUBLANES].into_iter().chain(std::iter::repeat(1)));
    padded.map(|(extent, tile)| extent.next_multiple_of(tile) as f64).product::<f64>()
}
