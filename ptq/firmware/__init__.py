"""What a firmware needs: the arena, a stripped model, and C++ source."""
