"""The heuristic that picks a CuTe kernel and its tiles: pure functions of shape, format and SM count."""
