//! A benchmark of point-to-point flows, read from a CSV of `source,destination,bytes`.

use std::path::Path;
use std::sync::Arc;

use tpusim_core::units::parse_count;
use tpusim_core::{ChipId, Fault, Hardware, Machine, Onset, Part, SimTime};
use tpusim_interconnect::{Flow, FlowError, MAX_FLOWS, Routing, check, network_use, run_flows};
use tpusim_reports::Record;

use crate::problem::read_text;
use crate::table::Table;
use crate::{Origin, Problems, Reader};

pub(crate) struct Flows {
    flows: Vec<Flow>,
    routing: Routing,
    file: Arc<Path>,
    lines: Vec<usize>,
}

const COLUMNS: [&str; 3] = ["source", "destination", "bytes"];
const ROUTINGS: [(&str, Routing); 2] =
    [("dimension_order", Routing::DimensionOrder), ("balanced", Routing::Balanced)];

impl Flows {
    pub(super) fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        reader.require("benchmark.flows", "flows = \"flows.csv\"");
        let routing = reader.choice("benchmark.routing", &ROUTINGS).unwrap_or_default();
        let file = reader.path("benchmark.flows")?.into();
        let mut flows = Self { flows: Vec::new(), routing, file, lines: Vec::new() };
        flows.read_file(hardware?).map_err(|problems| reader.report(problems)).ok()?;
        Some(flows)
    }

    fn read_file(&mut self, hardware: &Hardware) -> Result<(), Problems> {
        let text = read_text(&self.file)?;
        let mut table = Table::new(&text, &self.file, MAX_FLOWS, |name| COLUMNS.contains(&name))?;
        let [source, destination, bytes] = table.required(COLUMNS)?;
        let chip = |column: &str, text: &str| {
            let id = parse_count(text).ok().and_then(|id| id.try_into().ok()).map(ChipId);
            let id =
                id.ok_or_else(|| format!("`{column}`: `{text}` is not the number of a chip"))?;
            check(hardware, Part::Chip(id)).map(|()| id).map_err(|error| error.to_string())
        };
        let mut problems = Problems::default();
        while let Some(row) = table.next_row().filter(|_| !problems.is_full()) {
            let flow = row.and_then(|row| {
                Ok(Flow {
                    source: chip("source", row.cell(source))?,
                    destination: chip("destination", row.cell(destination))?,
                    bytes: row
                        .quantity(bytes)
                        .parse()
                        .map_err(|error| format!("`bytes`: {error}"))?,
                })
            });
            match flow {
                Ok(flow) => self.flows.push(flow),
                Err(problem) => problems.add(table.origin(), problem),
            }
            self.lines.push(table.line);
        }
        if self.lines.is_empty() {
            problems.add(table.origin(), "there is a header but no flows");
        }
        problems.into_result()
    }

    pub(super) fn run(
        &self,
        machine: &mut Machine,
        faults: &[(Origin, Fault)],
        record: &mut Record,
    ) -> Result<(), Problems> {
        let is_timed =
            |fault: &Fault| fault.onset != Onset::At(SimTime::ZERO) || fault.repair.is_some();
        if let Some((origin, _)) = faults.iter().find(|(_, fault)| is_timed(fault)) {
            let problem =
                "flows keep their routes, so their faults take no `at`, `launch` or `repair`";
            return Err(Problems::at(origin.clone(), problem));
        }
        let times = run_flows(machine, &self.flows, self.routing).map_err(|error| match error {
            FlowError::Endpoint { flow, .. } => {
                Problems::at(Origin::Line(Arc::clone(&self.file), self.lines[flow]), error)
            }
            FlowError::SliceCut(_) => Problems::new(error),
        })?;
        record.set_metric("seconds", times.total.seconds());
        record.set_metric("flows", self.flows.len());
        record.network = network_use(machine.hardware(), &times.traffic, times.total);
        record.flow_finish_seconds = Some(times.finish_seconds);
        Ok(())
    }
}
