# LiteRT-LM: the default for .litertlm bundles. On a CPU it runs LiteRT's kernels, with XNNPACK.
extends: litert
limits:
  - when: {blocks_per_row: 1}
    why: LiteRT-LM's GPU backend loads no weights with one block in a row; a scale per channel is the same
slow:
  - mode: dynamic
    ops: FULLY_CONNECTED
    granularity: block
    when: {block_size: {not_multiple_of: 32}}
    why: XNNPACK takes only blocks of a multiple of 32, and those of {block_size} take 25 or more times as long as float
  - mode: weight_only
    ops: [FULLY_CONNECTED, EMBEDDING_LOOKUP]
    why: weights behind a DEQUANTIZE save no time, and at 4 bits decoding is slower than in float; use the dynamic mode
  - mode: static
    activations: int16
    except_ops: [QUANTIZE, DEQUANTIZE, DYNAMIC_UPDATE_SLICE]
    why: int16 activations run many times slower than float ones; use the dynamic mode
