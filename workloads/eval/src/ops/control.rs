//! Lowers loops, branches and host transfers.

use tpusim_ir::{BinaryOp, DType, OpKind, TensorType, UnaryOp};

use super::Lowering;
use crate::error::Result;
use crate::fused::Element;
use crate::plan::{Definition, Op, Scope, Slot, Slots, Transfer};

impl Lowering<'_> {
    pub(super) fn repeat(&mut self, op: &tpusim_ir::Op, initial: &[Slot]) -> Result<Slots> {
        let body = &self.module[op.regions[1]];
        // What the body passes on unchanged is an invariant, and is not carried.
        let carried: Vec<usize> = (0..initial.len())
            .filter(|&index| body.results[index] != body.parameters[index])
            .collect();
        let pick = |slots: &[Slot]| carried.iter().map(|&index| slots[index]).collect::<Slots>();
        let types: Vec<_> = pick(initial).iter().map(|&slot| self.graph[slot].clone()).collect();
        let mut values = Slots::from_slice(initial);
        self.open(Scope::Loop);
        carried
            .iter()
            .zip(&types)
            .for_each(|(&index, ty)| values[index] = self.graph.parameter(ty.clone()));
        let holds = self.inline(op.regions[0], &values)?;
        let condition = self.close(&[], &holds);
        self.open(Scope::Loop);
        let next = self.inline(op.regions[1], &values)?;
        let body = self.close(&pick(&values), &pick(&next));
        let outputs = self.graph.pinned(Op::While, &pick(initial), &types, vec![condition, body]);
        carried.iter().zip(outputs).for_each(|(&index, output)| values[index] = output);
        Ok(values)
    }

    pub(super) fn branch(
        &mut self,
        op: &tpusim_ir::Op,
        choice: Slot,
        types: &[TensorType],
    ) -> Result<Slots> {
        let index = self.arm(choice, op.regions.len())?;
        let mut blocks = Vec::new();
        for &region in &op.regions {
            self.open(Scope::Closed);
            let results = self.inline(region, &[])?;
            blocks.push(self.close(&[], &results));
        }
        Ok(self.graph.pinned(Op::Case, &[index], types, blocks))
    }

    /// The number of the arm that is taken, as an `s32`.
    fn arm(&mut self, choice: Slot, arms: usize) -> Result<Slot> {
        let graph = &mut self.graph;
        if graph[choice].dtype == DType::Pred {
            let is_second = graph.unary(UnaryOp::Not, choice)?;
            return graph.convert(is_second, DType::S32);
        }
        if let Definition::Single(Element::Convert, flag) = *graph.definition(choice)
            && graph[flag].dtype == DType::Pred
            && arms > 1
        {
            return graph.convert(choice, DType::S32);
        }
        // As an unsigned number, a negative index is out of range too.
        let (unsigned, last) = (
            graph.convert(choice, DType::U32)?,
            graph.splat(TensorType::scalar(DType::U32), arms as u128 - 1),
        );
        let clamped = graph.binary(BinaryOp::Minimum, unsigned, last)?;
        graph.convert(clamped, DType::S32)
    }

    /// Steps run in the program's order, so tokens need carry nothing.
    pub(super) fn transfer(
        &mut self,
        op: &tpusim_ir::Op,
        operands: &[Slot],
        types: &[TensorType],
    ) -> Slots {
        let stated = op
            .results
            .iter()
            .find_map(|&result| self.module.shardings[result].as_ref()?.mesh.maximal_partition());
        let partition = (!self.manual).then(|| stated.unwrap_or(0) as usize);
        let (data, data_types) = (&operands[..operands.len() - 1], &types[..types.len() - 1]);
        let step = match op.kind {
            OpKind::Send { channel } => Op::Send(Transfer { channel, partition }),
            OpKind::Recv { channel } => Op::Recv(Transfer { channel, partition }),
            _ => unreachable!("only sends and receives are transfers"),
        };
        let mut results = self.graph.pinned(step, data, data_types, Vec::new());
        results.push(self.graph.unknown(TensorType::scalar(DType::Token)));
        results
    }
}
