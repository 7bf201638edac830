"""What `qmm.nn` does to whole models: quantizing, loading and warming up."""
