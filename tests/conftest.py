import os

# Tests run side by side, and BLAS threads that wait for a busy core only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
