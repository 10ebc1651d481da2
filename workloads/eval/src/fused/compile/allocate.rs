//! Ends a compilation: drops what is dead, pairs arithmetic up, and gives each register a port.

use smallvec::SmallVec;
use tpusim_ir::DType;

use super::{Compiler, Definition, Register};
use crate::fused::machine::{CHUNK, Instruction};
use crate::fused::{Code, kernels};

impl Compiler {
    /// Places the registers that `stores` and `reduced` need. Ports are numbered sources first,
    /// then stores, constants and temporaries.
    pub(in crate::fused) fn finish(
        mut self,
        stores: &[(Register, DType)],
        reduced: Option<Register>,
        scalar: bool,
    ) -> Code {
        let stored = self.distinct_results(stores);
        if !scalar {
            self.pair_up(stored.iter().copied().chain(reduced));
        }
        let last_use = self.last_uses(stored.iter().copied().chain(reduced));
        let mut ports = vec![u32::MAX; self.registers.len()];
        stored.iter().enumerate().for_each(|(index, register)| {
            ports[register.0 as usize] = (self.sources.len() + index) as u32
        });
        let mut code =
            Code { stores: stores.iter().map(|store| store.1).collect(), ..Code::default() };
        self.place_leaves(&mut code, &mut ports, &last_use);
        self.place_computed(&mut code, &mut ports, &last_use);
        code.reduced = reduced.map(|register| ports[register.0 as usize] as usize);
        for (index, &(definition, _)) in self.registers.iter().enumerate() {
            if matches!(definition, Definition::Source(_)) {
                code.free_for
                    .push(stored.iter().map(|store| last_use[index] <= store.0 as usize).collect());
            }
        }
        code.sources = self.sources;
        code
    }

    /// Gives ports to the sources, and to the constants that are used.
    fn place_leaves(&self, code: &mut Code, ports: &mut [u32], last_use: &[usize]) {
        let first_constant = self.sources.len() + code.stores.len();
        for (index, &(definition, size)) in self.registers.iter().enumerate() {
            code.widest = code.widest.max(size);
            match definition {
                Definition::Source(source) => ports[index] = source as u32,
                Definition::Constant(bits) if last_use[index] > 0 => {
                    ports[index] = (first_constant + code.constants.len()) as u32;
                    code.constants.push(code.constant_chunks.len());
                    let word = (0..16).step_by(size).fold(0, |word, byte| {
                        word | (bits << (128 - 8 * size) >> (128 - 8 * size)) << (8 * byte)
                    });
                    code.constant_chunks.extend(std::iter::repeat_n(word, CHUNK * size / 16));
                }
                _ => {}
            }
        }
    }

    /// Lists the instructions, and gives each result that is no store a temporary that is free.
    fn place_computed(&self, code: &mut Code, ports: &mut [u32], last_use: &[usize]) {
        let first_temporary =
            (self.sources.len() + code.stores.len() + code.constants.len()) as u32;
        let mut free = SmallVec::<[u32; 8]>::new();
        for (index, &(definition, size)) in
            self.registers.iter().enumerate().filter(|(index, _)| last_use[*index] > 0)
        {
            let Definition::Computed(instruction @ Instruction { operands, .. }) = definition
            else {
                continue;
            };
            // A result may take the place of an operand only if their elements are equally wide.
            let release = |free: &mut SmallVec<_>, ports: &[u32], in_place: bool| {
                for operand in operands.map(|operand| operand as usize) {
                    let dies = last_use[operand] == index && ports[operand] >= first_temporary;
                    if dies
                        && (self.registers[operand].1 == size) == in_place
                        && !free.contains(&ports[operand])
                    {
                        free.push(ports[operand]);
                    }
                }
            };
            release(&mut free, ports, true);
            if ports[index] == u32::MAX {
                ports[index] = free.pop().unwrap_or(first_temporary + code.temporaries as u32);
                code.temporaries =
                    code.temporaries.max((ports[index] - first_temporary) as usize + 1);
            }
            release(&mut free, ports, false);
            code.instructions.push(Instruction {
                result: ports[index],
                operands: operands.map(|operand| ports[operand as usize]),
                ..instruction
            });
        }
    }

    /// A register for each store that an instruction writes and no other store shares.
    fn distinct_results(&mut self, stores: &[(Register, DType)]) -> Vec<Register> {
        let mut results = Vec::with_capacity(stores.len());
        for &(register, dtype) in stores {
            let stored = if self.has_only_bytes { register } else { self.narrow(register, dtype) };
            let own = matches!(self.registers[stored.0 as usize].0, Definition::Computed(_))
                && !results.contains(&stored);
            results.push(if own {
                stored
            } else {
                self.emit(kernels::copy(dtype.host_bytes()), &[stored], dtype.host_bytes())
            });
        }
        results
    }

    /// Merges arithmetic into its only user, which saves a store and a load for each element.
    fn pair_up(&mut self, results: impl Iterator<Item = Register>) {
        let computed = |registers: &[(Definition, usize)], index: usize| {
            if let Definition::Computed(instruction) = registers[index].0 {
                Some(instruction)
            } else {
                None
            }
        };
        let mut uses = vec![0u32; self.registers.len()];
        results.for_each(|register| uses[register.0 as usize] += 1);
        for [a, b, c] in
            (0..uses.len()).filter_map(|index| Some(computed(&self.registers, index)?.operands))
        {
            // A kernel with fewer than three operands repeats its first.
            [a, b]
                .into_iter()
                .chain((c != a).then_some(c))
                .for_each(|operand| uses[operand as usize] += 1);
        }
        for index in 0..uses.len() {
            let Some(outer) = computed(&self.registers, index) else { continue };
            let merged = |side: usize| {
                let inner = computed(&self.registers, outer.operands[side] as usize)
                    .filter(|_| uses[outer.operands[side] as usize] == 1)?;
                let kernel = kernels::pair(inner.shortcut?, outer.shortcut?, side == 1)?;
                Some(Instruction {
                    kernel,
                    operands: [inner.operands[0], inner.operands[1], outer.operands[1 - side]],
                    shortcut: None,
                    ..outer
                })
            };
            if let Some(merged) = merged(0).or_else(|| merged(1)) {
                self.registers[index].0 = Definition::Computed(merged);
            }
        }
    }

    /// The last register computed from each one: 0 if it is not needed, the maximum for a result.
    fn last_uses(&self, results: impl Iterator<Item = Register>) -> Vec<usize> {
        let mut last_use = vec![0; self.registers.len()];
        results.for_each(|register| last_use[register.0 as usize] = usize::MAX);
        for (index, (definition, _)) in self.registers.iter().enumerate().rev() {
            if let (Definition::Computed(Instruction { operands, .. }), 1..) =
                (definition, last_use[index])
            {
                operands.iter().for_each(|&operand| {
                    last_use[operand as usize] = last_use[operand as usize].max(index)
                });
            }
        }
        last_use
    }
}
