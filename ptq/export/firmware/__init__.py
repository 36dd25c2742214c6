"""TFLite Micro's arena, computed from the graph; stripping; and C++ source."""
