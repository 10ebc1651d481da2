//! A Pallas TPU kernel: its grid, its memories and its body.
//!
//! The body is a program for the scalar core, which moves data and steers. Each stretch of vector
//! arithmetic in it is a [`Module`] of its own, to be evaluated and priced as any other is.

use std::sync::Arc;

use crate::{Dims, Module, TensorType};

/// Holds an integer, an array or a view of a memory. Each is written by one instruction.
pub type Register = usize;

#[derive(Debug, Default)]
pub struct Mosaic {
    pub name: String,
    /// The last axis is the innermost. Those without an extent take it from the first operands.
    pub grid: Vec<GridAxis>,
    pub memories: Vec<Memory>,
    /// How many memories are operands that index maps may read.
    pub prefetched: usize,
    pub body: Vec<Instruction>,
    pub computations: Vec<Arc<Module>>,
    pub register_count: usize,
    pub constants: Vec<(Register, i64)>,
    /// The scoped VMEM that the call asks for.
    pub vmem_limit: Option<u64>,
    /// The FLOPs, transcendentals and bytes accessed that its author states.
    pub cost_estimate: Option<[f64; 3]>,
    /// It knows which device it is on, or reaches others.
    pub is_per_device: bool,
    /// It does more than map blocks to blocks, so its steps must run in order.
    pub has_effects: bool,
    pub checks_semaphores: bool,
    pub checks_bounds: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct GridAxis {
    pub extent: Option<usize>,
    pub order: Order,
    pub index: Register,
    pub bound: Register,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Order {
    Arbitrary,
    /// Its steps do not depend on each other.
    Parallel,
    /// It numbers the device's cores.
    CoreParallel,
}

#[derive(Debug)]
pub struct Memory {
    /// Holds the view of all of it.
    pub register: Register,
    /// Integers are signed, whatever the operand's are. Semaphores are `s32`.
    pub ty: TensorType,
    pub space: Space,
    pub origin: Origin,
    /// With one, the memory holds a block of its array at a time.
    pub window: Option<Window>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Hbm,
    Vmem,
    Smem,
    Semaphore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Operand(usize),
    Result(usize),
    /// `below` is the memory under it on the stack.
    Scratch {
        below: Option<usize>,
    },
    /// The semaphore on which kernels meet across devices.
    Barrier,
}

#[derive(Debug)]
pub struct Window {
    /// Sets `indices` for the current step.
    pub index_map: Vec<Instruction>,
    pub indices: Vec<Register>,
    /// With it, indices count elements from this far before the array; without it, blocks.
    pub padding: Option<Dims>,
    pub buffers: u64,
    /// An output's block is read back whenever the grid comes to it.
    pub is_restored: bool,
}

#[derive(Debug)]
pub enum Instruction {
    Scalar {
        to: Register,
        op: ScalarOp,
        operands: [Register; 3],
        bits: [u32; 2],
    },
    Compute {
        computation: usize,
        inputs: Vec<Register>,
        outputs: Vec<Register>,
    },
    /// Pairs of a target and a source. All are read before any is written.
    Move(Vec<(Register, Register)>),
    If {
        condition: Register,
        arms: [Vec<Instruction>; 2],
    },
    /// Repeats until an `ExitUnless` directly in it. A counted loop names its index, bound and step.
    Loop {
        body: Vec<Instruction>,
        counter: Option<[Register; 3]>,
    },
    ExitUnless(Register),
    Slice {
        to: Register,
        from: Register,
        starts: Vec<Register>,
        sizes: Vec<Register>,
    },
    /// Drops dimensions of size 1.
    Squeeze {
        to: Register,
        from: Register,
        kept: Dims,
    },
    /// The same memory as another type. For elements of another width, `packing` has the
    /// computations that convert an array to that type and back.
    Reinterpret {
        to: Register,
        from: Register,
        ty: TensorType,
        packing: Option<[usize; 2]>,
    },
    Load {
        to: Register,
        ty: TensorType,
        at: Access,
    },
    Store {
        value: Register,
        ty: TensorType,
        at: Access,
    },
    /// Signals each semaphore by the number of bytes. `arrived` is on the target's core.
    Copy {
        source: Register,
        target: Register,
        sent: Option<Register>,
        arrived: Register,
        peer: Peer,
    },
    WaitForCopy {
        semaphore: Register,
        target: Register,
    },
    Signal {
        semaphore: Register,
        amount: Register,
        peer: Peer,
    },
    Wait {
        semaphore: Register,
        amount: Register,
    },
    DeviceId(Register),
    /// Waits for this many nanoseconds.
    Delay(Register),
    Seed(Vec<Register>),
    RandomBits {
        to: Register,
        ty: TensorType,
    },
    /// The pieces of text stand before each value and after the last.
    Print {
        pieces: Vec<String>,
        values: Vec<Register>,
    },
    Assert {
        condition: Register,
        message: String,
    },
}

/// Where a load or a store begins in a view. Without `strides`, its elements are adjacent.
#[derive(Clone, Debug)]
pub struct Access {
    pub view: Register,
    pub starts: Vec<Register>,
    pub strides: Dims,
}

/// Another device, or another core; by default this one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peer {
    pub device: Option<Register>,
    pub core: Option<Register>,
}

/// By their names in MLIR's `arith`. Integers are held sign-extended; a `pred` is a byte of 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum ScalarOp {
    AddI,
    SubI,
    MulI,
    DivSi,
    DivUi,
    RemSi,
    RemUi,
    AndI,
    OrI,
    XorI,
    ShlI,
    ShrSi,
    ShrUi,
    MinSi,
    MaxSi,
    MinUi,
    MaxUi,
    Select,
    #[strum(serialize = "extsi", serialize = "trunci", serialize = "index_cast")]
    Resize,
    ExtUi,
    /// The bits say which of less, equal and greater make it true.
    #[strum(disabled)]
    Compare {
        holds: [bool; 3],
        is_unsigned: bool,
    },
}

impl ScalarOp {
    /// `bits` are the widths of the first operand and of the result.
    pub fn apply(self, [a, b, c]: [i64; 3], bits: [u32; 2]) -> i64 {
        let unsigned = |value: i64| (value as u64) << (64 - bits[0]) >> (64 - bits[0]);
        let (ua, ub) = (unsigned(a), unsigned(b));
        let shift = u32::try_from(ub).unwrap_or(u32::MAX);
        let result = match self {
            Self::AddI => a.wrapping_add(b),
            Self::SubI => a.wrapping_sub(b),
            Self::MulI => a.wrapping_mul(b),
            Self::DivSi => a.checked_div(b).unwrap_or(-1),
            Self::DivUi => ua.checked_div(ub).map_or(-1, u64::cast_signed),
            Self::RemSi => a.checked_rem(b).unwrap_or(a),
            Self::RemUi => ua.checked_rem(ub).map_or(a, u64::cast_signed),
            Self::AndI => a & b,
            Self::OrI => a | b,
            Self::XorI => a ^ b,
            Self::ShlI => a.unbounded_shl(shift),
            Self::ShrSi => a.unbounded_shr(shift),
            Self::ShrUi => ua.unbounded_shr(shift).cast_signed(),
            Self::MinSi => a.min(b),
            Self::MaxSi => a.max(b),
            Self::MinUi => ua.min(ub).cast_signed(),
            Self::MaxUi => ua.max(ub).cast_signed(),
            Self::Select if a != 0 => b,
            Self::Select => c,
            Self::Resize => a,
            Self::ExtUi => ua.cast_signed(),
            Self::Compare { holds, is_unsigned } => {
                let order = if is_unsigned { ua.cmp(&ub) } else { a.cmp(&b) };
                holds[(order as i8 + 1) as usize].into()
            }
        };
        sign_extended(result, bits[1])
    }
}

pub fn sign_extended(value: i64, bits: u32) -> i64 {
    value << (64 - bits) >> (64 - bits)
}

/// Whether values of this type are held as integers, and not as arrays.
pub fn is_integer(ty: &TensorType) -> bool {
    ty.rank() == 0 && !ty.dtype.is_float()
}

impl Mosaic {
    /// How many of the call's first operands steer it: the grid's extents, then prefetched scalars.
    pub fn steering_operands(&self) -> usize {
        self.grid.iter().filter(|axis| axis.extent.is_none()).count() + self.prefetched
    }

    /// The grid, given a way to read each operand that is an extent.
    pub fn extents(&self, mut operand: impl FnMut(usize) -> i64) -> Dims {
        let mut operands = 0..;
        let mut next = || operands.next().map_or(0, &mut operand).max(0) as usize;
        self.grid.iter().map(|axis| axis.extent.unwrap_or_else(&mut next)).collect()
    }

    /// Names a memory as the kernel's author knows it.
    pub fn describe(&self, memory: usize) -> String {
        match self.memories[memory].origin {
            Origin::Operand(_) => format!("input {memory}"),
            Origin::Result(index) => format!("output {index}"),
            Origin::Barrier => "the barrier".to_owned(),
            Origin::Scratch { .. } => {
                let is_scratch = |it: &&Memory| matches!(it.origin, Origin::Scratch { .. });
                format!("scratch {}", self.memories[..memory].iter().filter(is_scratch).count())
            }
        }
    }
}
