"""The child process in which templates run (`main`, `jobs`), and the front's `client` for it."""
