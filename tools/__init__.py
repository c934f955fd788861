"""The build, and the checks that run on its output."""
