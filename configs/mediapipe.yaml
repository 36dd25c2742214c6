# MediaPipe Tasks 0.10.35, on a CPU. It feeds a model as the model's TFLITE_METADATA says.
extends: litert
runtime: "2.20"
io: [float32, uint8]
other_io: [bool, int32, int64, string, uint8]
reads_metadata: true
kernels:
  - {weights: [int4, int2], runs: false, why: MediaPipe loads no tensor of fewer than 8 bits}
  - ops: [CALL_ONCE, IF, STABLEHLO_CASE, STABLEHLO_COMPOSITE, WHILE]
    runs: false
    why: MediaPipe Tasks load only models with a single subgraph
