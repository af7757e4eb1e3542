"""The way from Python to a native operator."""
