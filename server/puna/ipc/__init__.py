"""The pipe between the front and a child process, and the front's watch over the child."""
