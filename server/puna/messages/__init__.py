"""The messages that cross a pipe. They are plain data, and cheap to import and to pickle."""
