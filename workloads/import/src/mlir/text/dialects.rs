//! The text of StableHLO's and Shardy's own attributes, read into the forms that bytecode gives.

use super::{Entries, Parser};
use crate::error::Result;
use crate::mlir::Attr;

fn record<const N: usize>(fields: [Attr; N]) -> Attr {
    Attr::List(fields.into())
}

fn array(items: Vec<Attr>) -> Attr {
    Attr::List(items.into())
}

impl Parser<'_> {
    /// What follows `#`.
    pub(super) fn dialect_attribute(&mut self) -> Result<Attr> {
        let name = self.input.word()?;
        let bracketed = |parser: &mut Self, read: fn(&mut Self) -> Result<Attr>| {
            Ok(parser.list("<", ">", read)?.pop().unwrap_or(Attr::Absent))
        };
        match name {
            "sdy.sharding" => self.sharding(),
            "sdy.mesh" => self.mesh(),
            "sdy.sharding_per_value" => bracketed(self, Self::shardings),
            "sdy" if self.input.peek("<manual_axes") => bracketed(self, |parser| {
                parser.input.word()?;
                parser.manual_axes()
            }),
            // A case of an enumeration, after the enumeration's name.
            "stablehlo" => bracketed(self, |parser| {
                parser.input.word()?;
                Ok(Attr::string(parser.input.word()?))
            }),
            "stablehlo.conv" => bracketed(self, Self::convolution_dimensions),
            "stablehlo.output_operand_alias" => {
                let alias = self.untyped_attribute()?;
                let field = |name| alias.get(name).cloned().unwrap_or(Attr::Absent);
                Ok(record([field("output_tuple_indices"), field("operand_index")]))
            }
            "stablehlo.replica_group_mesh_axes" => {
                let groups = self.untyped_attribute()?;
                Ok(record(
                    ["mesh", "axes"].map(|name| groups.get(name).cloned().unwrap_or(Attr::Absent)),
                ))
            }
            "stablehlo.axis_ref" => {
                let axis = self.untyped_attribute()?;
                Ok(record([axis.get("name").cloned().unwrap_or(Attr::Absent), Attr::Absent]))
            }
            "stablehlo.gather"
            | "stablehlo.scatter"
            | "stablehlo.dot"
            | "stablehlo.dot_algorithm"
            | "stablehlo.channel_handle" => self.untyped_attribute(),
            _ if self.aliases.contains_key(name) => {
                if !self.attribute_aliases.contains_key(name) {
                    let attr = self.at_alias(name, Self::attribute)?;
                    self.attribute_aliases.insert(name, attr);
                }
                Ok(self.attribute_aliases[name].clone())
            }
            _ => self.input.skip_group().map(|()| Attr::Other(format!("#{name}").into())),
        }
    }

    /// `<["x"=2, "y"=4], device_ids=[...]>`
    pub(super) fn mesh(&mut self) -> Result<Attr> {
        self.input.expect("<")?;
        let axes = array(
            self.entries("[", "]")?
                .into_iter()
                .map(|(name, size)| record([Attr::string(&name), size]))
                .collect(),
        );
        let has_ids = self.input.eat(",") && self.input.eat("device_ids") && self.input.eat("=");
        let ids = if has_ids { self.attribute()? } else { Attr::Absent };
        self.input.expect(">").map(|()| record([axes, ids]))
    }

    pub(super) fn manual_axes(&mut self) -> Result<Attr> {
        self.list("{", "}", Self::attribute).map(array)
    }

    pub(super) fn shardings(&mut self) -> Result<Attr> {
        self.list("[", "]", Self::sharding).map(array)
    }

    /// `<@mesh, [{"x"}, {?}p1], replicated={"y"}, unreduced={"z"}>`
    pub(super) fn sharding(&mut self) -> Result<Attr> {
        self.input.expect("<")?;
        let mesh = if self.input.eat("mesh") { self.mesh()? } else { self.attribute()? };
        self.input.expect(",")?;
        let dims = self.list("[", "]", |parser| {
            let (axes, is_closed) = parser.axes()?;
            let has_priority = parser.input.eat_adjacent('p');
            let priority =
                if has_priority { Attr::Integer(parser.input.number()?) } else { Attr::Absent };
            Ok(record([axes, Attr::Bool(is_closed), priority]))
        })?;
        let [mut replicated, mut unreduced] = [array(Vec::new()), array(Vec::new())];
        while self.input.eat(",") {
            let list =
                if self.input.word()? == "replicated" { &mut replicated } else { &mut unreduced };
            self.input.expect("=")?;
            *list = self.axes()?.0;
        }
        self.input.expect(">").map(|()| record([mesh, array(dims), replicated, unreduced]))
    }

    /// `{"x", "y":(1)2, ?}`, and whether it is closed.
    fn axes(&mut self) -> Result<(Attr, bool)> {
        let entries = self.list("{", "}", |parser| {
            if parser.input.eat("?") {
                return Ok(None);
            }
            let name = Attr::string(&parser.name()?);
            if !parser.input.eat(":(") {
                return Ok(Some(record([name, Attr::Absent])));
            }
            let pre_size = Attr::Integer(parser.input.number()?);
            parser.input.expect(")")?;
            Ok(Some(record([name, record([pre_size, Attr::Integer(parser.input.number()?)])])))
        })?;
        let is_closed = entries.iter().all(Option::is_some);
        Ok((array(entries.into_iter().flatten().collect()), is_closed))
    }

    /// `[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`
    pub(super) fn convolution_dimensions(&mut self) -> Result<Attr> {
        let mut entries = Entries::new();
        for (array_name, separator) in [("input", "x"), ("kernel", "->"), ("output", "")] {
            let labels = self.list("[", "]", |parser| parser.input.word())?;
            let position = |label: &str| {
                labels.iter().position(|it| *it == label).map(|at| Attr::Integer(at as i64))
            };
            let roles =
                [("b", "batch"), ("f", "feature"), ("i", "input_feature"), ("o", "output_feature")];
            for (label, role) in roles {
                entries.extend(
                    position(label).map(|at| (format!("{array_name}_{role}_dimension").into(), at)),
                );
            }
            let spatial = (0..).map_while(|index: usize| position(&index.to_string())).collect();
            entries.push((format!("{array_name}_spatial_dimensions").into(), array(spatial)));
            self.input.expect(separator)?;
        }
        Ok(Attr::Dictionary(entries.into()))
    }
}

/// Renames an op's attributes to VHLO's, and spreads the structs that VHLO keeps flat.
pub(super) fn as_in_vhlo(op: &str, attributes: Entries) -> Entries {
    let op = op.strip_prefix("stablehlo.").unwrap_or(op);
    let mut flat = Entries::new();
    for (name, attr) in attributes {
        let is_struct = matches!(&*name, "dim_numbers" | "window" | "algorithm" | "channel_handle")
            || name.ends_with("dimension_numbers");
        match attr {
            Attr::Dictionary(fields) if is_struct => flat.extend(fields.iter().cloned()),
            attr => flat.push((name, attr)),
        }
    }
    for (name, _) in &mut flat {
        *name = match (op, &**name) {
            (_, "handle") => "channel_id",
            ("broadcast_in_dim", "dims") => "broadcast_dimensions",
            ("broadcast", "sizes") => "broadcast_sizes",
            ("transpose", "dims") => "permutation",
            ("reverse", "dims") => "dimensions",
            ("iota", "dim") => "iota_dimension",
            (_, "dim") => "dimension",
            ("pad", "low") => "edge_padding_low",
            ("pad", "high") => "edge_padding_high",
            ("pad", "interior") => "interior_padding",
            (_, "precision") => "precision_config",
            ("fft", "type") => "fft_type",
            ("fft", "length") => "fft_length",
            ("rng", "distribution") => "rng_distribution",
            ("rng_bit_generator", "algorithm") => "rng_algorithm",
            ("convolution", "stride") => "window_strides",
            ("convolution", "pad") => "padding",
            ("convolution", "lhs_dilate") => "lhs_dilation",
            ("convolution", "rhs_dilate") => "rhs_dilation",
            ("convolution", "reverse") => "window_reversal",
            _ => continue,
        }
        .into();
    }
    flat
}
