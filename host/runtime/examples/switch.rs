//! The same code on real chips where there are some, and on emulated ones elsewhere.

use tpusim_runtime::libtpu::BackendChoice;
use tpusim_runtime::{Client, ClientOptions, CompileOptions, DeviceId};

const DOUBLE: &[u8] = b"
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = stablehlo.add %x, %x : tensor<2xf32>
  return %y : tensor<2xf32>
}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = ClientOptions::new("v5e-4".parse()?);
    let client = Client::new(ClientOptions { backend: BackendChoice::Auto, ..options })?;
    let double = client.compile(DOUBLE, &CompileOptions::default())?;
    let outputs = double.run(&[vec![&client.buffer(&[1.0f32, 2.5], &[2], DeviceId(0))?]])?;
    let record = client.record()?;
    println!(
        "{:?} on {}: {}",
        outputs[0][0].to_vec::<f32>()?,
        record.backend,
        record.backend_reason
    );
    Ok(())
}
