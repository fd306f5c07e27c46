// round_nearest_even-f32-wrong
// input 0: f32[4] = [ 0.5, 1.5, 2.5, -0.5]
// expected 0: f32[4] = [ 0., 2., 2., -0.]
// actual 0: f32[4] = [1., 2., 3., 0.]
module attributes {xlapy.format_version = 1 : i64} {
  func.func public @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.round_nearest_even %arg0 : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}
// xlapy-conformance: {"version": 1, "inputs": [{"element": "f32", "shape": [4], "base64": "AAAAPwAAwD8AACBAAAAAvw=="}], "expected": [{"element": "f32", "shape": [4], "base64": "AAAAAAAAAEAAAABAAAAAgA=="}], "actual": [{"element": "f32", "shape": [4], "base64": "AACAPwAAAEAAAEBAAAAAAA=="}]}
