"""Language models: text as data, and the calls that LiteRT-LM makes."""
