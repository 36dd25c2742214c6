# LiteRT-LM's GPU backend, which `gpu` means for a bundle. It shares constants between operators.
extends: gpu
waive: [table_in_blocks, language_operators]
limits:
  - when: {blocks_per_row: 1}
    why: LiteRT-LM's GPU backend loads no weights with one block in a row; a scale per channel is the same
