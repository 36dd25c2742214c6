# Another name for ethos-u55.
extends: ethos-u55
