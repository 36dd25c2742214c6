# tflite-runtime 2.14, the last release of that package, which is still common on Raspberry Pi.
extends: litert
runtime: "2.14"
prepare: [lower_masks, lower_arithmetic, rescale_normalizations, slow_pool_as_mean, fuse_activations,
  flatten_dense]
