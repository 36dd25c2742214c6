# Arm's Ethos-U55, which takes less than the Ethos-U85.
extends: ethos-u85
kernels:
  - {activations: int16, ops: BATCH_MATMUL, runs: false}
  - {ops: [REVERSE_V2, SELECT, SELECT_V2], runs: false, why: Vela leaves this operator to the CPU}
