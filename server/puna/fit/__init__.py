"""What fits where: arithmetic on sizes that a worker has measured. No I/O."""
