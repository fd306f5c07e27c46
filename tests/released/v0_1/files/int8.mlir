module attributes {xlapy.format_version = 1 : i64} {
  func.func public @main(%arg0: tensor<3x8xf32> {xlapy.name = "x"}) -> tensor<3x4xf32> {
    %0 = stablehlo.uniform_quantize %arg0 : (tensor<3x8xf32>) -> tensor<3x8x!quant.uniform<i8:f32, 2.35294122248888e-02:-1>>
    %1 = stablehlo.bitcast_convert %0 : (tensor<3x8x!quant.uniform<i8:f32, 2.35294122248888e-02:-1>>) -> tensor<3x8xi8>
    %2 = stablehlo.constant dense<[[-127, -64, 0, 64], [127, -127, -64, 0], [64, 127, -127, -64], [0, 64, 127, -127], [-64, 0, 64, 127], [-127, -64, 0, 64], [127, -127, -64, 0], [64, 127, -127, -64]]> : tensor<8x4xi8>
    %3 = stablehlo.dot_general %1, %2, contracting_dims = [1] x [0] : (tensor<3x8xi8>, tensor<8x4xi8>) -> tensor<3x4xi32>
    %4 = stablehlo.constant dense<[2763, 2635, 2508, 2699]> : tensor<4xi32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [1] : (tensor<4xi32>) -> tensor<3x4xi32>
    %6 = stablehlo.add %3, %5 : tensor<3x4xi32>
    %7 = stablehlo.bitcast_convert %6 : (tensor<3x4xi32>) -> tensor<3x4x!quant.uniform<i32:f32:1, {3.705419234210222e-04,3.705419234210222e-04,3.705419234210222e-04,3.705419234210222e-04}>>
    %8 = stablehlo.uniform_dequantize %7 : (tensor<3x4x!quant.uniform<i32:f32:1, {3.705419234210222e-04,3.705419234210222e-04,3.705419234210222e-04,3.705419234210222e-04}>>) -> tensor<3x4xf32>
    %9 = stablehlo.constant dense<0.0> : tensor<f32>
    %10 = stablehlo.broadcast_in_dim %9, dims = [] : (tensor<f32>) -> tensor<3x4xf32>
    %11 = stablehlo.maximum %8, %10 : tensor<3x4xf32>
    return %11 : tensor<3x4xf32>
  }
}
