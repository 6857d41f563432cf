"""Loaded by schemathesis: steers its requests to a model, and says what counts as a failure."""

import os
import random
import re

import schemathesis

from puna.api.routes.openapi import GENERATOR, OPERATIONS

EXAMPLES = {operation.route: operation.example for operation in OPERATIONS}
NAMES = ("model", "destination")  # which are always the example's where a model could be lost
WRITERS = ("/api/create", "/api/copy", "/api/delete")
REMOTE_NAMES = {"/api/pull": ("model", "name"), "/api/push": ("model", "name")}
REMOTE_NAMES |= {"/api/create": ("from",)}
STREAMED_ERROR = re.compile(r'^(data: )?\{"(error"|type":"error")', re.MULTILINE)


@schemathesis.hook
def before_load_schema(_context, spec):
    """Without what only adds cases. tests/e2e/test_input.py tries the large limits."""
    for schema in spec["components"]["schemas"].values():
        schema.pop("allOf", None)  # the options again, beside a dialect's own fields
        for field in schema["properties"].values():
            for shape in (field, *field.get("anyOf", ())):
                for limit in ("maxItems", "maxProperties"):
                    shape.pop(limit, None)


@schemathesis.hook
def before_call(_context, case, _arguments):
    """A body that is random throughout stops at its first fault, or at an unknown model."""
    example = EXAMPLES[case.operation.label]
    if not (example and isinstance(case.body, dict)):
        return
    dice = random.Random(ascii(case.body))
    fields = list(case.body.items())
    if dice.random() < 0.6:
        case.body = example | dict(dice.sample(fields, min(len(fields), dice.randint(1, 3))))
    if case.path in WRITERS or dice.random() < 0.9:
        case.body = case.body | {key: example[key] for key in NAMES if key in example}
    for key, value in case.body.items():
        is_remote = key.lower() in REMOTE_NAMES.get(case.path, ()) and isinstance(value, str)
        if is_remote and value and (key, value) != ("from", GENERATOR):
            case.body = case.body | {key: f"{os.environ['FUZZ_REGISTRY']}/fuzz/{value}"}


@schemathesis.check
def no_fault_of_the_servers(_context, response, case):
    if case.path in REMOTE_NAMES and response.status_code in (200, 502):
        return  # the registry has no models, and speaks no https
    assert response.status_code < 500, "A fault of the server's"
    if response.status_code == 200:
        text = response.content.decode(errors="replace")
        assert not STREAMED_ERROR.search(text), "An error after the status was sent"
