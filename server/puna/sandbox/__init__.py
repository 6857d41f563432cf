"""The process in which templates run, and the front's client of it."""
