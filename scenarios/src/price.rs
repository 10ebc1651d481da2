//! What it costs to keep hardware for some time.

use tpusim_core::Hardware;
use tpusim_reports::Record;

use crate::reliability::DAY;

pub(crate) fn dollars(hardware: &Hardware, seconds: f64) -> f64 {
    chip_hours(hardware, seconds) * hardware.chip().price
}

pub(crate) fn report_cost(hardware: &Hardware, seconds: f64, record: &mut Record) {
    let chip_hours = chip_hours(hardware, seconds);
    record.set_metric("days", seconds / DAY);
    record.set_metric("chip_hours", chip_hours);
    record.set_metric("cost_usd", dollars(hardware, seconds));
    record.set_metric("energy_kwh", chip_hours * hardware.chip().power_watts / 1000.0);
}

fn chip_hours(hardware: &Hardware, seconds: f64) -> f64 {
    f64::from(hardware.chip_count()) * seconds / 3600.0
}
