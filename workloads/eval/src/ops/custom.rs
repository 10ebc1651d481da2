//! The custom calls that JAX emits for a TPU, and the composites that have kernels of their own.

use smallvec::smallvec;
use tpusim_ir::xla::ANNOTATIONS;
use tpusim_ir::{Attribute, Composite, CustomCall, DType, Op, TensorType};

use super::Lowering;
use super::sort::Order;
use crate::error::{Error, Result};
use crate::fused::{Element, class};
use crate::mosaic::Prepared;
use crate::plan::{Kernel, Op as Step, Role, Slot, Slots};

impl Lowering<'_> {
    pub(super) fn custom_call(
        &mut self,
        call: &CustomCall,
        op: &Op,
        x: &[Slot],
        types: &[TensorType],
    ) -> Result<Slots> {
        let config = |name: &str| {
            call.backend_config
                .as_ref()
                .and_then(Attribute::as_dictionary)
                .and_then(|config| config.get(name))
        };
        Ok(match (call.target.as_str(), x, types) {
            // `InspectSharding` also asks for a call into JAX, which a TPU plugin has no way to make.
            (target, _, _) if ANNOTATIONS.contains(&target) && target != "InspectSharding" => {
                x.into()
            }

            // It only keeps the compiler from dropping its operands.
            ("dce_sink", _, []) => Slots::new(),
            ("AllocateBuffer" | "CreateBuffer", [], _) => {
                types.iter().map(|ty| self.graph.splat(ty.clone(), 0)).collect()
            }
            ("ApproxTopK", _, [first, ..]) => {
                let rank = first.rank().min(self.graph[x[0]].rank());
                let dimension = config("reduction_dim")
                    .and_then(|dim| usize::try_from(dim.as_integer()?).ok())
                    .filter(|&dim| dim < rank)
                    .ok_or_else(|| {
                        Error::invalid("its reduction_dim is missing or out of range")
                    })?;
                self.sort(&x[..types.len()], dimension, op.regions[0], first.dims[dimension])?
            }
            ("Qr", &[a], [_, _]) => self.qr(a, types)?,
            ("ProductOfElementaryHouseholderReflectors", &[a, taus], [_]) => {
                smallvec![self.householder_product(a, taus)?]
            }
            ("LuDecomposition", &[a], [_, _, _]) => self.lu(a, types)?,
            ("Eigh", &[a], [_, _]) => {
                let mut flags = call
                    .backend_config
                    .as_ref()
                    .and_then(Attribute::as_str)
                    .unwrap_or_default()
                    .split(',')
                    .map(|flag| flag != "0");
                self.eigh(a, flags.next().unwrap_or(true), flags.next().unwrap_or(true))?
            }
            ("ragged_all_to_all", [_, _, _, _, _, _], [_]) => {
                smallvec![self.ragged_all_to_all(x, config("replica_groups"))?]
            }
            ("tpu_custom_call", _, _) => self.pallas_kernel(call, x, types)?,
            (target, _, _) => {
                return Err(Error::unimplemented(format!(
                    "the custom call `{target}` is not supported"
                )));
            }
        })
    }

    fn pallas_kernel(
        &mut self,
        call: &CustomCall,
        x: &[Slot],
        types: &[TensorType],
    ) -> Result<Slots> {
        let Some(kernel) = self.graph.source.and_then(|op| self.module.mosaics.get(&op)) else {
            return Err(Error::invalid("its Mosaic module cannot be read"));
        };
        let options = self.graph.options;
        if let steering @ [_, ..] = &x[..kernel.steering_operands()] {
            let run: Kernel = Box::new(|call| {
                call.observe_steering();
                Ok(())
            });
            self.graph.pinned(Step::Kernel { run, role: Role::Effect }, steering, &[], Vec::new());
        }
        let prepared = Prepared::new(kernel.clone(), &call.aliases, types, options)?;
        let run: Kernel = Box::new(move |call| prepared.run(call));
        Ok(if call.has_side_effect && types.iter().all(|ty| options.keeps(ty)) {
            self.graph.pinned(Step::Kernel { run, role: Role::Effect }, x, types, Vec::new())
        } else {
            self.graph.pure(Step::Kernel { run, role: Role::Function }, x, types, Vec::new())
        })
    }

    pub(super) fn composite(
        &mut self,
        composite: &Composite,
        op: &Op,
        x: &[Slot],
        types: &[TensorType],
    ) -> Result<Slots> {
        let own = match (composite.name.as_str(), x, types) {
            ("chlo.erf", &[x], [ty]) if ty.dtype.is_float() && self.graph[x] == *ty => {
                Some(smallvec![self.graph.element(Element::Erf, &[x], ty.dtype)?])
            }
            ("chlo.top_k", &[x], [values, places])
                if values.rank() > 0
                    && values.rank() == self.graph[x].rank()
                    && !self.graph[x].dtype.is_complex() =>
            {
                let mut results = self.top_k(x, values.dims[values.rank() - 1])?;
                results[1] = self.graph.convert(results[1], places.dtype)?;
                Some(results)
            }
            ("chlo.ragged_dot", &[lhs, rhs, sizes], [ty]) => self
                .ragged_dot([lhs, rhs, sizes], &composite.attributes, ty)?
                .map(|result| smallvec![result]),
            _ => None,
        };
        own.map_or_else(|| self.inline(op.regions[0], x), Ok)
    }

    fn top_k(&mut self, x: Slot, k: usize) -> Result<Slots> {
        let (ty, last) = (self.graph[x].clone(), self.graph[x].rank() - 1);
        let places = self.graph.iota(ty.with_dtype(DType::S32), last)?;
        let block = self.scalar_block(&[ty.with_dims(&[])], |this, value| {
            Ok(smallvec![this.graph.convert(value[0], class(ty.dtype))?])
        })?;
        Ok(self.sort_by(
            &[x, places],
            last,
            k,
            block,
            Some(vec![Order { descending: true, total: true }]),
        ))
    }
}
