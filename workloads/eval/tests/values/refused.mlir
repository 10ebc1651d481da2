// error: (C9)
func.func @main(%x: tensor<4x4xf32>, %i: tensor<3x1xi32>) -> tensor<3x4xf32> {
  %r = "stablehlo.gather"(%x, %i) {dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 2, 4>} : (tensor<4x4xf32>, tensor<3x1xi32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}

// error: [7] are not distinct dimensions
func.func @main(%x: tensor<4xf32>, %i: tensor<3x1xi32>) -> tensor<3x2xf32> {
  %r = "stablehlo.gather"(%x, %i) {dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [7], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 2>} : (tensor<4xf32>, tensor<3x1xi32>) -> tensor<3x2xf32>
  return %r : tensor<3x2xf32>
}

// error: [0, 0] are not distinct dimensions
func.func @main(%x: tensor<3xf32>, %i: tensor<3x1xi32>) -> tensor<3xf32> {
  %r = "stablehlo.gather"(%x, %i) {dimension_numbers = #stablehlo.gather<operand_batching_dims = [0], start_indices_batching_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>} : (tensor<3xf32>, tensor<3x1xi32>) -> tensor<3xf32>
  return %r : tensor<3xf32>
}

// error: [7] are not distinct dimensions
func.func @main(%x: tensor<4xf32>, %i: tensor<3x1xi32>, %u: tensor<3x2xf32>) -> tensor<4xf32> {
  %r = "stablehlo.scatter"(%x, %i, %u) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %b : tensor<f32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [7], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>} : (tensor<4xf32>, tensor<3x1xi32>, tensor<3x2xf32>) -> tensor<4xf32>
  return %r : tensor<4xf32>
}

// error: shapes differ: f32[9], f32[1]
func.func @main(%x: tensor<9xf32>, %y: tensor<1xf32>, %i: tensor<3x1xi32>, %u: tensor<3xf32>) -> tensor<1xf32> {
  %r:2 = "stablehlo.scatter"(%x, %y, %i, %u, %u) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<f32>, %d: tensor<f32>):
    stablehlo.return %c, %d : tensor<f32>, tensor<f32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>} : (tensor<9xf32>, tensor<1xf32>, tensor<3x1xi32>, tensor<3xf32>, tensor<3xf32>) -> (tensor<9xf32>, tensor<1xf32>)
  return %r#1 : tensor<1xf32>
}

// error: [0, 0] are not distinct dimensions
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = stablehlo.dot_general %x, %x, batching_dims = [0] x [0], contracting_dims = [0] x [0] : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %r : tensor<4xf32>
}

// error: the groups do not divide
func.func @main(%x: tensor<64x4xf32>, %w: tensor<2x65xf32>) -> tensor<64x65xf32> {
  %r = stablehlo.convolution(%x, %w) dim_numbers = [b, f]x[i, o]->[b, f], window = {} {batch_group_count = 1 : i64, feature_group_count = 2 : i64} : (tensor<64x4xf32>, tensor<2x65xf32>) -> tensor<64x65xf32>
  return %r : tensor<64x65xf32>
}

// error: both batches and features
func.func @main(%x: tensor<4x4xf32>, %w: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %r = stablehlo.convolution(%x, %w) dim_numbers = [b, f]x[i, o]->[b, f], window = {} {batch_group_count = 2 : i64, feature_group_count = 2 : i64} : (tensor<4x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return %r : tensor<2x4xf32>
}

// error: a u8[64] arrives where a f32[64] is expected
func.func @main(%x: tensor<64xui8>) -> tensor<64xf32> {
  %r = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<ui8>, %b: tensor<ui8>):
    %less = stablehlo.compare LT, %a, %b : (tensor<ui8>, tensor<ui8>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) {dimension = 0 : i64} : (tensor<64xui8>) -> tensor<64xf32>
  return %r : tensor<64xf32>
}

// error: a u16[2,9] arrives where a u16[9,2] is expected
func.func @main(%x: tensor<2x9xbf16>) -> tensor<9x2xui16> {
  %r = stablehlo.bitcast_convert %x : (tensor<2x9xbf16>) -> tensor<9x2xui16>
  return %r : tensor<9x2xui16>
}

// error: a f32[64] arrives where a f64[64] is expected
sdy.mesh @mesh = <["x"=1]>
func.func @main(%x: tensor<64xf32>) -> tensor<64xf64> {
  %r = sdy.manual_computation(%x) in_shardings=[<@mesh, [{}]>] out_shardings=[<@mesh, [{}]>] manual_axes={"x"} (%y: tensor<64xf64>) {
    %sum = stablehlo.add %y, %y : tensor<64xf64>
    sdy.return %sum : tensor<64xf64>
  } : (tensor<64xf32>) -> tensor<64xf64>
  return %r : tensor<64xf64>
}

// error: a f32[2] arrives where a f32[64] is expected
func.func @main(%x: tensor<2xf32>) -> tensor<64xf32> {
  %r:2 = stablehlo.custom_call @ApproxTopK(%x, %x, %x, %x) {called_computations = [@greater], mhlo.backend_config = {reduction_dim = 0 : i64}} : (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> (tensor<64xf32>, tensor<64xf32>)
  return %r#0 : tensor<64xf32>
}
func.func private @greater(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<f32>, %d: tensor<f32>) -> tensor<i1> {
  %r = stablehlo.compare GT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
  return %r : tensor<i1>
}

// error: regions and results do not agree
func.func @main(%x: tensor<4xf32>) -> tensor<2xf32> {
  %r = stablehlo.custom_call @ApproxTopK(%x, %x) {called_computations = [@nothing], mhlo.backend_config = {reduction_dim = 0 : i64}} : (tensor<4xf32>, tensor<4xf32>) -> tensor<2xf32>
  return %r : tensor<2xf32>
}
func.func private @nothing() {
  return
}

// error: regions and results do not agree
func.func @main(%x: tensor<3xf32>) -> tensor<64xf32> {
  %r = "stablehlo.rng"(%x, %x) {rng_distribution = #stablehlo<rng_distribution UNIFORM>} : (tensor<3xf32>, tensor<3xf32>) -> tensor<64xf32>
  return %r : tensor<64xf32>
}

// error: elided
func.func @main() -> tensor<4xf32> {
  %r = stablehlo.constant dense_resource<__elided__> : tensor<4xf32>
  return %r : tensor<4xf32>
}

// error: more than 4294967296
func.func @main() -> tensor<i64> {
  %zero = stablehlo.constant dense<0> : tensor<i64>
  %all = stablehlo.iota dim = 0 : tensor<4294967300xi64>
  %r = stablehlo.reduce(%all init: %zero) applies stablehlo.maximum across dimensions = [0] : (tensor<4294967300xi64>, tensor<i64>) -> tensor<i64>
  return %r : tensor<i64>
}
