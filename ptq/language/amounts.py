"""How much text is used, and in what pieces."""

CALIBRATION_TOKENS = 8192
"""At most; a shorter text is used once."""
WRITTEN_TOKENS = 6144
"""What the model writes for itself, when there is no text. Each token takes a call."""
PREFILLED_TOKENS = 128
"""At the start of each passage, as far as whole chunks come to it."""
DECODED_SHARE = 0.125
"""For each prefilled token, this many follow through `decode`, which alone has the last layers."""

PROMPT_TOKENS = 65
"""Of a passage that is scored: these are given, and the next ones predicted."""
SCORED_TOKENS = 63
VALIDATED_PASSAGES = 16
CHECKED_PASSAGES = 4
