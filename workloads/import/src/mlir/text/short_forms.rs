//! The short forms in which MLIR prints ops. Most are operands and `name = value` pairs in any
//! order, then a signature; the rest have a grammar of their own.

use super::{Draft, Parser};
use crate::error::Result;
use crate::mlir::{Attr, Block, Operation, Type, ValueId};

impl Draft {
    fn set(&mut self, name: &str, attr: Attr) {
        self.attributes.push((name.into(), attr));
    }
}

impl Parser<'_> {
    pub(super) fn short_form(&mut self, draft: &mut Draft) -> Result<()> {
        match &*draft.op.name.clone() {
            "builtin.module" | "func.func" => self.function(draft),
            "stablehlo.constant" | "sdy.constant" => self.constant(draft),
            "stablehlo.while" => self.while_loop(draft),
            "stablehlo.reduce" => self.reduce(draft),
            "sdy.manual_computation" => self.manual_computation(draft),
            "sdy.mesh" => {
                draft.set("sym_name", self.attribute()?);
                self.input.expect("=")?;
                draft.set("mesh", self.mesh()?);
                self.optional_attributes(draft)
            }
            name => {
                // Only an op that ends its block can lack a signature.
                while ![":", "loc(", "}"].iter().any(|end| self.input.peek(end)) {
                    self.item(name, draft)?;
                }
                self.signature(draft)
            }
        }
    }

    fn item(&mut self, op: &str, draft: &mut Draft) -> Result<()> {
        let input = &mut self.input;
        if input.eat(",") || input.eat("(") || input.eat(")") {
            Ok(())
        } else if input.peek("%") {
            self.value().map(|operand| draft.op.operands.push(operand))
        } else if input.peek("{") {
            self.optional_attributes(draft)
        } else if input.peek("@") {
            let role = if op == "func.call" { "callee" } else { "call_target_name" };
            self.attribute().map(|symbol| draft.set(role, symbol))
        } else if input.peek("\"") {
            self.attribute().map(|name| draft.set("name", name))
        } else if input.peek("<") {
            self.sharding().map(|sharding| draft.set("sharding", sharding))
        } else if input.peek("[") && op == "stablehlo.slice" {
            self.slice_bounds(draft)
        } else if input.eat("[") {
            draft.set("index", Attr::Integer(input.number()?));
            input.expect("]")
        } else {
            self.keyword(draft)
        }
    }

    fn keyword(&mut self, draft: &mut Draft) -> Result<()> {
        let name = self.input.word()?;
        if !self.input.eat("=") {
            // A comparison has its direction before its operands, and its type after them.
            let is_direction = draft.op.operands.is_empty();
            draft.set(
                if is_direction { "comparison_direction" } else { "compare_type" },
                Attr::string(name),
            );
            return Ok(());
        }
        match name {
            "dim_numbers" => draft.set(name, self.convolution_dimensions()?),
            "batching_dims" | "contracting_dims" => {
                let role = name.trim_end_matches("_dims");
                draft.set(&format!("lhs_{role}_dimensions"), self.attribute()?);
                self.input.expect("x")?;
                draft.set(&format!("rhs_{role}_dimensions"), self.attribute()?);
            }
            "format" => {
                for (mark, role) in [("e", "exponent_bits"), ("m", "mantissa_bits")] {
                    self.input.expect(mark)?;
                    draft.set(role, Attr::Integer(self.input.number()?));
                }
            }
            _ => draft.set(name, self.untyped_attribute()?),
        }
        Ok(())
    }

    /// `[start:limit:stride, ...]`
    fn slice_bounds(&mut self, draft: &mut Draft) -> Result<()> {
        let bounds = self.list("[", "]", |parser| {
            let start = parser.input.number()?;
            parser.input.expect(":")?;
            Ok([
                start,
                parser.input.number()?,
                if parser.input.eat(":") { parser.input.number()? } else { 1 },
            ])
        })?;
        for (index, name) in ["start_indices", "limit_indices", "strides"].into_iter().enumerate() {
            draft.set(name, Attr::List(bounds.iter().map(|it| Attr::Integer(it[index])).collect()));
        }
        Ok(())
    }

    /// A function, or a module, which has no signature.
    fn function(&mut self, draft: &mut Draft) -> Result<()> {
        let _visibility = self.input.eat("public") || self.input.eat("private");
        if self.input.peek("@") {
            draft.set("sym_name", self.attribute()?);
        }
        let (mut arguments, mut results) = (Vec::new(), Vec::new());
        if self.input.peek("(") {
            arguments = self.list("(", ")", Self::argument)?;
        }
        if self.input.eat("->") {
            match self.input.peek("(") {
                true => results = self.list("(", ")", Self::type_with_attributes)?,
                false => drop(self.ty()?),
            }
        }
        let (arguments, argument_attributes): (_, Vec<_>) = arguments.into_iter().unzip();
        draft.set("arg_attrs", Attr::List(argument_attributes.into()));
        draft.set("res_attrs", Attr::List(results.into_iter().map(|(_, attrs)| attrs).collect()));
        self.keyword_attributes(draft)?;
        self.region(arguments).map(|body| draft.op.regions.push(body))
    }

    fn keyword_attributes(&mut self, draft: &mut Draft) -> Result<()> {
        if self.input.eat("attributes") { self.optional_attributes(draft) } else { Ok(()) }
    }

    fn constant(&mut self, draft: &mut Draft) -> Result<()> {
        self.optional_attributes(draft)?;
        let start = self.input;
        draft.set("value", self.attribute()?);
        // The literal may be stored in a wider type than the one written, so read that again.
        self.input = start;
        self.input.word()?;
        self.input.skip_group()?;
        self.signature(draft)
    }

    /// `(%carried = %initial, ...) : types cond {...} do {...}`
    fn while_loop(&mut self, draft: &mut Draft) -> Result<()> {
        let carried = self.list("(", ")", |parser| {
            parser.input.expect("%")?;
            let name = parser.input.word()?;
            parser.input.expect("=")?;
            Ok((name, parser.value()?))
        })?;
        draft.op.operands = carried.iter().map(|&(_, initial)| initial).collect();
        self.signature(draft)?;
        self.keyword_attributes(draft)?;
        for keyword in ["cond", "do"] {
            self.input.expect(keyword)?;
            let typed = carried.iter().zip(&draft.types);
            let arguments =
                typed.map(|((name, _), ty)| (self.define(name, [ty.clone()]).start, 0)).collect();
            draft.op.regions.push(self.region(arguments)?);
        }
        Ok(())
    }

    /// `(%input init: %init), ... applies op across dimensions = [...] : signature`, or the same
    /// without `applies` and then `reducer(%a: type, %b: type) ... {...}`.
    fn reduce(&mut self, draft: &mut Draft) -> Result<()> {
        let mut inits = Vec::new();
        while self.input.eat("(") {
            draft.op.operands.push(self.value()?);
            self.input.expect("init:")?;
            inits.push(self.value()?);
            self.input.expect(")")?;
            self.input.eat(",");
        }
        draft.op.operands.extend_from_slice(&inits);
        let applied = self.input.eat("applies").then(|| self.input.word()).transpose()?;
        self.input.expect("across")?;
        self.keyword(draft)?;
        self.optional_attributes(draft)?;
        self.signature(draft)?;
        let body = match (applied, inits.first()) {
            (Some(op), Some(&init)) => self.combiner(op, self.value_types[init as usize].clone()),
            _ => {
                self.input.expect("reducer")?;
                let mut pairs = Vec::new();
                while self.input.peek("(") {
                    pairs.push(self.list("(", ")", |parser| Ok(parser.argument()?.0))?);
                }
                let side =
                    |index: usize| pairs.iter().filter_map(move |pair| pair.get(index).copied());
                self.region(side(0).chain(side(1)).collect())?
            }
        };
        draft.op.regions.push(body);
        Ok(())
    }

    fn combiner(&mut self, op: &str, scalar: Type) -> Block {
        let first: ValueId = self.define("", [scalar.clone(), scalar.clone(), scalar]).start;
        let operation = |name: &str, operands: &[ValueId], results: &[ValueId]| Operation {
            name: name.into(),
            operands: operands.into(),
            results: results.into(),
            ..Operation::default()
        };
        Block {
            arguments: vec![(first, 0), (first + 1, 0)],
            operations: vec![
                operation(op, &[first, first + 1], &[first + 2]),
                operation("stablehlo.return", &[first + 2], &[]),
            ],
        }
    }

    fn manual_computation(&mut self, draft: &mut Draft) -> Result<()> {
        draft.op.operands = self.list("(", ")", Self::value)?.into();
        for name in ["in_shardings", "out_shardings", "manual_axes"] {
            self.input.expect(name)?;
            self.input.expect("=")?;
            draft.set(
                name,
                if name == "manual_axes" { self.manual_axes()? } else { self.shardings()? },
            );
        }
        let arguments = self.list("(", ")", |parser| Ok(parser.argument()?.0))?;
        draft.op.regions.push(self.region(arguments)?);
        self.optional_attributes(draft)?;
        self.signature(draft)
    }
}
