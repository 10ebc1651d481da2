//! Prints, as JSON, the seconds that the Rust client's calls take, and that configuring hosts does.

use std::time::Instant;

use tpusim_runtime::hosts::{Cluster, HostSettings};
use tpusim_runtime::{Client, ClientOptions, CompileOptions, DeviceId, Hardware, Result};

const DOUBLE: &[u8] = b"
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = stablehlo.add %x, %x : tensor<2xf32>
  return %y : tensor<2xf32>
}";

fn main() -> Result<()> {
    let mut seconds = serde_json::Map::new();
    let mut note = |measure: String, time: f64| seconds.insert(measure, time.into());
    for slice in ["v5e-8", "v5e-256", "v5p-8192"] {
        let options = ClientOptions::new(slice.parse()?);
        note(format!("make a client, {slice}"), quickest(10, || Client::new(options.clone()))?);
    }

    let client = Client::new(ClientOptions::new("v5e-8".parse()?))?;
    let compile = || client.compile(DOUBLE, &CompileOptions::default());
    let (double, x) = (compile()?, client.buffer(&[1.0f32, 2.5], &[2], DeviceId(0))?);
    note("compile one op".to_owned(), quickest(1000, compile)?);
    note("launch it".to_owned(), quickest(1000, || double.run(&[vec![&x]]))?);

    for (slice, slices) in [("tpu7x-2048", 1), ("tpu7x:16x24x24", 1), ("tpu7x:16x24x24", 10)] {
        let hardware = slice.parse::<Hardware>()?.with_slices(slices)?;
        let mut machine = tpusim_interconnect::machine(&hardware);
        let configure = || Cluster::new(&hardware, HostSettings::default()).start(&mut machine);
        note(format!("configure {} hosts", hardware.host_count()), quickest(5, configure)?);
    }
    println!("{}", serde_json::Value::from(seconds));
    Ok(())
}

fn quickest<T>(tries: usize, mut call: impl FnMut() -> Result<T>) -> Result<f64> {
    (0..tries).try_fold(f64::INFINITY, |best, _| {
        let started = Instant::now();
        call().map(|_| best.min(started.elapsed().as_secs_f64()))
    })
}
