//! The client as a test double: values, memory, donation, faults and the record.

use tpusim_runtime::{Buffer, Client, ClientOptions, Code, CompileOptions, DeviceId, Executable};

const INCREMENT: &[u8] = b"
module @increment {
  func.func @main(%x: tensor<1024xi32> {tf.aliasing_output = 0 : i32}) -> tensor<1024xi32> {
    %one = stablehlo.constant dense<1> : tensor<1024xi32>
    %y = stablehlo.add %x, %one : tensor<1024xi32>
    return %y : tensor<1024xi32>
  }
}";

const TOTAL: &[u8] = br#"
module @total attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @mesh = <["x"=4]>
  func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<f32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<8xf32>, tensor<f32>) -> tensor<f32>
    return %sum : tensor<f32>
  }
}"#;

/// Doubles a vector until a counter, which only a launch knows, runs out.
const DOUBLE: &[u8] = b"
module @double {
  func.func @main(%count: tensor<i32>, %x: tensor<4096xf32>) -> tensor<4096xf32> {
    %zero = stablehlo.constant dense<0> : tensor<i32>
    %one = stablehlo.constant dense<1> : tensor<i32>
    %end:2 = stablehlo.while(%left = %count, %y = %x) : tensor<i32>, tensor<4096xf32>
    cond {
      %more = stablehlo.compare GT, %left, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %less = stablehlo.subtract %left, %one : tensor<i32>
      %twice = stablehlo.add %y, %y : tensor<4096xf32>
      stablehlo.return %less, %twice : tensor<i32>, tensor<4096xf32>
    }
    return %end#1 : tensor<4096xf32>
  }
}";

const FIRST: DeviceId = DeviceId(0);

fn client(slice: &str) -> Client {
    Client::new(ClientOptions::new(slice.parse().unwrap())).unwrap()
}

fn compile(client: &Client, source: &[u8]) -> Executable {
    client.compile(source, &CompileOptions::default()).unwrap()
}

fn in_use(client: &Client) -> u64 {
    client.memory_stats(FIRST).unwrap().in_use.0
}

fn zeros(client: &Client) -> Buffer {
    client.buffer(&[0; 1024], &[1024], FIRST).unwrap()
}

#[test]
fn a_sharded_program_gives_every_device_the_result_and_times_the_collective() {
    let client = client("v5e-4");
    let shard = |id: u32| client.buffer(&[id as f32, 1.0], &[2], DeviceId(id)).unwrap();
    let shards = [0, 1, 2, 3].map(shard);
    let outputs = compile(&client, TOTAL).run(&shards.each_ref().map(|it| vec![it])).unwrap();
    assert!(outputs.iter().all(|device| device[0].to_vec::<f32>().unwrap() == [10.0]));
    let record = client.record().unwrap();
    assert!(record.programs[0].ops.iter().any(|op| op.kind == "all-reduce" && op.seconds > 1e-6));
}

#[test]
fn donation_takes_the_buffer_but_never_changes_a_copy() {
    let client = client("v5e-4");
    let (increment, original) = (compile(&client, INCREMENT), zeros(&client));
    let copy = original.copy_to(original.place()).unwrap();
    let result = increment.run(&[vec![&original]]).unwrap().remove(0).remove(0);
    assert_eq!((result.to_vec().unwrap(), copy.to_vec().unwrap()), (vec![1; 1024], vec![0; 1024]));
    assert_eq!(in_use(&client), 2 * 4096);
    assert!(increment.run(&[vec![&original]]).unwrap_err().message.contains("deleted or donated"));
    drop((result, copy, original));
    assert_eq!(in_use(&client), 0);
}

#[test]
fn hbm_runs_out_in_a_tpus_words_and_nothing_is_lost() {
    let hardware: tpusim_runtime::Hardware = "v5e-1".parse().unwrap();
    let mut chip = hardware.chip().clone();
    chip.set("hbm_reserved_per_device", "0").and(chip.set("hbm_capacity", "40 KiB")).unwrap();
    let client = Client::new(ClientOptions::new(hardware.with_chip(chip).unwrap())).unwrap();
    let double = compile(&client, DOUBLE);
    let vector = || client.buffer(&[1.0f32; 4096], &[4096], FIRST);
    let (count, x, ballast) =
        (client.buffer(&[1], &[], FIRST).unwrap(), vector().unwrap(), vector());

    let refusals = [vector().unwrap_err(), double.run(&[vec![&count, &x]]).unwrap_err()];
    for error in refusals {
        assert_eq!(error.code, Code::ResourceExhausted);
        assert!(error.message.contains("Attempting to allocate 16.0K"), "{error}");
    }
    drop(ballast);
    assert_eq!(double.run(&[vec![&count, &x]]).unwrap()[0][0].to_vec::<f32>().unwrap()[0], 2.0);
}

#[test]
fn a_loop_is_timed_for_the_trips_that_it_took() {
    let client = client("v5e-1");
    let (double, x) =
        (compile(&client, DOUBLE), client.buffer(&[1.0f32; 4096], &[4096], FIRST).unwrap());
    let seconds = |trips: i32| {
        let count = client.buffer(&[trips], &[], FIRST).unwrap();
        let (outputs, record) = client.measure(|| double.run(&[vec![&count, &x]])).unwrap();
        assert_eq!(outputs.unwrap()[0][0].to_vec::<f32>().unwrap()[0], 2f32.powi(trips));
        record.metric("seconds").unwrap()
    };
    let [ten, twenty, thirty] = [10, 20, 30].map(seconds);
    assert!(twenty > ten && ((thirty - twenty) / (twenty - ten) - 1.0).abs() < 1e-6);
    let all = client.record().unwrap();
    assert_eq!(all.programs[0].calls, 3);
    assert!((all.programs[0].seconds / twenty - 1.0).abs() < 1e-6);
}

#[test]
fn a_fault_fails_launches_until_it_is_repaired() {
    let client = client("v5e-4");
    let increment = compile(&client, INCREMENT);
    client.inject("kind=chip_down,chip=0,launch=2".parse().unwrap()).unwrap();
    let launch = || increment.run(&[vec![&zeros(&client)]]).map(drop).map_err(|error| error.code);
    assert_eq!([launch(), launch()], [Ok(()), Err(Code::FailedPrecondition)]);
    client.repair(None).unwrap();
    assert_eq!((launch(), in_use(&client)), (Ok(()), 0));
}

#[test]
fn a_record_lists_the_faults_of_its_own_stretch() {
    let (client, slow) = (client("v5e-4"), "kind=chip_slow,chip=0,factor=4");
    let faults_of = |body: &dyn Fn()| client.measure(body).unwrap().1.faults;
    let inject = || client.inject(slow.parse().unwrap()).unwrap();
    for repaired in [None, Some(slow.parse().unwrap())] {
        assert_eq!(faults_of(&inject), [slow]);
        assert_eq!(faults_of(&|| client.repair(repaired).unwrap()), [slow]);
        assert_eq!(faults_of(&|| ()), [""; 0]);
    }
    assert_eq!(client.record().unwrap().faults, [slow; 2]);
}

#[test]
fn clients_are_apart_and_a_closed_one_says_so() {
    let (first, second) = (client("v5e-4"), client("v4-8"));
    let buffer = zeros(&first);
    assert_eq!((in_use(&first), in_use(&second)), (4096, 0));
    let foreign = compile(&second, INCREMENT).run(&[vec![&buffer]]).unwrap_err();
    assert!(foreign.message.contains("of this client"), "{foreign}");
    first.close();
    assert_eq!(buffer.to_vec::<i32>().unwrap_err().message, "the TPU client has been closed");
}

#[test]
fn bad_programs_and_arguments_are_named() {
    let client = client("v5e-1");
    let refusal =
        |source: &[u8]| client.compile(source, &CompileOptions::default()).err().unwrap().message;
    assert!(refusal(&INCREMENT[..100]).contains("truncated"));
    assert!(refusal(TOTAL).contains("total needs device 1, but v5e-1 has 1 devices"));
    let short = client.buffer(&[0; 3], &[3], FIRST).unwrap();
    let error = compile(&client, INCREMENT).run(&[vec![&short]]).unwrap_err();
    assert!(error.message.contains("argument 0 of increment is a s32[3]"), "{error}");
    assert!(!short.is_deleted());
}
