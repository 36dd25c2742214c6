"""Language models: text as data, the calls that LiteRT-LM makes, and how to judge the results."""
