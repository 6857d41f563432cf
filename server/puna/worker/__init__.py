"""Child processes, and the front's handles on them. Modules named `*_main` run in the child."""
