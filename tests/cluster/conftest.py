collect_ignore = ["live"]  # which `make test-cluster` names
