"""How much text is used, and in what pieces."""

CALIBRATION_TOKENS = 8192
"""At most; a shorter text is used once."""
WRITTEN_TOKENS = 6144
"""What the model writes for itself, when there is no text. Each token takes a call."""
PREFILLED_TOKENS = 128
"""At the start of each passage, as far as whole chunks come to it."""
DECODED_SHARE = 0.125
"""For each prefilled token, this many follow through `decode`, which alone has the last layers."""

SCORED_PASSAGE_TOKENS = 128
"""The first half is the prompt, and the rest is predicted token by token."""
VALIDATED_PASSAGES = 16
CHECKED_PASSAGES = 4
MADE_UP_BYTES = 1.2e9
"""Without text of the user's, a passage is checked for each time that the model fits into this."""
