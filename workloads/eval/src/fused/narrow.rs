//! Floats narrower than `f32`. They are computed in `f32` and rounded after every op.

use tpusim_ir::DType;

const SIGN: u32 = 1 << 31;

/// The nearest bf16, ties to even, as an `f32`.
#[inline(always)]
pub(crate) fn round_to_bf16(x: f32) -> f32 {
    let bits = x.to_bits();
    let nudged = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
    f32::from_bits(if x.is_nan() { bits | (1 << 22) } else { nudged } & 0xffff_0000)
}

/// The nearest f16, as an `f32`: adding a ruler whose last place is the f16's does the rounding.
#[inline(always)]
pub(super) fn round_to_f16(x: f32) -> f32 {
    let exponent = (x.to_bits() & 0x7f80_0000).clamp((127 - 14) << 23, (127 + 16) << 23);
    let ruler = f32::from_bits(exponent + (13 << 23));
    let rounded = (x.abs() + ruler) - ruler;
    if rounded > 65504.0 { f32::INFINITY } else { rounded }.copysign(x)
}

/// Rounds towards the neighbour whose last bit is set, so that rounding again is still correct.
#[inline(always)]
pub(super) fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    let (back, bits) = (f64::from(nearest), nearest.to_bits());
    let truncated = if back.abs() > x.abs() { bits.wrapping_sub(1) } else { bits };
    f32::from_bits(if back == x || x.is_nan() { bits } else { truncated | 1 })
}

/// A binary float with a sign bit and subnormals. It fits an instruction's immediate.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Format {
    /// The code of the largest finite number.
    largest: u16,
    /// The code of NaN. The sign bit alone means that the format has no negative zero.
    nan: u16,
    /// How far the code for an overflow lies above `largest`.
    overflow: u8,
    mantissa_bits: u8,
    sign_bit: u8,
    bias: u8,
}

impl Format {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, largest, nan) = match dtype {
            DType::F16 => (10, 15, 0x7bff, 0x7e00),
            DType::F8E5M2 => (2, 15, 0x7b, 0x7e),
            DType::F8E4M3 => (3, 7, 0x77, 0x7c),
            DType::F8E3M4 => (4, 3, 0x6f, 0x78),
            DType::F8E4M3Fn => (3, 7, 0x7e, 0x7f),
            DType::F8E4M3Fnuz => (3, 8, 0x7f, 0x80),
            DType::F8E4M3B11Fnuz => (3, 11, 0x7f, 0x80),
            DType::F8E5M2Fnuz => (2, 16, 0x7f, 0x80),
            DType::F4E2M1Fn => (1, 1, 0x7, 0x8),
            _ => return None,
        };
        let overflow = u8::from(dtype != DType::F4E2M1Fn);
        Some(Self { largest, nan, overflow, mantissa_bits, sign_bit: dtype.bits() as u8 - 1, bias })
    }

    pub(super) fn exponent_bits(self) -> u32 {
        (self.sign_bit - self.mantissa_bits).into()
    }

    #[inline(always)]
    fn nan_is_negative_zero(self) -> bool {
        (u32::from(self.nan) == 1 << self.sign_bit) & (self.overflow != 0)
    }

    /// The `f32` whose last place is worth one subnormal step of this format.
    #[inline(always)]
    fn subnormal_ruler(self) -> f32 {
        f32::from_bits((127 + 24 - u32::from(self.bias) - u32::from(self.mantissa_bits)) << 23)
    }

    #[inline(always)]
    fn exponent_shift(self) -> u32 {
        (127 - u32::from(self.bias)) << 23
    }

    #[inline(always)]
    pub(super) fn decode(self, code: u32) -> f32 {
        let (magnitude, sign) = (code & ((1 << self.sign_bit) - 1), (code >> self.sign_bit) << 31);
        let normal = (magnitude << (23 - self.mantissa_bits)) + self.exponent_shift();
        let ruler = self.subnormal_ruler();
        let subnormal = (f32::from_bits(ruler.to_bits() + magnitude) - ruler).to_bits();
        let finite = if magnitude >> self.mantissa_bits == 0 { subnormal } else { normal };
        let infinite =
            (magnitude == u32::from(self.largest) + 1) & (magnitude != u32::from(self.nan));
        let special = if infinite { f32::INFINITY } else { f32::NAN }.to_bits();
        let bits = if magnitude > self.largest.into() { special } else { finite } | sign;
        if self.nan_is_negative_zero() & (code == u32::from(self.nan)) {
            -f32::NAN
        } else {
            f32::from_bits(bits)
        }
    }

    #[inline(always)]
    pub(super) fn encode(self, x: f32) -> u32 {
        let (bits, dropped) = (x.to_bits() & !SIGN, 23 - u32::from(self.mantissa_bits));
        let nudge = (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1);
        let normal = bits.wrapping_sub(self.exponent_shift()).wrapping_add(nudge) >> dropped;
        let ruler = self.subnormal_ruler();
        let subnormal = (x.abs() + ruler).to_bits().wrapping_sub(ruler.to_bits());
        let finite = if bits < self.exponent_shift() + (1 << 23) { subnormal } else { normal };
        let magnitude = if x.is_nan() {
            self.nan.into()
        } else {
            finite.min(u32::from(self.largest) + u32::from(self.overflow))
        };
        let unsigned = self.nan_is_negative_zero() & (magnitude == 0);
        magnitude | if unsigned { 0 } else { (x.to_bits() >> 31) << self.sign_bit }
    }
}

/// `f8e8m0fnu` is a bare exponent: no sign, no zero and no infinity.
pub(super) fn decode_exponent(code: u8) -> f32 {
    match code {
        0 => f32::from_bits(1 << 22),
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

pub(super) fn encode_exponent(x: f32) -> u8 {
    match x.to_bits() {
        0 | 0x7f80_0000.. => 255,
        ..=0x0040_0000 => 0,
        bits => ((bits + (1 << 22)) >> 23) as u8,
    }
}

/// StableHLO's `reduce_precision`, on the bits of a float of the given width.
#[inline(always)]
pub(super) fn reduce_precision<const EXPONENT: u32, const MANTISSA: u32>(
    bits: u64,
    [exponent_bits, mantissa_bits]: [u32; 2],
) -> u64 {
    let (sign, infinity) = (bits & (1 << (EXPONENT + MANTISSA)), ((1 << EXPONENT) - 1) << MANTISSA);
    let mut magnitude = bits ^ sign;
    if magnitude > infinity {
        return bits;
    }
    if mantissa_bits < MANTISSA {
        let dropped = MANTISSA - mantissa_bits;
        magnitude = (magnitude + (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1))
            >> dropped
            << dropped;
    }
    if exponent_bits < EXPONENT {
        let (bias, range) = ((1 << (EXPONENT - 1)) - 1, (1 << (exponent_bits.max(1) - 1)) - 1);
        if magnitude >> MANTISSA > bias + range {
            magnitude = infinity;
        } else if magnitude >> MANTISSA <= bias - range {
            magnitude = 0;
        }
    }
    sign | magnitude
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f16_and_bf16_agree_with_the_half_crate() {
        let format = Format::of(DType::F16).unwrap();
        for x in (0..u32::MAX)
            .step_by(4096)
            .flat_map(|bits| [bits, bits + 1])
            .map(f32::from_bits)
            .filter(|x| !x.is_nan())
        {
            let code = half::f16::from_f32(x);
            assert_eq!(format.encode(x), u32::from(code.to_bits()), "{x:e}");
            assert_eq!(format.decode(code.to_bits().into()).to_bits(), code.to_f32().to_bits());
            assert_eq!(round_to_f16(x).to_bits(), code.to_f32().to_bits());
            assert_eq!(round_to_bf16(x).to_bits(), half::bf16::from_f32(x).to_f32().to_bits());
        }
    }

    #[test]
    fn small_formats_have_their_published_limits() {
        use DType::*;
        let limits = [
            (F8E5M2, 57344.0),
            (F8E4M3, 240.0),
            (F8E3M4, 15.5),
            (F8E4M3Fn, 448.0),
            (F8E4M3Fnuz, 240.0),
            (F8E4M3B11Fnuz, 30.0),
            (F8E5M2Fnuz, 57344.0),
            (F4E2M1Fn, 6.0),
        ];
        for (dtype, largest) in limits {
            let format = Format::of(dtype).unwrap();
            let codes = (0..1 << dtype.bits()).filter(|&code| !format.decode(code).is_nan());
            assert!(
                codes.clone().all(|code| format.encode(format.decode(code)) == code),
                "{dtype}"
            );
            assert_eq!(
                codes.map(|code| format.decode(code)).filter(|x| x.is_finite()).fold(0.0, f32::max),
                largest
            );
        }
        let e4m3fn = Format::of(F8E4M3Fn).unwrap();
        assert_eq!(e4m3fn.decode(e4m3fn.encode(464.0)), 448.0);
        assert!(e4m3fn.decode(e4m3fn.encode(465.0)).is_nan());
    }
}
