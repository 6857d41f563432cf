"""The process that downloads and converts one model, so that the front stays small."""

import threading
from functools import partial

from puna.importing.hub import hub_revision, import_from_hub
from puna.worker.channel import Parent
from puna.worker.import_messages import HubImport, Imported


def _import(parent: Parent, request_id: int, request: HubImport) -> Imported:
    revision = hub_revision(request.repo)
    if revision == request.known_revision:
        return Imported(revision, None)
    path = import_from_hub(
        request.repo,
        request.tag,
        request.work_dir,
        lambda progress: parent.send([(request_id, progress, False)]),
    )
    return Imported(revision, path)


def main() -> None:
    parent = Parent()
    # The work is on a thread so that this one can see the front go, and end the process.
    for request_id, request in parent.requests():
        if isinstance(request, HubImport):
            work = partial(_import, parent, request_id, request)
            threading.Thread(target=parent.answer, args=(request_id, work)).start()


if __name__ == "__main__":
    main()
