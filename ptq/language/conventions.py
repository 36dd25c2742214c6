"""The names by which LiteRT-LM knows signatures, inputs and outputs."""

DECODE, PREFILL, LOGITS = "decode", "prefill", "logits"
TOKENS = ("tokens", "token_ids")
POSITIONS = ("input_pos", "positions")
LOCAL_MASKS = ("local_mask", "attn_mask_local", "local_attn_mask")
MASKS = ("mask", "attn_mask", *LOCAL_MASKS)
PARAMETERS = "param_tensor"
"""Holds where the new tokens start, and twice where they end."""
EMBEDDERS = {"embeddings": "embedder", "per_layer_embeddings": "per_layer_embedder"}
"""Inputs that another section computes from the tokens, and that section."""
FED = {*TOKENS, *POSITIONS, *MASKS, PARAMETERS, *EMBEDDERS}
"""Any other input is state."""
