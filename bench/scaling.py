"""How waits grow: while a long prompt arrives, with more clients, and with more cached chats."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench.clients import MODEL_NAME, Chat, send
from bench.contestants import PUNA, find_contestants
from bench.models import find_model
from bench.report import milliseconds, table
from bench.servers import Running, serving
from bench.workloads import PEOPLE, document, first_turn, story, together

_HEAD_START_SECONDS = 0.5
_CLIENTS, _CHATS = (8, 80), (10, 100)


def interruption(server: Running) -> list[str]:
    """A story is under way when a 1,000-word prompt arrives, and then a short question."""
    dice = random.Random("interruption")
    prompts = ((story("baker", dice), 96), (document(dice, 1000), 1), ("Name a colour.", 1))
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = []
        for prompt, tokens in prompts:
            replies.append(clients.submit(server.ask, prompt, tokens))
            time.sleep(_HEAD_START_SECONDS)
        tale, book, question = (reply.result() for reply in replies)
    return [
        milliseconds(each) for each in (tale.longest_gap, book.first_token, question.first_token)
    ]


def many_clients(server: Running, count: int) -> list[str]:
    dice = random.Random(count)
    chats = [Chat((f"{n}. {story(dice.choice(PEOPLE), dice)}",), 24) for n in range(count)]
    elapsed, _ = together(server, chats)
    return [str(count), milliseconds(elapsed / count)]


def many_chats(server: Running, chats: list[Chat], count: int) -> list[str]:
    """Times the oldest chats that have had no second turn yet, which have left their slots."""
    dice, asked = random.Random(count), len(chats)
    chats += [first_turn(server, dice, 200) for _ in range(count - asked)]
    server.settle()
    *loaded, unloaded = chats[asked : asked + 6]
    turn = statistics.median(server.chat(chat).first_token for chat in loaded)
    send(server.port, "/api/generate", {"model": MODEL_NAME, "keep_alive": 0})
    server.settle(has_loaded=True)
    return [str(count), milliseconds(turn), milliseconds(server.chat(unloaded).first_token)]


def main() -> None:
    model = find_model()
    waits = [["ms", "story's longest gap", "long prompt's first token", "question's first token"]]
    clients = [["clients at once", "ms per request"]]
    cached = [["cached chats", "ms to a second turn", "the same after an unload"]]
    for contestant in find_contestants():
        if not contestant.only:
            with serving(contestant, model) as server:
                server.ask("Count to ten.", 8)
                server.settle()
                waits.append([contestant.name, *interruption(server)])
                if contestant.name == PUNA:
                    chats: list[Chat] = []
                    clients += [many_clients(server, count) for count in _CLIENTS]
                    cached += [many_chats(server, chats, count) for count in _CHATS]
    print(*map(table, (waits, clients, cached)), sep="\n\n")


if __name__ == "__main__":
    main()
