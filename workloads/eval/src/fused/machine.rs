//! The block machine: an instruction applies one precompiled loop to a cache-sized block.
#![allow(unsafe_code)]

/// Loops run over whole chunks of this many elements, so they have no remainders.
pub(super) const CHUNK: usize = 32;

/// Where an operand's block is.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub(super) address: *mut u8,
    /// Elements from one chunk to the next: 0 if one chunk stands for the whole block.
    pub(super) step: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    pub(super) kernel: Kernel,
    pub(super) result: u32,
    pub(super) operands: [u32; 3],
    pub(super) immediate: u64,
    pub(super) shortcut: Option<Shortcut>,
}

/// The commonest ops. Two of them may share a pass, and a tape does them without calling a kernel.
/// `Shortcut::apply` depends on their order.
#[derive(Clone, Copy)]
pub(super) enum Shortcut {
    Add,
    Subtract,
    Multiply,
    Divide,
    AddIntegers,
    LessIntegers,
    IntegerToFloat,
    /// It also stores a `pred`, since a cell has room for the word's other bytes.
    Copy,
}

/// Applies an op to `count` elements.
///
/// # Safety
/// The instruction's ports must exist. Each must hold `count` elements of the kernel's types,
/// rounded up to whole chunks unless `count` is 1. The result may overlap an operand only exactly.
pub(super) type Kernel = unsafe fn(&Instruction, *const Port, usize);

/// One element's operands. Those that a kernel does not have are `()`.
pub(super) struct Cursor<A, B, C, O> {
    operands: (*const A, *const B, *const C),
    steps: [usize; 3],
    result: *mut O,
}

impl<A: Copy, B: Copy, C: Copy, O: Copy + Default> Cursor<A, B, C, O> {
    /// # Safety
    /// That of [`Kernel`], for as long as the cursor is used.
    #[inline(always)]
    pub(super) unsafe fn new(instruction: &Instruction, ports: *const Port) -> Self {
        // SAFETY: the caller's promise.
        let port = |index: u32| unsafe { *ports.add(index as usize) };
        let (a, b, c) = (
            port(instruction.operands[0]),
            port(instruction.operands[1]),
            port(instruction.operands[2]),
        );
        Self {
            operands: (a.address.cast(), b.address.cast(), c.address.cast()),
            steps: [a.step, b.step, c.step],
            result: port(instruction.result).address.cast(),
        }
    }

    #[inline(always)]
    fn read(&self, index: usize) -> (A, B, C) {
        let (a, b, c) = self.operands;
        // SAFETY: callers stay inside the current chunk.
        unsafe { (a.add(index).read(), b.add(index).read(), c.add(index).read()) }
    }

    #[inline(always)]
    fn write<T>(&self, index: usize, value: T) {
        // SAFETY: callers stay inside the current chunk.
        unsafe { self.result.add(index).cast::<T>().write(value) }
    }

    #[inline(always)]
    fn advance(&mut self) {
        let ((a, b, c), steps) = (self.operands, self.steps);
        self.operands =
            (a.wrapping_add(steps[0]), b.wrapping_add(steps[1]), c.wrapping_add(steps[2]));
        self.result = self.result.wrapping_add(CHUNK);
    }

    /// Applies `op` with vector instructions.
    #[inline(always)]
    pub(super) fn map(mut self, count: usize, op: impl Fn(A, B, C) -> O) {
        if count == 1 {
            let (a, b, c) = self.read(0);
            return self.write(0, op(a, b, c));
        }
        for _ in 0..count.div_ceil(CHUNK) {
            // A whole chunk is read before any is written, so overlap costs no run-time check.
            let mut chunk = [O::default(); CHUNK];
            for (index, result) in chunk.iter_mut().enumerate() {
                let (a, b, c) = self.read(index);
                *result = op(a, b, c);
            }
            self.write(0, chunk);
            self.advance();
        }
    }

    /// Applies `op` one element at a time.
    #[inline(always)]
    pub(super) fn map_scalars(mut self, count: usize, op: impl Fn(A, B, C) -> O) {
        for index in 0..count {
            let (a, b, c) = self.read(index % CHUNK);
            self.write(index % CHUNK, op(a, b, c));
            if index % CHUNK == CHUNK - 1 {
                self.advance();
            }
        }
    }

    /// Whether `test` holds for every element.
    #[inline(always)]
    fn all(&self, count: usize, test: impl Fn(A, B, C) -> bool) -> bool {
        let (mut cursor, mut all) = (Self { ..*self }, true);
        for start in (0..count).step_by(CHUNK) {
            for index in 0..CHUNK.min(count - start) {
                let (a, b, c) = cursor.read(index);
                all &= test(a, b, c);
            }
            cursor.advance();
        }
        all
    }

    /// Applies `fast`, or `slow` to the elements for which it does not suit.
    #[inline(always)]
    pub(super) fn map_or(
        self,
        count: usize,
        suits: impl Fn(A, B, C) -> bool + Copy,
        fast: impl Fn(A, B, C) -> O,
        slow: fn(A, B) -> O,
    ) {
        if self.all(count, suits) {
            self.map(count, fast);
        } else {
            self.map_scalars(
                count,
                #[inline(always)]
                |a, b, c| if suits(a, b, c) { fast(a, b, c) } else { slow(a, b) },
            );
        }
    }
}

/// Compiles a kernel's body for each instruction set, and gives the widest that this processor has.
macro_rules! widest {
    (|$instruction:ident, $cursor:ident, $count:ident| $body:expr) => {{
        use $crate::fused::machine::{Cursor, Instruction, Kernel, Port};
        #[inline(always)]
        unsafe fn portable($instruction: &Instruction, ports: *const Port, $count: usize) {
            // SAFETY: the kernel's caller promises it.
            let $cursor = unsafe { Cursor::new($instruction, ports) };
            $body
        }
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma")]
            unsafe fn avx2(instruction: &Instruction, ports: *const Port, count: usize) {
                // SAFETY: as above.
                unsafe { portable(instruction, ports, count) }
            }
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            unsafe fn avx512(instruction: &Instruction, ports: *const Port, count: usize) {
                // SAFETY: as above.
                unsafe { portable(instruction, ports, count) }
            }
            let versions: [Kernel; 4] = [portable, avx2, avx512, avx512];
            versions[$crate::cpu::isa::isa() as usize]
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            portable as Kernel
        }
    }};
}
pub(super) use widest;

/// Makes a [`Kernel`] from a function of one to three elements. `name;` first binds the immediate.
/// With `scalar` first, the loop is not vectorized, which suits calls into `libm`.
macro_rules! kernel {
    (scalar $($immediate:ident;)? |$($name:ident: $ty:ty),+| $body:expr) => {
        (|instruction, ports, count| {
            $(let $immediate = instruction.immediate;)?
            // SAFETY: the kernel's caller promises it.
            let cursor = unsafe { $crate::fused::machine::Cursor::new(instruction, ports) };
            cursor.map_scalars(count, kernel!(@function $($name: $ty),+ => $body))
        }) as $crate::fused::machine::Kernel
    };
    ($($immediate:ident;)? |$($name:ident: $ty:ty),+| $body:expr) => {
        $crate::fused::machine::widest!(|instruction, cursor, count| {
            $(let $immediate = instruction.immediate;)?
            cursor.map(count, kernel!(@function $($name: $ty),+ => $body))
        })
    };
    (@function $a:ident: $A:ty => $body:expr) => { #[inline(always)] move |$a: $A, (), ()| $body };
    (@function $a:ident: $A:ty, $b:ident: $B:ty => $body:expr) => { #[inline(always)] move |$a: $A, $b: $B, ()| $body };
    (@function $a:ident: $A:ty, $b:ident: $B:ty, $c:ident: $C:ty => $body:expr) => { #[inline(always)] move |$a: $A, $b: $B, $c: $C| $body };
}
pub(super) use kernel;
