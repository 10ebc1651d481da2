//! Complex elementary functions where the textbook formula overflows or cancels. Single precision
//! is computed through these too.

use num_complex::Complex64;

/// Smith's division, which neither overflows nor underflows before the result does.
pub(crate) fn divide(a: Complex64, b: Complex64) -> Complex64 {
    if b.re == 0.0 && b.im == 0.0 {
        return Complex64::new(a.re / b.re, a.im / b.re);
    }
    if b.is_infinite() && a.is_finite() {
        return Complex64::ZERO;
    }
    if b.re.abs() >= b.im.abs() {
        let ratio = b.im / b.re;
        Complex64::new(a.re + a.im * ratio, a.im - a.re * ratio) / (b.re + b.im * ratio)
    } else {
        let ratio = b.re / b.im;
        Complex64::new(a.re * ratio + a.im, a.im * ratio - a.re) / (b.re * ratio + b.im)
    }
}

pub(super) fn exp(z: Complex64) -> Complex64 {
    let (magnitude, (sine, cosine)) = (libm::exp(z.re), libm::sincos(z.im));
    if z.im == 0.0 {
        Complex64::new(magnitude, z.im)
    } else if magnitude == 0.0 {
        Complex64::ZERO
    } else {
        Complex64::new(magnitude * cosine, magnitude * sine)
    }
}

pub(super) fn exp_m1(z: Complex64) -> Complex64 {
    let half_sine = libm::sin(z.im / 2.0);
    Complex64::new(libm::expm1(z.re) * libm::cos(z.im) - 2.0 * half_sine * half_sine, exp(z).im)
}

pub(super) fn ln(z: Complex64) -> Complex64 {
    let (large, small) = (z.re.abs().max(z.im.abs()), z.re.abs().min(z.im.abs()));
    let near_one = (0.5..2.0).contains(&large) && !z.is_nan();
    let magnitude = if near_one {
        libm::log1p((large - 1.0).mul_add(large + 1.0, small * small)) / 2.0
    } else {
        libm::log(z.norm())
    };
    Complex64::new(magnitude, libm::atan2(z.im, z.re))
}

pub(super) fn ln_1p(z: Complex64) -> Complex64 {
    if z.norm() >= 0.5 {
        return ln(z + 1.0);
    }
    Complex64::new(
        libm::log1p(z.re.mul_add(2.0 + z.re, z.im * z.im)) / 2.0,
        libm::atan2(z.im, z.re + 1.0),
    )
}

pub(super) fn sqrt(z: Complex64) -> Complex64 {
    if z.im.is_infinite() {
        return Complex64::new(f64::INFINITY, z.im);
    }
    let large = (z.re.abs() / 2.0 + (z / 2.0).norm()).sqrt();
    let small = if large == 0.0 { 0.0 } else { z.im.abs() / (2.0 * large) };
    if z.re >= 0.0 {
        Complex64::new(large, small.copysign(z.im))
    } else {
        Complex64::new(small, large.copysign(z.im))
    }
}

pub(super) fn tanh(z: Complex64) -> Complex64 {
    let (sine, cosine) = libm::sincos(z.im);
    if z.re.abs() > 20.0 {
        return Complex64::new(z.re.signum(), 4.0 * sine * cosine * libm::exp(-2.0 * z.re.abs()));
    }
    let sinh = libm::sinh(z.re);
    Complex64::new(sinh * libm::cosh(z.re), sine * cosine) / (sinh * sinh + cosine * cosine)
}

pub(super) fn tan(z: Complex64) -> Complex64 {
    let turned = tanh(Complex64::new(-z.im, z.re));
    Complex64::new(turned.im, -turned.re)
}

pub(super) fn pow(base: Complex64, exponent: Complex64) -> Complex64 {
    if exponent == Complex64::ZERO || base == Complex64::ONE {
        Complex64::ONE
    } else if base == Complex64::ZERO && exponent.re > 0.0 {
        Complex64::ZERO
    } else if base == Complex64::new(f64::INFINITY, 0.0) && exponent.im == 0.0 {
        Complex64::new(libm::pow(base.re, exponent.re), 0.0)
    } else {
        exp(exponent * ln(base))
    }
}

pub(super) fn atan2(y: Complex64, x: Complex64) -> Complex64 {
    -Complex64::I * ln(divide(x + Complex64::I * y, sqrt(x * x + y * y)))
}

pub(super) fn sign(z: Complex64) -> Complex64 {
    if z == Complex64::ZERO { z } else { z / z.norm() }
}

/// StableHLO orders complex numbers by real part, then by imaginary part.
pub(super) fn less(a: Complex64, b: Complex64) -> bool {
    a.re < b.re || (a.re == b.re && a.im < b.im)
}

/// The square of any `f32` fits an `f64`.
#[inline(always)]
pub(super) fn magnitude(z: num_complex::Complex32) -> f32 {
    let (re, im) = (f64::from(z.re), f64::from(z.im));
    if z.re.is_infinite() | z.im.is_infinite() {
        f32::INFINITY
    } else {
        (re * re + im * im).sqrt() as f32
    }
}
