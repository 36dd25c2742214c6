# tflite-runtime 2.14, the last release of that package, which is still common on Raspberry Pi.
extends: litert
runtime: "2.14"
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, fuse_activations, flatten_dense]
slow:
  - activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE]
    why: int16 is for microcontrollers and NPUs, and takes many times as long as float on a CPU
  - activations: int8
    ops: [HARD_SWISH, PRELU, RELU, RELU6, RELU_N1_TO_1]
    why: its int8 kernel is slower than the float one
  - mode: dynamic
    ops: [CONV_2D, DEPTHWISE_CONV_2D]
    why: this release's XNNPACK takes no dynamic convolution, and without it one takes 4 or more times as long
