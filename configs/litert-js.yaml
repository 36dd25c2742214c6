# LiteRT.js 2.5.3 in a browser, on its WebAssembly back end.
extends: litert
runtime: "2.22"
io: [float32, uint8]
other_io: [int32, uint8]
fixed_shapes: true
kernels:
  - ops: FULLY_CONNECTED
    mode: dynamic
    weights: int2
    runs: false
    why: with the relaxed SIMD of browsers, its dynamic int2 kernel is wrong
  - ops: [BIDIRECTIONAL_SEQUENCE_LSTM, BIDIRECTIONAL_SEQUENCE_RNN, LSTM, RNN, SVDF,
      UNIDIRECTIONAL_SEQUENCE_LSTM, UNIDIRECTIONAL_SEQUENCE_RNN]
    runs: false
    why: LiteRT.js loads no model with state tensors
  - {ops: EMBEDDING_LOOKUP_SPARSE, runs: false, why: LiteRT.js misreads its result}
limits:
  - &dilated {ops: CONV_3D, when: {dilation: {above: 1}}, why: LiteRT.js computes it wrongly with a dilation}
  - {<<: *dilated, when: {option.dilation_d_factor: {above: 1}}}
