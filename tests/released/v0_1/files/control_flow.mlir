module attributes {xlapy.format_version = 1 : i64} {
  func.func public @main(%arg0: tensor<4xf32>, %arg1: tensor<i32>, %arg2: tensor<i32>) -> tensor<4xf32> {
    %0 = stablehlo.constant dense<0> : tensor<i32>
    %1:3 = "stablehlo.while"(%0, %arg1, %arg0) ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>, %arg5: tensor<4xf32>):
      %2 = stablehlo.compare LT, %arg3, %arg4 : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %2 : tensor<i1>
    }, {
    ^bb0(%arg6: tensor<i32>, %arg7: tensor<i32>, %arg8: tensor<4xf32>):
      %3 = stablehlo.constant dense<1> : tensor<i32>
      %4 = stablehlo.add %arg6, %3 : tensor<i32>
      %5 = stablehlo.add %arg8, %arg8 : tensor<4xf32>
      %6 = stablehlo.constant dense<1.0> : tensor<f32>
      %7 = stablehlo.broadcast_in_dim %6, dims = [] : (tensor<f32>) -> tensor<4xf32>
      %8 = stablehlo.add %5, %7 : tensor<4xf32>
      stablehlo.return %4, %arg7, %8 : tensor<i32>, tensor<i32>, tensor<4xf32>
    }) : (tensor<i32>, tensor<i32>, tensor<4xf32>) -> (tensor<i32>, tensor<i32>, tensor<4xf32>)
    %9 = "stablehlo.case"(%arg2) ({
      %10 = func.call @branch(%1#2) : (tensor<4xf32>) -> tensor<4xf32>
      stablehlo.return %10 : tensor<4xf32>
    }, {
      %11 = func.call @branch_1(%1#2) : (tensor<4xf32>) -> tensor<4xf32>
      stablehlo.return %11 : tensor<4xf32>
    }) : (tensor<i32>) -> tensor<4xf32>
    return %9 : tensor<4xf32>
  }
  func.func private @branch(%arg0: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.negate %arg0 : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
  func.func private @branch_1(%arg0: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.constant dense<10.0> : tensor<f32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<f32>) -> tensor<4xf32>
    %2 = stablehlo.add %arg0, %1 : tensor<4xf32>
    return %2 : tensor<4xf32>
  }
}
