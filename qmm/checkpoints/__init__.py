"""Reading and writing checkpoints: qmm's own file, and one reader for each tool."""
