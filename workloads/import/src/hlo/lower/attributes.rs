//! The small languages of HLO's attributes: lists, windows, slices, padding and constants.

use std::str::FromStr;

use itertools::Itertools;
use tpusim_ir::{
    Convolution, DType, Dims, Literal, Padding, Precision, Slice, TensorType, WindowDimension,
};

use crate::error::Result;
use crate::hlo::Instruction;
use crate::hlo::fields::{field, inside, items};

impl Instruction<'_> {
    pub(super) fn text(&self, key: &str) -> Result<&str> {
        self.attributes.get(key).map_or_else(|| self.fail(format!("it has no `{key}`")), Ok)
    }

    /// Reads an attribute, which is `default` if it is absent.
    pub(super) fn read<T>(
        &self,
        key: &str,
        default: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T> {
        let text = self.attributes.get(key).unwrap_or(default);
        parse(text).map_or_else(
            || self.text(key).and_then(|text| self.fail(format!("cannot read {key}={text}"))),
            Ok,
        )
    }

    pub(super) fn number<T: FromStr>(&self, key: &str) -> Result<T> {
        self.read(key, "", |text| inside(text).trim().parse().ok())
    }

    pub(super) fn flag(&self, key: &str) -> bool {
        self.attributes.get(key) == Some("true")
    }

    pub(super) fn dims(&self, key: &str) -> Result<Dims> {
        self.read(key, "{}", numbers)
    }

    pub(super) fn precision(&self) -> Result<Precision> {
        self.read("operand_precision", "{}", |text| {
            let each = items(inside(text), b',').map(|name| name.parse().unwrap_or_default());
            Some(each.max().unwrap_or_default())
        })
    }

    /// `{[0:4], [2:8:2]}`
    pub(super) fn slice(&self) -> Result<Slice> {
        self.read("slice", "{}", |text| {
            let ranges = items(inside(text), b',').map(|range| {
                let bounds: Dims = inside(range)
                    .split(':')
                    .map(|bound| bound.trim().parse().ok())
                    .collect::<Option<_>>()?;
                Some((*bounds.first()?, *bounds.get(1)?, bounds.get(2).copied().unwrap_or(1)))
            });
            let (start, limit, strides) = ranges.collect::<Option<_>>()?;
            Some(Slice { start, limit, strides })
        })
    }

    /// `0_1x2_2_1`
    pub(super) fn padding(&self) -> Result<Padding> {
        self.read("padding", "", |text| {
            let edges = text.split_terminator('x').map(|dim| {
                let mut parts = dim.split('_');
                Some((
                    parts.next()?.parse::<i64>().ok()?,
                    parts.next()?.parse::<i64>().ok()?,
                    parts.next().unwrap_or("0").parse::<usize>().ok()?,
                ))
            });
            let (low, high, interior) = edges.collect::<Option<_>>()?;
            Some(Padding { low, high, interior })
        })
    }

    /// `{size=3x3 stride=2x2 pad=1_1x1_1}`
    pub(super) fn window(&self) -> Result<Vec<WindowDimension>> {
        self.read("window", "{}", |text| {
            let sizes = field(text, "size", b' ').unwrap_or("").split_terminator('x');
            let dimension = |(dim, size): (usize, &str)| {
                let part = |key, default| {
                    field(text, key, b' ').map_or(Some(default), |list| list.split('x').nth(dim))
                };
                let (low, high) = part("pad", "0_0")?.split_once('_')?;
                let positive = |key| {
                    part(key, "1")?.parse::<u32>().ok().filter(|&it| it > 0).map(|it| it as usize)
                };
                Some(WindowDimension {
                    size: size.parse::<u32>().ok()? as usize,
                    stride: positive("stride")?,
                    padding_low: low.parse().ok()?,
                    padding_high: high.parse().ok()?,
                    base_dilation: positive("lhs_dilate")?,
                    window_dilation: positive("rhs_dilate")?,
                    reversed: part("rhs_reversal", "0")? == "1",
                })
            };
            sizes.enumerate().map(dimension).collect()
        })
    }

    /// `dim_labels=b01f_01io->b01f`
    pub(super) fn convolution(&self) -> Result<Convolution> {
        let (window, precision) = (self.window()?, self.precision()?);
        let count = |key| self.read(key, "1", |text| text.parse().ok());
        let (feature_group_count, batch_group_count) =
            (count("feature_group_count")?, count("batch_group_count")?);
        self.read("dim_labels", "", |text| {
            let (operands, output) = text.split_once("->")?;
            let (input, kernel) = operands.split_once('_')?;
            let spatial =
                |labels: &str| ('0'..='9').map_while(|digit| labels.find(digit)).collect();
            Some(Convolution {
                window,
                input_batch: input.find('b')?,
                input_feature: input.find('f')?,
                input_spatial: spatial(input),
                kernel_input_feature: kernel.find('i')?,
                kernel_output_feature: kernel.find('o')?,
                kernel_spatial: spatial(kernel),
                output_batch: output.find('b')?,
                output_feature: output.find('f')?,
                output_spatial: spatial(output),
                feature_group_count,
                batch_group_count,
                precision,
            })
        })
    }

    /// Elided if the dump left it out, or if its elements are complex or floats below 16 bits.
    pub(super) fn constant(&self, ty: &TensorType) -> Literal {
        let words = self.literal.split(|it: char| it.is_whitespace() || "{},".contains(it));
        let words = words.filter(|word| !word.is_empty() && !word.starts_with("/*"));
        let elements: Option<Vec<_>> = words.map(|word| element(ty.dtype, word)).collect();
        match elements.filter(|elements| elements.len() == ty.element_count()) {
            Some(elements) if elements.len() == 1 => Literal::Splat(elements.concat().into()),
            Some(elements) => Literal::Dense(elements.concat().into()),
            None => Literal::Elided,
        }
    }
}

fn element(dtype: DType, word: &str) -> Option<Vec<u8>> {
    let value = match word {
        _ if dtype.is_integer() => {
            let bits = word.parse::<i128>().ok()? & ((1 << dtype.bits()) - 1);
            return Some(bits.to_le_bytes()[..dtype.host_bytes()].to_vec());
        }
        "true" => 1.0,
        "false" => 0.0,
        _ => word.parse().ok()?,
    };
    Some(Literal::splat(dtype, value)?.bytes().to_vec())
}

pub(super) fn numbers<T: FromStr, C: FromIterator<T>>(text: &str) -> Option<C> {
    inside(text.trim()).split_terminator(',').map(|number| number.trim().parse().ok()).collect()
}

/// `{{0,1},{2,3}}`
pub(super) fn nested_numbers(text: &str) -> Option<Vec<Vec<u32>>> {
    items(inside(text), b',').map(|list| numbers(list).ok_or(())).try_collect().ok()
}
