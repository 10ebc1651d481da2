//! The requests that Python makes of a live machine, as JSON.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use tpusim_core::DeviceId;
use tpusim_reports::Record;

use crate::engine::Command;
use crate::tally::{Launched, Tally};
use crate::{Client, Code, CompileOptions, Error, Program, Result, Settings};

#[derive(Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
enum Request {
    /// The program follows the request's JSON. It needs no client.
    Estimate {
        settings: Box<Settings>,
        options: CompileOptions,
    },
    Memory {
        device: u32,
    },
    #[serde(untagged)]
    Command(Command),
}

/// Answers with `{"result": ...}` or `{"error": "..."}`.
pub fn respond(client: Option<&Client>, request: &[u8]) -> String {
    match Error::catch(|| answer(client, request)) {
        Ok(result) => json!({ "result": result }),
        Err(error) => json!({ "error": error.message }),
    }
    .to_string()
}

fn answer(client: Option<&Client>, bytes: &[u8]) -> Result<Value> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let request = values.next().ok_or_else(|| Error::invalid("the request is empty"))?;
    let no_client = || Error::new(Code::FailedPrecondition, "JAX has not started an emulated TPU");
    let client = || client.ok_or_else(no_client);
    Ok(match request.map_err(Error::invalid)? {
        Request::Estimate { settings, options } => {
            json!(estimate(&bytes[values.byte_offset()..], &settings, &options)?)
        }
        Request::Command(command) => json!(client()?.command(command)?),
        Request::Memory { device } => {
            let stats = client()?.memory_stats(DeviceId(device))?;
            json!({
                "bytes_in_use": stats.in_use.0,
                "peak_bytes_in_use": stats.peak_in_use.0,
                "peak_bytes_reserved": stats.peak_reserved.0,
                "bytes_limit": stats.limit.0,
            })
        }
    })
}

/// The record of one launch whose values are not computed.
fn estimate(source: &[u8], settings: &Settings, options: &CompileOptions) -> Result<Record> {
    let client = settings.options()?;
    let program = Program::compile_any_size(source, &client.hardware, options)?;
    let parameters = program.compiled.assumed_parameters();
    let timing = client.machine()?.run(&program.plan, &program.placement, &parameters)?;
    let mut tally = Tally::new(&client.faults);
    let assumed = &Vec::from_iter(0..parameters.len());
    tally.add(&Launched { program: &program, timing: &Arc::new(timing), assumed, is_first: true });
    Ok(tally.record(client.heading(), &client.hardware))
}
