"""The containers that users hold, and their validation."""
