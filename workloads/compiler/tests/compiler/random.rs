//! What must hold of any program: random ops with random shardings, on meshes of every kind.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpusim_compiler::Listing;
use tpusim_ir::*;

use crate::run_module;

struct Generator<'a> {
    builder: Builder,
    meshes: [Arc<Mesh>; 3],
    choices: std::iter::Cycle<std::slice::Iter<'a, usize>>,
}

impl Generator<'_> {
    fn below(&mut self, count: usize) -> usize {
        self.choices.next().unwrap() % count
    }

    fn sharding(&mut self) -> Arc<Sharding> {
        let mesh = self.below(8).saturating_sub(5);
        let mesh = self.meshes[mesh].clone();
        let mut sharding = Sharding::replicated(mesh.clone(), 2);
        for axis in (0..mesh.axes.len()).map(|axis| mesh.axis(axis)) {
            match self.below(12) {
                0 => sharding.unreduced.push(axis),
                choice @ 1..9 => sharding.dims[choice % 2].axes.insert(0, axis),
                choice => sharding.dims[choice % 2].open = true,
            }
        }
        sharding.into()
    }

    /// Every value in the pool is a square matrix of one size.
    fn ops(&mut self, pool: &mut Vec<Value>, count: usize) {
        for _ in 0..count {
            let [x, y] = [0; 2].map(|_| pool[pool.len() - 1 - self.below(pool.len().min(5))]);
            let value = self.op(x, y, pool, count);
            pool.push(value);
        }
    }

    fn op(&mut self, x: Value, y: Value, pool: &[Value], count: usize) -> Value {
        let (choice, dim, sharding) = (self.below(12), self.below(2), self.sharding());
        let (ty, b) = (self.builder.module[x].clone(), &mut self.builder);
        let (side, axis) = (ty.dims[0], Dims::from_slice(&[dim]));
        match choice {
            0 | 1 => b.dot(
                x,
                y,
                Dot { lhs_contracting: axis, rhs_contracting: [0][..].into(), ..Dot::default() },
                ty.dtype,
            ),
            2 => b.transpose(x, &[1, 0]),
            3 | 4 => b.constrain(x, sharding),
            5 => {
                let sums = b.reduce(BinaryOp::Add, x, 0.0, &[dim]);
                b.broadcast(sums, &ty.dims, &[dim])
            }
            6 => {
                let flat = b.reshape(x, &[2, side * side / 2]);
                let reversed = b.apply(OpKind::Reverse { dimensions: axis }, &[flat]);
                b.reshape(reversed, &ty.dims)
            }
            7 => {
                let both = b.apply(OpKind::Concatenate { dimension: 0 }, &[x, y]);
                let [start, limit, strides] =
                    [[1, 0], [side + 1, side], [1, 1]].map(|it| it[..].into());
                let slice =
                    b.apply(OpKind::Slice(Box::new(Slice { start, limit, strides })), &[both]);
                let at = b.splat(TensorType::scalar(DType::S32), 0.0);
                b.apply(OpKind::DynamicUpdateSlice, &[y, slice, at, at])
            }
            8 => b.splat(ty, 1.0),
            9 if count > 3 => self.repeat([x, y], pool, count / 2),
            _ => b.binary(BinaryOp::Multiply, x, y),
        }
    }

    fn repeat(&mut self, [x, y]: [Value; 2], outer: &[Value], count: usize) -> Value {
        let (b, index) = (&mut self.builder, TensorType::scalar(DType::S32));
        let types = [index.clone(), b.module[x].clone(), b.module[y].clone()];
        let [start, one, end] = [0.0, 1.0, 3.0].map(|value| b.splat(index.clone(), value));
        let test = b.region(&types, |b, state| vec![b.compare(Comparison::Lt, state[0], end)]);
        b.open_region();
        let state = types.clone().map(|ty| b.parameter(ty));
        let next = b.binary(BinaryOp::Add, state[0], one);
        let mut pool = [outer, &state[1..]].concat();
        self.ops(&mut pool, count);
        let second = pool[pool.len() - 1 - self.below(4)];
        let body = self.builder.close_region(&[next, pool[pool.len() - 1], second]);
        let op = self.builder.op(OpKind::While, &[start, x, y], types, &[test, body]);
        self.builder.module[op].results[1]
    }
}

fn program(choices: &[usize], side: usize, is_sharded: bool) -> Module {
    let reversed = Mesh { partitions: (0..12).rev().collect(), ..Mesh::new(&[("r", 2), ("s", 6)]) };
    let meshes =
        [Mesh::new(&[("a", 2), ("b", 2), ("c", 3)]), Mesh::new(&[("p", 3), ("q", 4)]), reversed];
    let meshes = meshes.map(|mesh| {
        Arc::new(if is_sharded {
            mesh
        } else {
            Mesh {
                axes: vec![MeshAxis { name: "one".into(), size: 1 }; mesh.axes.len()],
                partitions: Vec::new(),
            }
        })
    });
    let mut generator =
        Generator { builder: Builder::new("random"), meshes, choices: choices.iter().cycle() };
    let mut pool = Vec::new();
    for index in 0..3 {
        pool.push(generator.builder.parameter(TensorType::new(DType::F32, &[side, side])));
        let sharding = Some(generator.sharding());
        generator.builder.module.parameters[index] =
            Port { sharding, donated: index == 0, ..Port::default() };
    }
    generator.ops(&mut pool, 16);
    let mut module = generator.builder.finish(&pool[pool.len() - 3..]);
    module.partition_count = if is_sharded { 12 } else { 1 };
    module.verify().unwrap();
    module
}

/// Each transfer is waited for, and outside loops nothing is read before it is made.
fn check_order(listing: &Listing, is_entry: bool) {
    let mut made: Vec<usize> = listing.parameters.iter().map(|array| array.id).collect();
    for line in &listing.lines {
        assert!(!is_entry || line.operands.iter().all(|id| made.contains(id)), "{line:?}");
        made.extend(line.results.iter().map(|array| array.id));
        let waits = |wait: &&tpusim_compiler::Line| {
            wait.kind == "wait" && wait.operands.contains(&line.results[0].id)
        };
        assert!(
            line.transfer.is_none() || listing.lines.iter().any(|wait| waits(&wait)),
            "{line:?}"
        );
        line.blocks.iter().for_each(|block| check_order(block, false));
    }
    assert!(!is_entry || listing.results.iter().all(|id| made.contains(id)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn sharding_loses_no_work_and_every_plan_runs(
        choices in prop::collection::vec(0..1000usize, 211),
        side in prop::sample::select(&[2, 10, 24, 3072][..]),
    ) {
        let [whole, cut] = [false, true].map(|is_sharded| run_module(program(&choices, side, is_sharded), "v5e-16"));
        let matmul_flops = |run: &crate::Run| {
            let matmuls = run.compiled.ops.iter().filter(|op| op.kind == "matmul");
            matmuls.map(|op| op.flops * op.count).sum::<f64>()
        };
        prop_assert!(side < 1000 || 12.0 * matmul_flops(&cut) >= 0.99 * matmul_flops(&whole));
        prop_assert!(whole.transfers().is_empty());
        for run in [whole, cut] {
            check_order(&run.compiled.listing(&run.module), true);
            let memory = &run.compiled.memory;
            prop_assert_eq!(memory.peak.0 + memory.aliased.0, memory.arguments.0 + memory.outputs.0 + memory.temporaries.0);
            prop_assert!(memory.buffers.iter().map(|buffer| buffer.bytes.0).sum::<u64>() <= memory.peak.0);
            prop_assert!(run.seconds() > 0.0);
        }
    }
}
