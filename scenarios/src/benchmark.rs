//! `[benchmark]`: one op, with its operands and its result in HBM.

mod chip;
mod collective;
mod flows;

use tpusim_core::{CollectiveKind, Fault, Hardware, Machine};
use tpusim_reports::Record;

use self::chip::OneOp;
use self::collective::{Collective, Exchange};
use self::flows::Flows;
use crate::{Origin, Problems, Reader};

pub(crate) enum Benchmark {
    Chip(OneOp),
    Collective(Collective),
    Flows(Flows),
}

#[derive(Clone, Copy)]
enum Op {
    Matmul,
    Copy,
    Collective(Exchange),
    Flows,
}

const OPS: &[(&str, Op)] = &[
    ("matmul", Op::Matmul),
    ("copy", Op::Copy),
    ("all_reduce", Op::Collective(Exchange::Even(CollectiveKind::AllReduce))),
    ("all_gather", Op::Collective(Exchange::Even(CollectiveKind::AllGather))),
    ("reduce_scatter", Op::Collective(Exchange::Even(CollectiveKind::ReduceScatter))),
    ("all_to_all", Op::Collective(Exchange::Even(CollectiveKind::AllToAll))),
    ("broadcast", Op::Collective(Exchange::Even(CollectiveKind::Broadcast))),
    ("ragged_all_to_all", Op::Collective(Exchange::Ragged)),
    ("permute", Op::Collective(Exchange::Permute)),
    ("flows", Op::Flows),
];

impl Benchmark {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        reader.require("benchmark.op", "op = \"all_reduce\"");
        let Some(op) = reader.choice("benchmark.op", OPS) else {
            // Which keys belong depends on the op.
            reader.rest_of("benchmark");
            return None;
        };
        match op {
            Op::Matmul => OneOp::matmul(reader).map(Self::Chip),
            Op::Copy => OneOp::copy(reader).map(Self::Chip),
            Op::Collective(exchange) => {
                Collective::read(reader, hardware, exchange).map(Self::Collective)
            }
            Op::Flows => Flows::read(reader, hardware).map(Self::Flows),
        }
    }

    pub fn run(
        &self,
        machine: &mut Machine,
        faults: &[(Origin, Fault)],
        record: &mut Record,
    ) -> Result<(), Problems> {
        match self {
            Self::Chip(op) => op.run(machine, record),
            Self::Collective(collective) => collective.run(machine, record),
            Self::Flows(flows) => flows.run(machine, faults, record),
        }
    }
}
