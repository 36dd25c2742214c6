# The models of a MediaPipe .task. Its graph feeds them, and their inputs and outputs stay as they are.
extends: mediapipe
reads_metadata: false
