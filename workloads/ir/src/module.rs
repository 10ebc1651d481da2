//! The arenas of a program. Analyses keep their results in side tables keyed by these ids.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, SecondaryMap, entity_impl};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::mosaic::Mosaic;
use crate::{Dictionary, Kernel, Layout, Mesh, OpKind, Sharding, TensorType};

/// A whole program. Index it with an [`OpId`], a [`RegionId`] or a [`LocationId`] for that item,
/// and with a [`Value`] for its type.
#[derive(Clone, Debug)]
pub struct Module {
    /// JAX's name for the program, such as `jit_train_step`.
    pub name: String,
    pub main: RegionId,
    /// One for each of `main`'s parameters.
    pub parameters: Vec<Port>,
    /// One for each of `main`'s results.
    pub results: Vec<Port>,
    pub partition_count: usize,
    pub replica_count: usize,
    pub meshes: Vec<Arc<Mesh>>,
    pub values: PrimaryMap<Value, TensorType>,
    pub ops: PrimaryMap<OpId, Op>,
    pub regions: PrimaryMap<RegionId, Region>,
    pub locations: PrimaryMap<LocationId, Location>,
    /// Shardings that the program states for ops' results. Those of `main` are in its ports.
    pub shardings: SecondaryMap<Value, Option<Arc<Sharding>>>,
    /// XLA's frontend attributes, such as `_xla_buffer_placement`, for the ops that have some.
    pub frontend_attributes: FxHashMap<OpId, Arc<Dictionary>>,
    /// The work of the custom calls and composites that run as one kernel.
    pub kernels: FxHashMap<OpId, Arc<Kernel>>,
    /// The bodies of the custom calls that are Pallas kernels.
    pub mosaics: FxHashMap<OpId, Arc<Mosaic>>,
    /// The TPU compiler has been over it: it is per-device code, fused, laid out and in order.
    pub is_optimized: bool,
    /// The layouts of an optimized program's values.
    pub layouts: SecondaryMap<Value, Option<Arc<Layout>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(u32);
entity_impl!(OpId, "op");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RegionId(u32);
entity_impl!(RegionId, "region");

/// The default id is the unknown location, which every module has.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LocationId(u32);
entity_impl!(LocationId, "loc");

#[derive(Clone, Debug)]
pub struct Op {
    pub kind: OpKind,
    pub operands: SmallVec<[Value; 3]>,
    pub results: SmallVec<[Value; 2]>,
    pub regions: SmallVec<[RegionId; 2]>,
    pub location: LocationId,
}

/// One block of ops in execution order. Its ops and results may use values of enclosing regions.
#[derive(Clone, Debug, Default)]
pub struct Region {
    pub parameters: Vec<Value>,
    pub ops: Vec<OpId>,
    pub results: Vec<Value>,
}

/// What a program says about one of its parameters or results.
#[derive(Clone, Debug, Default)]
pub struct Port {
    /// The path that the user knows it by, such as `params['embed']`; may be empty.
    pub name: String,
    pub sharding: Option<Arc<Sharding>>,
    pub memory: MemoryKind,
    /// A layout that the user asked for, in XLA's text: `{0,1}` or `{1,0:T(8,128)}`. Or
    /// [`Self::AUTOMATIC_LAYOUT`].
    pub layout: Option<String>,
    /// The caller gives this parameter's buffer up.
    pub donated: bool,
    /// The result that takes this donated parameter's buffer, if the program names one.
    pub aliased_result: Option<usize>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum MemoryKind {
    #[default]
    Device,
    PinnedHost,
    UnpinnedHost,
}

/// Where an op comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// The name stack, such as `jit(step)/jvp(Decoder)/dot_general`; may be empty.
    pub name: Arc<str>,
    /// The innermost frame of the user's own code; empty when unknown.
    pub file: Arc<str>,
    pub line: u32,
    /// The file and line of the user's next frame outwards.
    pub caller: Option<(Arc<str>, u32)>,
}

impl Port {
    /// Leaves the layout to the compiler, which need not choose the default.
    pub const AUTOMATIC_LAYOUT: &str = "auto";
}

impl Module {
    /// A module whose `main` is empty.
    pub fn new(name: &str) -> Self {
        let mut regions = PrimaryMap::new();
        Self {
            name: name.to_owned(),
            main: regions.push(Region::default()),
            parameters: Vec::new(),
            results: Vec::new(),
            partition_count: 1,
            replica_count: 1,
            meshes: Vec::new(),
            values: PrimaryMap::new(),
            ops: PrimaryMap::new(),
            regions,
            locations: [Location::default()].into_iter().collect(),
            shardings: SecondaryMap::new(),
            frontend_attributes: FxHashMap::default(),
            kernels: FxHashMap::default(),
            mosaics: FxHashMap::default(),
            is_optimized: false,
            layouts: SecondaryMap::new(),
        }
    }

    pub fn parameter_types(&self) -> impl ExactSizeIterator<Item = &TensorType> {
        self[self.main].parameters.iter().map(|&value| &self[value])
    }

    pub fn result_types(&self) -> impl ExactSizeIterator<Item = &TensorType> {
        self[self.main].results.iter().map(|&value| &self[value])
    }

    /// Visits the ops of `region` and of the regions inside it, each op before its regions.
    pub fn walk<'a>(&'a self, region: RegionId, visit: &mut impl FnMut(OpId, &'a Op)) {
        for &id in &self[region].ops {
            visit(id, &self[id]);
            for &inner in &self[id].regions {
                self.walk(inner, visit);
            }
        }
    }

    /// The op that defines each value; `None` for a region's parameter.
    pub fn definitions(&self) -> SecondaryMap<Value, Option<OpId>> {
        let mut definitions = SecondaryMap::with_capacity(self.values.len());
        for (id, op) in &self.ops {
            for &result in &op.results {
                definitions[result] = Some(id);
            }
        }
        definitions
    }

    /// Names an op for a message: `dot_general at model.py:88`.
    pub fn describe(&self, op: OpId) -> String {
        let (name, location) = (self[op].kind.name(), &self[self[op].location]);
        if location.file.is_empty() { name.to_owned() } else { format!("{name} at {location}") }
    }
}

impl Index<Value> for Module {
    type Output = TensorType;

    #[inline]
    fn index(&self, value: Value) -> &TensorType {
        &self.values[value]
    }
}

impl Index<OpId> for Module {
    type Output = Op;

    #[inline]
    fn index(&self, op: OpId) -> &Op {
        &self.ops[op]
    }
}

impl Index<RegionId> for Module {
    type Output = Region;

    #[inline]
    fn index(&self, region: RegionId) -> &Region {
        &self.regions[region]
    }
}

impl Index<LocationId> for Module {
    type Output = Location;

    #[inline]
    fn index(&self, location: LocationId) -> &Location {
        &self.locations[location]
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.file {
            "" => write!(f, "an unknown line"),
            file => write!(f, "{file}:{}", self.line),
        }
    }
}
