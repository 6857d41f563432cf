"""What crosses a pipe. Plain data, cheap to import and to pickle."""
