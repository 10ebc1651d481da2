// One of most things that a reader meets. tour.mlirbc is this file as a portable artifact, 1.13.7.
module @jit_tour attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=2]>
  func.func public @main(
      %a: tensor<8x4xf32> {jax.buffer_donor = true, sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {?}p1]>} loc("weights"),
      %n: tensor<i32> {mhlo.memory_kind = "pinned_host"} loc("count"))
      -> (tensor<4x4xf32> {jax.result_info = "result[0]"}, tensor<4xbf16>, tensor<3xi1>) {
    %flags = stablehlo.constant dense<[true, false, true]> : tensor<3xi1>
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = call @square(%a) : (tensor<8x4xf32>) -> tensor<8x4xf32> loc(#call)
    %1 = sdy.manual_computation(%0) in_shardings=[<@mesh, [{"x"}, {"y"}]>] out_shardings=[<@mesh, [{}, {"y"}]>] manual_axes={"x", "y"} (%tile: tensor<4x2xf32>) {
      %sum = "stablehlo.all_reduce"(%tile) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = dense<[[0, 2], [1, 3]]> : tensor<2x2xi64>, use_global_device_ids}> ({
      ^bb0(%p: tensor<f32>, %q: tensor<f32>):
        %r = stablehlo.add %p, %q : tensor<f32>
        stablehlo.return %r : tensor<f32>
      }) : (tensor<4x2xf32>) -> tensor<4x2xf32>
      sdy.return %sum : tensor<4x2xf32>
    } : (tensor<8x4xf32>) -> tensor<4x4xf32>
    %2:2 = stablehlo.while(%i = %n, %m = %1) : tensor<i32>, tensor<4x4xf32>
     cond {
      %more = stablehlo.compare LT, %i, %n, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %next = stablehlo.dot_general %m, %m, contracting_dims = [1] x [0], precision = [DEFAULT, HIGHEST] : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
      stablehlo.return %i, %next : tensor<i32>, tensor<4x4xf32>
    }
    %3 = stablehlo.slice %2#1 [0:4:2, 0:4] : (tensor<4x4xf32>) -> tensor<2x4xf32>
    %4 = stablehlo.reduce(%3 init: %zero) applies stablehlo.maximum across dimensions = [0] : (tensor<2x4xf32>, tensor<f32>) -> tensor<4xf32>
    %5 = stablehlo.convert %4 : (tensor<4xf32>) -> tensor<4xbf16>
    %6 = sdy.sharding_constraint %5 <@mesh, [{"y"}]> : tensor<4xbf16>
    return %2#1, %6, %flags : tensor<4x4xf32>, tensor<4xbf16>, tensor<3xi1>
  }
  func.func private @square(%v: tensor<8x4xf32>) -> tensor<8x4xf32> {
    %0 = stablehlo.multiply %v, %v : tensor<8x4xf32> loc("mul"("/lib/site-packages/flax/linen.py":7:1))
    return %0 : tensor<8x4xf32>
  }
}
#call = loc("jit(tour)/jit(square)"(callsite("/lib/site-packages/optax/alias.py":3:1 at "model.py":88:4)))
