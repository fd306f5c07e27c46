module attributes {xlapy.format_version = 1 : i64} {
  func.func public @main(%arg0: tensor<3x8xf32> {xlapy.name = "x"}) -> tensor<3x4xf32> {
    %0 = stablehlo.constant dense<[[-2.0, -1.0, 0.0, 1.0], [2.0, -2.0, -1.0, 0.0], [1.0, 2.0, -2.0, -1.0], [0.0, 1.0, 2.0, -2.0], [-1.0, 0.0, 1.0, 2.0], [-2.0, -1.0, 0.0, 1.0], [2.0, -2.0, -1.0, 0.0], [1.0, 2.0, -2.0, -1.0]]> : tensor<8x4xf32>
    %1 = stablehlo.composite "xlapy.fusion" %arg0, %0 {composite_attributes = {kind = "contraction"}, decomposition = @xlapy.fusion} : (tensor<3x8xf32>, tensor<8x4xf32>) -> tensor<3x4xf32>
    return %1 : tensor<3x4xf32>
  }
  func.func private @xlapy.fusion(%arg0: tensor<3x8xf32>, %arg1: tensor<8x4xf32>) -> tensor<3x4xf32> {
    %0 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0] : (tensor<3x8xf32>, tensor<8x4xf32>) -> tensor<3x4xf32>
    %1 = stablehlo.constant dense<1.0> : tensor<f32>
    %2 = stablehlo.broadcast_in_dim %1, dims = [] : (tensor<f32>) -> tensor<3x4xf32>
    %3 = stablehlo.add %0, %2 : tensor<3x4xf32>
    %4 = stablehlo.constant dense<0.0> : tensor<f32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [] : (tensor<f32>) -> tensor<3x4xf32>
    %6 = stablehlo.maximum %3, %5 : tensor<3x4xf32>
    return %6 : tensor<3x4xf32>
  }
}
