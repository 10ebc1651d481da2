//! Gives an MLIR document its meaning as a StableHLO program with Shardy's annotations.
//!
//! Calls are inlined and tuples flattened on the way, and each op is attributed to the innermost
//! line of the user's own code.

mod collectives;
mod ops;
mod ports;
mod shardy;

pub(crate) use shardy::Meshes;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tpusim_ir::{
    BinaryOp, Builder, Composite, EntityRef, LocationId, Module, OpKind, RegionId, TensorType,
    Value,
};

use crate::error::{ImportError, Result, check_depth, malformed, unsupported};
use crate::mlir::{Attr, Block, Document, Operation, Source, Type, ValueId};

/// Inlining can multiply a program's size; this bounds the result.
const MAX_INLINED_OPS: usize = 1 << 24;

pub(crate) fn lower(document: &Document) -> Result<Module> {
    let root = &document.root;
    let symbols = root.regions.first().map_or(&[][..], |body| &body.operations);
    let mut lowering = Lowering {
        document,
        builder: Builder::new(root.get("sym_name").map_or(Ok("main"), Attr::text)?),
        functions: FxHashMap::default(),
        meshes: Meshes::default(),
        values: vec![None; document.value_types.len()],
        location_ids: FxHashMap::default(),
        sources: vec![Source::default()],
        visited: 0,
    };
    lowering.declare(symbols)?;
    let main = lowering.function("main")?;
    let module = &mut lowering.builder.module;
    module.partition_count = root.get("mhlo.num_partitions").map_or(Ok(1), Attr::natural)?;
    module.replica_count = root.get("mhlo.num_replicas").map_or(Ok(1), Attr::natural)?;
    collectives::check_device_count(module)?;

    let results = lowering.parameters_and_body(body_of(main)?, Frame::default())?;
    let mut module = lowering.builder.finish(&results);
    ports::describe(&mut module, main, document, &lowering.meshes)?;
    module.meshes = lowering.meshes.into_declared();
    module.synchronous_ops().into_iter().for_each(|(op, kind)| module.ops[op].kind = kind);
    module.verify()?;
    crate::mosaic::read_kernels(&mut module).into_iter().next().map_or(Ok(module), Err)
}

struct Lowering<'a> {
    document: &'a Document,
    builder: Builder,
    functions: FxHashMap<&'a str, &'a Operation>,
    meshes: Meshes,
    /// What each of the document's values stands for. A function's entries are overwritten each
    /// time that it is inlined.
    values: Vec<Option<Leaves>>,
    location_ids: FxHashMap<(LocationId, u32), LocationId>,
    /// By `LocationId`.
    sources: Vec<Source>,
    visited: usize,
}

/// The arrays of a value: one, unless it is a tuple.
type Leaves = SmallVec<[Value; 4]>;

#[derive(Clone, Copy, Default)]
struct Frame {
    /// The op that the names and lines of this code are relative to.
    caller: LocationId,
    depth: usize,
}

impl<'a> Lowering<'a> {
    fn declare(&mut self, symbols: &'a [Operation]) -> Result<()> {
        for symbol in symbols {
            match plain_name(&symbol.name) {
                "func" => drop(self.functions.insert(symbol.require("sym_name")?.text()?, symbol)),
                "sdy.mesh" => self.meshes.declare(symbol)?,
                _ => return unsupported(format!("{} at the top of a module", symbol.name)),
            }
        }
        Ok(())
    }

    fn function(&self, name: &str) -> Result<&'a Operation> {
        let function = self.functions.get(name).copied();
        function.map_or_else(|| malformed(format!("it has no function @{name}")), Ok)
    }

    fn region(&mut self, block: &'a Block, frame: Frame) -> Result<RegionId> {
        let location = self.builder.location;
        self.builder.open_region();
        let results = self.parameters_and_body(block, frame)?;
        self.builder.location = location;
        Ok(self.builder.close_region(&results))
    }

    fn parameters_and_body(&mut self, block: &'a Block, frame: Frame) -> Result<Leaves> {
        let types = self.leaf_types(block.arguments.iter().map(|argument| argument.0))?;
        let parameters: Leaves = types.into_iter().map(|ty| self.builder.parameter(ty)).collect();
        self.inline(block, &parameters, frame)
    }

    /// Lowers a block into the open region, and returns what it returns.
    fn inline(&mut self, block: &'a Block, arguments: &[Value], frame: Frame) -> Result<Leaves> {
        check_depth(frame.depth)?;
        self.bind(block.arguments.iter().map(|argument| argument.0), arguments)?;
        let Some((terminator, body)) = block.operations.split_last() else {
            return malformed("a region is empty");
        };
        self.visited += block.operations.len();
        if self.visited > MAX_INLINED_OPS {
            let problem = format!("it has more than {MAX_INLINED_OPS} ops once calls are inlined");
            return Err(ImportError::Limit(problem));
        }
        for op in body {
            let location = self.locate(op.location, frame.caller);
            self.builder.location = location;
            self.operation(op, frame).map_err(|error| self.place(error, location))?;
        }
        self.operands(terminator)
    }

    fn operation(&mut self, op: &'a Operation, frame: Frame) -> Result<()> {
        let operands = self.operands(op)?;
        let nested = Frame { depth: frame.depth + 1, ..frame };
        let called = Frame { caller: self.builder.location, ..nested };
        let results = match plain_name(&op.name) {
            "builtin.unrealized_conversion_cast" | "tuple" | "sdy.propagation_barrier" => operands,
            "get_tuple_element" => self.tuple_element(op, &operands)?,
            "constant" | "sdy.constant" => self.constant(op)?,
            "chlo.square" => {
                self.emit(op, OpKind::Binary(BinaryOp::Multiply), &operands.repeat(2), &[])?
            }
            "call" => {
                let callee = self.function(op.require("callee")?.text()?)?;
                self.inline(body_of(callee)?, &operands, called)?
            }
            "composite" => {
                let callee = self.function(op.require("decomposition")?.text()?)?;
                let composite = Composite {
                    name: op.require("name")?.text()?.to_owned(),
                    attributes: ops::dictionary(op.get("composite_attributes"))?,
                };
                let regions = [self.region(body_of(callee)?, called)?];
                self.emit(op, OpKind::Composite(Box::new(composite)), &operands, &regions)?
            }
            name => {
                let kind = self.kind(name, op, &operands)?;
                let frame =
                    if matches!(kind, OpKind::ManualComputation(_)) { called } else { nested };
                let mut blocks: Vec<&Block> = op.regions.iter().collect();
                for callee in op.get("called_computations").map_or(Ok(&[][..]), Attr::list)? {
                    blocks.push(body_of(self.function(callee.text()?)?)?);
                }
                let regions = blocks.into_iter().map(|block| self.region(block, frame));
                let regions = regions.collect::<Result<SmallVec<[_; 2]>>>()?;
                // The shape that `rng` takes as an operand is its result's.
                let kept = if matches!(kind, OpKind::Rng(_)) { 2 } else { usize::MAX };
                self.emit(op, kind, &operands[..kept.min(operands.len())], &regions)?
            }
        };
        self.bind(op.results.iter().copied(), &results)
    }

    fn emit(
        &mut self,
        op: &Operation,
        kind: OpKind,
        operands: &[Value],
        regions: &[RegionId],
    ) -> Result<Leaves> {
        let types = self.leaf_types(op.results.iter().copied())?;
        let id = self.builder.op(kind, operands, types, regions);
        let module = &mut self.builder.module;
        let results = Leaves::from_slice(&module[id].results);
        if let Some(shardings) = op.get("sdy.sharding") {
            for (sharding, &result) in shardings.list()?.iter().zip(&results) {
                module.shardings[result] =
                    Some(self.meshes.sharding(sharding, module[result].rank())?);
            }
        }
        if let attributes @ Some(_) = op.get("mhlo.frontend_attributes") {
            module.frontend_attributes.insert(id, Arc::new(ops::dictionary(attributes)?));
        }
        Ok(results)
    }

    /// A literal that is stored in a wider type than the result's is converted by an op.
    fn constant(&mut self, op: &Operation) -> Result<Leaves> {
        let (stored, kind) = match op.require("value")? {
            Attr::Tensor(ty, literal) => (TensorType::clone(ty), OpKind::Constant(literal.clone())),
            Attr::Other(what) => return unsupported(&**what),
            _ => return malformed("a constant's value is not a tensor"),
        };
        if self.leaf_types(op.results.iter().copied())?.contains(&stored) {
            return self.emit(op, kind, &[], &[]);
        }
        let wide = self.builder.typed(kind, &[], stored);
        self.emit(op, OpKind::Convert, &[wide], &[])
    }

    fn tuple_element(&self, op: &Operation, leaves: &[Value]) -> Result<Leaves> {
        let index: usize = op.require("index")?.natural()?;
        let tuple = op.operands.first().map(|&id| &self.document.value_types[id as usize]);
        let mut before = SmallVec::new();
        match tuple {
            Some(Type::Tuple(elements)) if index < elements.len() => {
                elements[..index].iter().try_for_each(|ty| flatten(ty, &mut before))?;
            }
            _ => return malformed(format!("the operand has no tuple element {index}")),
        }
        let count = self.leaf_types(op.results.iter().copied())?.len();
        Ok(leaves.iter().skip(before.len()).take(count).copied().collect())
    }

    fn operands(&self, op: &Operation) -> Result<Leaves> {
        let mut leaves = Leaves::new();
        for &operand in &op.operands {
            match &self.values[operand as usize] {
                Some(values) => leaves.extend_from_slice(values),
                None => return malformed(format!("{} uses a value before it is defined", op.name)),
            }
        }
        Ok(leaves)
    }

    fn bind(&mut self, ids: impl Iterator<Item = ValueId>, mut leaves: &[Value]) -> Result<()> {
        for id in ids {
            let count = match self.document.value_types[id as usize] {
                Type::Tuple(_) => self.leaf_types([id].into_iter())?.len(),
                _ => 1,
            };
            let Some((own, rest)) = leaves.split_at_checked(count) else {
                return malformed("a function or tuple has the wrong number of values");
            };
            self.values[id as usize] = Some(own.into());
            leaves = rest;
        }
        Ok(())
    }

    fn leaf_types(&self, ids: impl Iterator<Item = ValueId>) -> Result<SmallVec<[TensorType; 1]>> {
        let mut types = SmallVec::new();
        for id in ids {
            flatten(&self.document.value_types[id as usize], &mut types)?;
        }
        Ok(types)
    }

    fn locate(&mut self, own: u32, caller: LocationId) -> LocationId {
        *self.location_ids.entry((caller, own)).or_insert_with(|| {
            let caller = &self.sources[caller.index()];
            let mut source = self.document.locations[own as usize].clone().called_from(caller);
            source.location.name = match (&*caller.location.name, &*source.location.name) {
                ("", _) => source.location.name,
                (_, "") => caller.location.name.clone(),
                (outer, inner) => format!("{outer}/{inner}").into(),
            };
            self.sources.push(source.clone());
            self.builder.module.locations.push(source.location)
        })
    }

    /// Adds the source line to an error that has none yet.
    fn place(&self, error: ImportError, location: LocationId) -> ImportError {
        const MARK: &str = " (from ";
        let location = &self.builder.module[location];
        match error {
            ImportError::Unsupported(what) if !location.file.is_empty() && !what.contains(MARK) => {
                ImportError::Unsupported(format!("{what}{MARK}{location})"))
            }
            other => other,
        }
    }
}

/// A StableHLO or `func` op's name without dialect and version; any other op's whole name.
fn plain_name(name: &str) -> &str {
    match name.split_once('.') {
        Some(("vhlo", versioned)) => versioned.rsplit_once("_v").map_or(versioned, |parts| parts.0),
        Some(("stablehlo" | "func", plain)) => plain,
        _ => name,
    }
}

fn body_of(function: &Operation) -> Result<&Block> {
    function.regions.first().map_or_else(|| malformed("a function has no body"), Ok)
}

fn flatten(ty: &Type, leaves: &mut SmallVec<[TensorType; 1]>) -> Result<()> {
    /// Tuples share their element types, so a short file can describe a huge one.
    const MAX_LEAVES: usize = 1 << 20;
    match ty {
        Type::Tensor(ty) => leaves.push(TensorType::clone(ty)),
        Type::Tuple(_) if leaves.len() > MAX_LEAVES => {
            return Err(ImportError::Limit(format!("a tuple holds over {MAX_LEAVES} arrays")));
        }
        Type::Tuple(elements) => elements.iter().try_for_each(|ty| flatten(ty, leaves))?,
        Type::Other(name) => return unsupported(&**name),
        _ => return unsupported("a value that is not a tensor"),
    }
    Ok(())
}
