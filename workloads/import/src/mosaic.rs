//! The Mosaic modules in `tpu_custom_call`, which is how Pallas kernels arrive.

mod control;
mod memory;
mod segment;
mod vector;

use std::rc::Rc;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::mosaic::{GridAxis, Instruction, Mosaic, Order, Origin, Register, Window};
use tpusim_ir::{Attribute, DType, Dims, Literal, Location, Module, OpKind, TensorType};

use crate::error::{ImportError, Result, malformed, unsupported};
use crate::mlir::{Attr, Block, Document, Operation, Type, ValueId, natural, read_bytecode};
use segment::Segment;

/// Fills in `module.mosaics`, and returns why the kernels that are left out could not be read.
pub(crate) fn read_kernels(module: &mut Module) -> Vec<ImportError> {
    let (mut known, mut errors) = (FxHashMap::default(), Vec::new());
    for (id, op) in &module.ops {
        let OpKind::CustomCall(call) = &op.kind else { continue };
        if call.target != "tpu_custom_call" {
            continue;
        }
        let config = call.backend_config.as_ref().and_then(Attribute::as_str).unwrap_or_default();
        let counts = [op.operands.len(), op.results.len()];
        let kernel = known.entry((config, counts)).or_insert_with(|| {
            let placed = |error| match error {
                ImportError::Unsupported(what) => {
                    ImportError::Unsupported(format!("{what}, in {},", module.describe(id)))
                }
                ImportError::Refused(why) => {
                    // JAX turns the location into a traceback.
                    let Location { file, line, .. } = &module[op.location];
                    let place = format!(r#"loc("pallas_call"("kernel"("{file}":{line}:0)))"#);
                    ImportError::Refused(format!(
                        "Mosaic failed to compile TPU kernel: {why}\n{place}"
                    ))
                }
                other => ImportError::Malformed(format!("{}: {other}", module.describe(id))),
            };
            read_kernel(config, counts).map(Arc::new).map_err(|it| errors.push(placed(it))).ok()
        });
        module.mosaics.extend(kernel.clone().map(|kernel| (id, kernel)));
    }
    errors
}

fn read_kernel(config: &str, counts: [usize; 2]) -> Result<Mosaic> {
    let config: serde_json::Value = serde_json::from_str(config)
        .or_else(|error| malformed(format!("its configuration is not JSON: {error}")))?;
    let call = &config["custom_call_config"];
    let body = BASE64_STANDARD.decode(call["body"].as_str().unwrap_or_default());
    let document = read_bytecode(&body.or_else(|error| malformed(error.to_string()))?)?;
    let mut kernel = Reader::new(&document).kernel(counts)?;
    // A dump writes 64-bit integers as strings.
    let count = |it: &serde_json::Value| it.as_u64().or_else(|| it.as_str()?.parse().ok());
    kernel.vmem_limit = count(&config["scoped_memory_configs"][0]["size"]);
    kernel.cost_estimate = call.get("cost_estimate").map(|cost| {
        ["flops", "transcendentals", "bytes_accessed"]
            .map(|it| count(&cost[it]).unwrap_or(0) as f64)
    });
    kernel.checks_semaphores = call["disable_semaphore_checks"] != true;
    kernel.checks_bounds = call["disable_bounds_checks"] != true;
    Ok(kernel)
}

/// A value's register has its number, unless it is only another name for one.
struct Reader<'a> {
    document: &'a Document,
    kernel: Mosaic,
    code: Vec<Instruction>,
    segment: Segment,
    aliases: FxHashMap<ValueId, Register>,
    literals: FxHashMap<ValueId, Literal>,
    /// The uses of each value that no computation has taken in.
    uses: Vec<u32>,
    /// The memory that a view is of, if nothing else can reach that memory.
    roots: FxHashMap<Register, usize>,
    /// The last scratch memory in scope.
    stack: Option<usize>,
}

impl<'a> Reader<'a> {
    fn new(document: &'a Document) -> Self {
        fn count(op: &Operation, uses: &mut [u32]) {
            op.operands.iter().for_each(|&operand| uses[operand as usize] += 1);
            op.regions.iter().flat_map(|block| &block.operations).for_each(|op| count(op, uses));
        }
        let mut uses = vec![0; document.value_types.len()];
        count(&document.root, &mut uses);
        let kernel = Mosaic { register_count: uses.len(), ..Mosaic::default() };
        let (code, segment, aliases, literals, roots) = Default::default();
        Self { document, kernel, code, segment, aliases, literals, uses, roots, stack: None }
    }

    fn kernel(mut self, [operands, results]: [usize; 2]) -> Result<Mosaic> {
        let functions = &region(&self.document.root, 0)?.operations;
        if functions.iter().any(|it| case(it, "tpu.core_type").is_some_and(|core| core != "tc")) {
            return unsupported("a SparseCore kernel");
        }
        let is_main =
            |it: &&Operation| it.get("tpu.core_type").or(it.get("scalar_prefetch")).is_some();
        let Ok(main) = functions.iter().filter(is_main).exactly_one() else {
            return unsupported("a Mosaic module that is not one kernel");
        };
        let (body, name) = (region(main, 0)?, self.document.root.get("sym_name"));
        self.kernel.name = name.map_or(Ok("kernel"), Attr::text)?.to_owned();
        self.grid(main, body)?;
        self.kernel.prefetched = main.get("scalar_prefetch").map_or(Ok(0), Attr::natural)?;

        let extents = self.kernel.steering_operands() - self.kernel.prefetched;
        let origins =
            (extents..operands).map(Origin::Operand).chain((0..results).map(Origin::Result));
        let (origins, arguments) =
            (origins.collect_vec(), &body.arguments[self.kernel.grid.len()..]);
        if arguments.len() < origins.len() || operands < self.kernel.steering_operands() {
            return malformed("the kernel's arguments do not match the call's");
        }
        for (index, &(argument, _)) in arguments.iter().enumerate() {
            self.declare(argument, origins.get(index).copied())?;
        }
        let windows = main.get("window_params").map_or(Ok(&[][..]), Attr::list)?;
        for (index, parameters) in (self.kernel.prefetched..origins.len()).zip(windows) {
            if let Some(symbol) = parameters.get("transform_indices") {
                let symbol = symbol.text()?;
                let is_named = |it: &&Operation| {
                    it.get("sym_name").is_some_and(|name| name.text().is_ok_and(|it| it == symbol))
                };
                let Some(function) = functions.iter().find(is_named) else {
                    return malformed(format!("its index map {symbol} is missing"));
                };
                self.window(index, parameters, region(function, 0)?)?;
            }
        }
        self.kernel.body = self.block(body, &[])?;
        Ok(self.kernel)
    }

    fn grid(&mut self, main: &Operation, body: &Block) -> Result<()> {
        let extents = main.get("iteration_bounds").map_or(Ok(Vec::new()), Attr::integers)?;
        let orders = main.get("dimension_semantics").map_or(Ok(&[][..]), Attr::list)?;
        for (axis, (extent, &(index, _))) in extents.into_iter().zip(&body.arguments).enumerate() {
            let order = orders.get(axis).and_then(inside).and_then(|order| order.parse().ok());
            let axis = GridAxis {
                extent: usize::try_from(extent).ok(),
                order: order.unwrap_or(Order::Arbitrary),
                index: index as Register,
                bound: self.temporary(),
            };
            self.kernel.grid.push(axis);
        }
        Ok(())
    }

    fn window(&mut self, memory: usize, parameters: &Attr, function: &Block) -> Result<()> {
        let Mosaic { grid, memories, .. } = &self.kernel;
        let mut axes = grid.iter().zip(&function.arguments);
        let moves = axes.any(|(axis, it)| axis.extent != Some(1) && self.uses[it.0 as usize] > 0);
        let shared =
            grid.iter().map(|axis| axis.index).chain(memories.iter().map(|it| it.register));
        self.aliases.extend(function.arguments.iter().map(|argument| argument.0).zip(shared));
        let rank = memories[memory].ty.rank();
        let indices = (0..rank).map(|_| self.temporary()).collect_vec();
        let padding = parameters.get("window_kind").map(lists).transpose()?;
        let padding = padding.and_then(|lists| lists.into_iter().next());
        if padding.as_ref().is_some_and(|padding| padding.len() != rank) {
            return malformed("a window's padding has another rank than its block");
        }
        let is_single = parameters.get("pipeline_mode").and_then(inside) == Some("synchronous");
        let window = Window {
            index_map: self.block(function, &indices)?,
            indices,
            padding,
            buffers: if moves && !is_single { 2 } else { 1 },
            is_restored: parameters.get("revisit_mode").and_then(inside) == Some("any"),
        };
        self.kernel.memories[memory].window = Some(window);
        self.roots.insert(self.kernel.memories[memory].register, memory);
        Ok(())
    }

    fn temporary(&mut self) -> Register {
        self.kernel.register_count += 1;
        self.kernel.register_count - 1
    }

    fn integer(&mut self, value: i64) -> Register {
        let register = self.temporary();
        self.kernel.constants.push((register, value));
        register
    }

    fn place(&self, value: ValueId) -> Register {
        self.aliases.get(&value).copied().unwrap_or(value as Register)
    }

    /// The type of a scalar or a vector.
    fn ty(&self, value: ValueId) -> Result<TensorType> {
        match &self.document.value_types[value as usize] {
            Type::Element(dtype) => Ok(TensorType::scalar(*dtype)),
            Type::Index => Ok(TensorType::scalar(DType::S64)),
            Type::Tensor(ty) => Ok(TensorType::clone(ty)),
            Type::Other(name) => unsupported(format!("a value of type {name}")),
            _ => malformed("a memory stands where a number belongs"),
        }
    }
}

/// Without `stable_mosaic.` and its dialect, where that tells nothing apart.
fn name(op: &Operation) -> &str {
    let name = op.name.strip_prefix("stable_mosaic.").unwrap_or(&op.name);
    name.strip_prefix("arith.").unwrap_or(name)
}

fn region(op: &Operation, index: usize) -> Result<&Block> {
    op.regions.get(index).map_or_else(|| malformed(format!("{} lacks a region", op.name)), Ok)
}

/// The first `N` of an op's operands or results, and the rest.
fn first<const N: usize>(values: &[ValueId]) -> Result<([ValueId; N], &[ValueId])> {
    let split = values.split_first_chunk().map(|(first, rest)| (*first, rest));
    split.map_or_else(|| malformed("an op of a kernel has too few operands or results"), Ok)
}

/// The first `N` groups of an op's operands.
fn groups<const N: usize>(op: &Operation) -> Result<[&[ValueId]; N]> {
    let (sizes, mut rest) = (op.require("operandSegmentSizes")?.integers()?, &op.operands[..]);
    let mut sizes = sizes.into_iter();
    Ok([(); N].map(|()| rest.split_off(..sizes.next().unwrap_or(0) as usize).unwrap_or_default()))
}

/// The `vmem` of `#tpu.memory_space<vmem>`.
fn inside(attr: &Attr) -> Option<&str> {
    let Attr::Other(text) = attr else { return None };
    Some(Rc::as_ref(text).split_once('<')?.1.rsplit_once('>')?.0)
}

fn case<'a>(op: &'a Operation, name: &str) -> Option<&'a str> {
    op.get(name).and_then(inside)
}

/// The lists of `#tpu.element_window<[0, 0], [0, 2]>`.
fn lists(attr: &Attr) -> Result<Vec<Dims>> {
    let list = |text: &str| -> Result<Dims> {
        let numbers = text.split([',', ' ', '[']).filter(|number| !number.is_empty());
        numbers.map(|it| it.parse().or_else(|_| malformed(format!("{it} is no size")))).collect()
    };
    inside(attr).unwrap_or_default().split_terminator(']').map(list).collect()
}

fn sizes(op: &Operation, name: &str) -> Result<Dims> {
    op.require(name)?.integers()?.into_iter().map(natural).collect()
}
