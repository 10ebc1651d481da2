//! Chooses vector instructions at run time, and sets how the processor treats subnormals.
#![allow(unsafe_code)]

/// The instruction sets that kernels are compiled for, weakest first. Arm has one, NEON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg(target_arch = "x86_64")]
pub(crate) enum Isa {
    Portable,
    Avx2,
    Avx512,
    Avx512Bf16,
}

/// The best instruction set of this processor, or a weaker one named by `TPUSIM_ISA`.
#[inline]
#[cfg(target_arch = "x86_64")]
pub(crate) fn isa() -> Isa {
    use std::sync::LazyLock;
    static ISA: LazyLock<Isa> = LazyLock::new(|| {
        detect().min(match super::settings::widest_isa().ok().flatten() {
            Some("portable") => Isa::Portable,
            Some("avx2") => Isa::Avx2,
            Some("avx512") => Isa::Avx512,
            _ => Isa::Avx512Bf16,
        })
    });
    *ISA
}

#[cfg(target_arch = "x86_64")]
fn detect() -> Isa {
    use std::arch::is_x86_feature_detected as has;
    if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
        // The bf16 dot has been measured to beat two FMAs on AMD's cores only.
        let amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        return if amd && has!("avx512bf16") { Isa::Avx512Bf16 } else { Isa::Avx512 };
    }
    if has!("avx2") && has!("fma") { Isa::Avx2 } else { Isa::Portable }
}

/// Runs `body`, which must be marked `#[inline(always)]`, compiled for the widest vectors at hand.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // Processors this old are rare enough that small code matters more than their speed.
        #[cold]
        #[inline(never)]
        fn baseline<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        match isa() {
            // SAFETY: `isa` reports only what the processor has.
            Isa::Avx2 => unsafe { avx2(body) },
            // SAFETY: as above.
            Isa::Avx512 | Isa::Avx512Bf16 => unsafe { avx512(body) },
            Isa::Portable => baseline(body),
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    body()
}

/// Makes this thread's arithmetic flush subnormals to zero, or keep them, until it is dropped.
pub(crate) struct Subnormals {
    previous: control::Word,
}

impl Subnormals {
    pub(crate) fn flush(flush: bool) -> Self {
        let previous = control::read();
        control::write(if flush { previous | control::FLUSH } else { previous & !control::FLUSH });
        Self { previous }
    }

    pub(crate) fn are_flushed() -> bool {
        control::read() & control::FLUSH != 0
    }
}

impl Drop for Subnormals {
    fn drop(&mut self) {
        control::write(self.previous);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    pub(super) type Word = u32;
    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub(super) const FLUSH: Word = 0x8040;

    pub(super) fn read() -> Word {
        let mut word = 0;
        // SAFETY: stores four bytes to a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack)) };
        word
    }

    pub(super) fn write(word: Word) {
        // SAFETY: the word came from `read`, with only the subnormal bits changed.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    pub(super) type Word = u64;
    /// FPCR's flush-to-zero bit.
    pub(super) const FLUSH: Word = 1 << 24;

    pub(super) fn read() -> Word {
        let word;
        // SAFETY: reads a register that user code may read.
        unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) word, options(nostack)) };
        word
    }

    pub(super) fn write(word: Word) {
        // SAFETY: the word came from `read`, with only the subnormal bit changed.
        unsafe { std::arch::asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}
