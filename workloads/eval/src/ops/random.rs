//! XLA's counter-based generators (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"),
//! with the stream layout of XLA's own expansion. The default is Philox, as on the CPU backend.

use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::smallvec;
use tpusim_ir::{BinaryOp, DType, Dims, RngAlgorithm, RngDistribution, TensorType, UnaryOp};

use super::Lowering;
use crate::cpu::threads::for_each_chunk;
use crate::error::{Error, Result};
use crate::plan::{Op, Role, Slot, Slots};
use crate::tensor::Tensor;

impl Lowering<'_> {
    pub(super) fn random_bits(
        &mut self,
        state: Slot,
        algorithm: RngAlgorithm,
        types: &[TensorType],
    ) -> Result<Slots> {
        let (state_type, ty) = (self.graph[state].clone(), &types[1]);
        if state_type.dtype != DType::U64
            || !matches!(state_type.dims[..], [2 | 3])
            || ty.dtype.is_complex()
        {
            return Err(Error::invalid(format!(
                "a {state_type} is not the state of a generator of {ty}"
            )));
        }
        let (words, threefry) = (
            ty.with_dtype(if ty.dtype.bits() == 64 { DType::U64 } else { DType::U32 }),
            algorithm == RngAlgorithm::ThreeFry,
        );
        let blocks =
            if threefry { threefry_blocks(&words) } else { words.host_bytes().div_ceil(16) };
        let next = self.graph.kernel(&[state], state_type, move |call| {
            let mut state = call.take_first().into_writable()?;
            let len = state.shape()[0];
            for words in state.elements_mut::<u64>().chunks_exact_mut(len) {
                let carry;
                (words[1], carry) = words[1].overflowing_add(blocks as u64);
                words
                    .iter_mut()
                    .skip(2)
                    .for_each(|high| *high = high.wrapping_add((carry && !threefry).into()));
            }
            Ok(state)
        });
        let bits = self.graph.kernel(&[state], words.clone(), move |call| {
            let state = &call.operands[0];
            Tensor::stack(state.lane_dims(), |lane| {
                let state = state.lane(state.lane_dims(), lane).copy()?;
                if threefry {
                    threefry_bits(state.elements(), &words)
                } else {
                    philox_bits(state.elements(), &words)
                }
            })
        });
        let unsigned = [DType::U2, DType::U4, DType::U8, DType::U16, DType::U32]
            .into_iter()
            .find(|dtype| dtype.bits() == ty.dtype.bits());
        let bits = self.graph.convert(bits, unsigned.unwrap_or(DType::U64))?;
        Ok(smallvec![next, self.bitcast(bits, ty.clone())?])
    }

    /// The op has no state, so its stream is seeded by its place in the program and its calls so far.
    pub(super) fn random(
        &mut self,
        a: Slot,
        b: Slot,
        distribution: RngDistribution,
        ty: TensorType,
    ) -> Result<Slot> {
        let (a, b) = (self.graph.convert(a, DType::F64)?, self.graph.convert(b, DType::F64)?);
        let unit = self.unit_uniform(&ty.dims, 0)?;
        let (factor, scale) = match distribution {
            RngDistribution::Uniform => (unit, self.graph.binary(BinaryOp::Subtract, b, a)?),
            RngDistribution::Normal => (self.box_muller(unit)?, b),
        };
        let scaled = self.graph.binary(BinaryOp::Multiply, factor, scale)?;
        let mut value = self.graph.binary(BinaryOp::Add, scaled, a)?;
        if !ty.dtype.is_float() {
            value = self.graph.unary(UnaryOp::Floor, value)?;
        }
        let value = self.graph.convert(value, ty.dtype)?;
        if distribution == RngDistribution::Normal {
            return Ok(value);
        }
        // Rounding must not reach the excluded bound.
        let (low, high) = (self.graph.convert(a, ty.dtype)?, self.graph.convert(b, ty.dtype)?);
        let inside = self.graph.compare(tpusim_ir::Comparison::Lt, value, high)?;
        self.graph.select(inside, value, low)
    }

    fn unit_uniform(&mut self, dims: &[usize], stream: u64) -> Result<Slot> {
        let (words, calls) = (TensorType::new(DType::U64, dims), AtomicU64::new(0));
        if !self.graph.options.keeps(&words) {
            return Ok(self.graph.unknown(words.with_dtype(DType::F64)));
        }
        let (key, types) = (
            stream << 32 | self.graph.source.map_or(0, |op| u64::from(op.as_u32())),
            [words.clone()],
        );
        let run = Box::new(move |call: &mut crate::run::Call| {
            philox_bits(&[key, 0, calls.fetch_add(1, Ordering::Relaxed)], &words)
                .map(|bits| call.results.push(bits))
        });
        let bits =
            self.graph.pinned(Op::Kernel { run, role: Role::Function }, &[], &types, Vec::new())[0];
        let (spare, scale) =
            (self.number(DType::U64, 11.0)?, self.number(DType::F64, 0.5f64.powi(53))?);
        let mantissa = self.graph.binary(BinaryOp::ShiftRightLogical, bits, spare)?;
        let whole = self.graph.convert(mantissa, DType::F64)?;
        self.graph.binary(BinaryOp::Multiply, whole, scale)
    }

    fn box_muller(&mut self, unit: Slot) -> Result<Slot> {
        let other = self.unit_uniform(&self.graph[unit].dims.clone(), 1)?;
        let (minus_two, turn) =
            (self.number(DType::F64, -2.0)?, self.number(DType::F64, std::f64::consts::TAU)?);
        let graph = &mut self.graph;
        let negated = graph.unary(UnaryOp::Negate, unit)?;
        let log = graph.unary(UnaryOp::LogPlusOne, negated)?;
        let (square, angle) = (
            graph.binary(BinaryOp::Multiply, log, minus_two)?,
            graph.binary(BinaryOp::Multiply, other, turn)?,
        );
        let radius = graph.unary(UnaryOp::Sqrt, square)?;
        let cosine = graph.unary(UnaryOp::Cosine, angle)?;
        graph.binary(BinaryOp::Multiply, radius, cosine)
    }
}

/// Threefry gives 32-bit words in pairs, which are neighbours along the first even dimension, or
/// else the largest. Returns the shape with that dimension rounded up, and the dimension.
fn paired_shape(dims: &[usize]) -> (Dims, usize) {
    let mut dims = Dims::from_slice(if dims.is_empty() { &[1] } else { dims });
    let largest = (0..dims.len()).rev().max_by_key(|&dim| dims[dim]).unwrap_or(0);
    let dim = dims.iter().position(|size| size % 2 == 0).unwrap_or(largest);
    dims[dim] = dims[dim].next_multiple_of(2);
    (dims, dim)
}

/// How many counters an array of `u32` or `u64` takes.
fn threefry_blocks(ty: &TensorType) -> usize {
    match ty.dtype {
        DType::U64 => ty.element_count(),
        _ => paired_shape(&ty.dims).0.iter().product::<usize>() / 2,
    }
}

fn threefry_bits(state: &[u64], ty: &TensorType) -> Result<Tensor> {
    let (mut dims, dim) = paired_shape(&ty.dims);
    let mut pairs = Tensor::new(DType::U64, &[threefry_blocks(ty)])?;
    for_each_chunk(pairs.elements_mut::<u64>(), 4096, &|task, pairs| {
        pairs
            .iter_mut()
            .zip(task as u64 * 4096..)
            .for_each(|(pair, index)| *pair = threefry(state[0], state[1].wrapping_add(index)));
    });
    if ty.dtype == DType::U64 {
        return pairs.reshape(&ty.dims);
    }
    let (padded, rank) = (dims.clone(), dims.len());
    dims[dim] /= 2;
    dims.push(2);
    (pairs.dtype, pairs.layout) = (DType::U32, crate::tensor::Layout::row_major(&dims));
    let words = pairs
        .view(|layout| layout.pick((0..=dim).chain([rank]).chain(dim + 1..rank)))
        .reshape(&padded)?;
    words.view(|layout| layout.dims[dim] = ty.dims.get(dim).copied().unwrap_or(1)).reshape(&ty.dims)
}

/// Threefry-2x32 with 20 rounds.
fn threefry(key: u64, counter: u64) -> u64 {
    const DISTANCES: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let keys = [key as u32, (key >> 32) as u32, key as u32 ^ (key >> 32) as u32 ^ 0x1bd1_1bda];
    let (mut low, mut high) =
        ((counter as u32).wrapping_add(keys[0]), ((counter >> 32) as u32).wrapping_add(keys[1]));
    for block in 1..=5 {
        for distance in DISTANCES[(block - 1) % 2] {
            low = low.wrapping_add(high);
            high = low ^ high.rotate_left(distance);
        }
        (low, high) = (
            low.wrapping_add(keys[block % 3]),
            high.wrapping_add(keys[(block + 1) % 3]).wrapping_add(block as u32),
        );
    }
    u64::from(high) << 32 | u64::from(low)
}

/// A state of two words has its key as the counter's high half too.
fn philox_bits(state: &[u64], ty: &TensorType) -> Result<Tensor> {
    let first = u128::from(*state.get(2).unwrap_or(&state[0])) << 64 | u128::from(state[1]);
    let mut blocks = Tensor::new(ty.dtype, &[ty.element_count().next_multiple_of(4)])?;
    for_each_chunk(blocks.elements_mut::<[u32; 4]>(), 2048, &|task, blocks| {
        blocks
            .iter_mut()
            .zip(task as u128 * 2048..)
            .for_each(|(block, index)| *block = philox(state[0], first.wrapping_add(index)));
    });
    blocks.view(|layout| layout.dims[0] = ty.element_count()).reshape(&ty.dims)
}

/// Philox-4x32 with 10 rounds.
fn philox(key: u64, counter: u128) -> [u32; 4] {
    let (mut x, mut key): ([u32; 4], _) =
        (bytemuck::cast(counter), [key as u32, (key >> 32) as u32]);
    for _ in 0..10 {
        let (first, second) = (u64::from(x[0]) * 0xd251_1f53, u64::from(x[2]) * 0xcd9e_8d57);
        x = [
            (second >> 32) as u32 ^ x[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ x[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    x
}
