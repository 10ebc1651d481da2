//! Shardy's meshes, shardings and manual computations.

use std::cell::RefCell;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::{AxisRef, DimensionSharding, ManualComputation, Mesh, MeshAxis, Sharding};

use super::Lowering;
use crate::error::{Result, malformed, unsupported};
use crate::groups::{MAX_DEVICES, are_apart, groups_along, sub_axis};
use crate::mlir::{Attr, Operation, Type, natural};

pub(super) const GSPMD: &str =
    "a program sharded for GSPMD (leave jax_use_shardy_partitioner on, as it is by default)";

#[derive(Default)]
pub(crate) struct Meshes {
    declared: Vec<(String, Arc<Mesh>)>,
    /// By the attribute's address and the rank: a program repeats a few shardings many times.
    shardings: RefCell<FxHashMap<(*const Attr, usize), Arc<Sharding>>>,
}

impl Meshes {
    pub fn declare(&mut self, op: &Operation) -> Result<()> {
        self.declare_as(op.require("sym_name")?.text()?, op.require("mesh")?).map(drop)
    }

    pub fn declare_as(&mut self, name: &str, mesh: &Attr) -> Result<Arc<Mesh>> {
        let mesh = self.mesh(mesh)?;
        self.declared.push((name.to_owned(), mesh.clone()));
        Ok(mesh)
    }

    pub fn into_declared(self) -> Vec<Arc<Mesh>> {
        self.declared.into_iter().map(|(_, mesh)| mesh).collect()
    }

    pub fn sharding(&self, attr: &Attr, rank: usize) -> Result<Arc<Sharding>> {
        if let Attr::Other(what) = attr {
            return unsupported(&**what);
        }
        let key = (attr.list()?.as_ptr(), rank);
        if let Some(known) = self.shardings.borrow().get(&key) {
            return Ok(known.clone());
        }
        let [mesh, dims, replicated] = attr.fields()?;
        let mesh = self.mesh(mesh)?;
        let mut dims: Vec<_> =
            dims.list()?.iter().map(|dim| dimension(&mesh, dim)).try_collect()?;
        if dims.iter().all(|dim| dim.axes.is_empty()) {
            // A sharding on one device, or of a token, does not list the array's dimensions.
            dims.resize(rank, DimensionSharding::default());
        }
        let unreduced = attr.list()?.get(3).map_or(Ok(Vec::new()), |it| axes(&mesh, it))?;
        let sharding = Sharding { dims, replicated: axes(&mesh, replicated)?, unreduced, mesh };
        if !are_apart(&sharding.axes().collect_vec()) {
            return malformed(format!("the sharding {sharding} uses an axis twice"));
        }
        Ok(self.shardings.borrow_mut().entry(key).or_insert(Arc::new(sharding)).clone())
    }

    /// Replica groups that are stated as axes of a mesh.
    pub fn groups(&self, attr: &Attr) -> Result<Vec<Vec<u32>>> {
        let [mesh, along] = attr.fields()?;
        let mesh = self.mesh(mesh)?;
        let groups = groups_along(&mesh, &axes(&mesh, along)?);
        groups.map_or_else(|| malformed("a collective's groups use an axis twice"), Ok)
    }

    fn mesh(&self, attr: &Attr) -> Result<Arc<Mesh>> {
        if let Ok(symbol) = attr.text() {
            let declared = self.declared.iter().find(|(name, _)| name == symbol);
            return declared.map_or_else(
                || malformed(format!("it has no mesh @{symbol}")),
                |it| Ok(it.1.clone()),
            );
        }
        let [axes, ids] = attr.fields()?;
        let axis = |axis: &Attr| {
            let [name, size] = axis.fields()?;
            Ok(MeshAxis { name: name.text()?.to_owned(), size: size.natural()? })
        };
        let ids = if ids.is_present() { ids.integers()? } else { Vec::new() };
        let mesh = Mesh {
            axes: axes.list()?.iter().map(axis).collect::<Result<_>>()?,
            partitions: ids.into_iter().map(natural).try_collect()?,
        };
        let size = mesh.axes.iter().try_fold(1usize, |size, axis| size.checked_mul(axis.size));
        let is_permutation =
            |size: usize| mesh.partitions.iter().copied().sorted().eq(0..size as u32);
        match size {
            Some(size @ 1..=MAX_DEVICES)
                if mesh.axes.is_empty() || mesh.partitions.is_empty() || is_permutation(size) =>
            {
                Ok(Arc::new(mesh))
            }
            _ => malformed(format!("{mesh} is not a possible mesh")),
        }
    }
}

impl Lowering<'_> {
    pub(super) fn manual(&self, op: &Operation) -> Result<ManualComputation> {
        let shardings = |name: &str, values: &[u32]| -> Result<Vec<_>> {
            let rank = |id: u32| match &self.document.value_types[id as usize] {
                Type::Tensor(ty) => ty.rank(),
                _ => 0,
            };
            let attrs = op.require(name)?.list()?.iter().zip(values);
            attrs.map(|(attr, &id)| self.meshes.sharding(attr, rank(id))).collect()
        };
        let in_shardings = shardings("in_shardings", &op.operands)?;
        let out_shardings = shardings("out_shardings", &op.results)?;
        // A body with neither operands nor results names no mesh of its own.
        let own = in_shardings.iter().chain(&out_shardings).map(|sharding| &sharding.mesh);
        let mut meshes = own.chain(self.meshes.declared.iter().map(|(_, mesh)| mesh));
        let names: Vec<&str> =
            op.require("manual_axes")?.list()?.iter().map(Attr::text).try_collect()?;
        let indices = |mesh: &Arc<Mesh>| {
            names.iter().map(|name| Some(mesh.axis_named(name)?.axis as usize)).collect()
        };
        match meshes.find_map(indices) {
            Some(manual_axes) => Ok(ManualComputation { in_shardings, out_shardings, manual_axes }),
            None => malformed(format!("no mesh has the manual axes {names:?}")),
        }
    }
}

fn dimension(mesh: &Mesh, attr: &Attr) -> Result<DimensionSharding> {
    let [along, is_closed, priority] = attr.fields()?;
    Ok(DimensionSharding {
        axes: axes(mesh, along)?.into(),
        open: !is_closed.boolean()?,
        priority: priority.is_present().then(|| priority.natural()).transpose()?,
    })
}

fn axes(mesh: &Mesh, attr: &Attr) -> Result<Vec<AxisRef>> {
    let axis = |attr: &Attr| {
        let [name, part] = attr.fields()?;
        let name = name.text()?;
        let Some(whole) = mesh.axis_named(name) else {
            return malformed(format!("the mesh {mesh} has no axis {name:?}"));
        };
        if !part.is_present() {
            return Ok(whole);
        }
        let [pre_size, size] = part.fields()?;
        let (pre_size, size) = (pre_size.natural()?, size.natural()?);
        sub_axis(whole, pre_size, size)
            .map_or_else(|| malformed(format!("({pre_size}){size} is not a part of {name:?}")), Ok)
    };
    attr.list()?.iter().map(axis).collect()
}
