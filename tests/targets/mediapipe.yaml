# MediaPipe's kernels alone, for models that the tests put inside one that it can feed.
extends: mediapipe
reads_metadata: false
