"""Clients that leave or lag, a full queue, and the ways in which a server ends."""

import socket
import threading

import pytest

from tests.support.replies import written_call
from tests.support.serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    TOOLS,
    body_for,
    chunks_of,
    scripted_engine,
    server_threads,
    wait_until,
)

ABORTED = 'vllm:request_success_total{finished_reason="abort'


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("rows", [0, 8], ids=["queued", "running"])
def test_a_disconnect_frees_its_request(server, route, stream, rows):
    core = server.core
    core.rows, core.step_seconds = rows, 0.01
    aborted = server.metric(ABORTED)
    connection = server.begin(route, body_for(route, max_tokens=900, ignore_eos=True, stream=stream))
    wait_until(lambda: core.steps > 1)
    connection.close()
    wait_until(lambda: not core.busy)
    assert core.steps < 800 and server.metric(ABORTED) == aborted + 1


def test_a_reply_that_ends_with_its_single_call_is_no_abort(server):
    server.core.reply, server.core.tokens_per_step = "</think>" + written_call("qwen3_xml", "get_weather", {}), 80
    server.core.step_seconds = 0.05
    names = [ABORTED, "vllm:e2e_request_latency_seconds_count"]
    aborted, timed = map(server.metric, names)
    fields = {"tools": TOOLS[CHAT], "parallel_tool_calls": False, "ignore_eos": True}
    assert server.post(CHAT, body_for(CHAT, max_tokens=500, **fields))["choices"][0]["finish_reason"] == "tool_calls"
    assert list(map(server.metric, names)) == [aborted, timed + 1]


def test_a_disconnect_inside_the_body_is_no_error(server, caplog):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b'POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 99\r\n\r\n{"prompt": "a"}')
    server.post(COMPLETIONS, {"prompt": "b"})
    assert server.core.prompts == ["b"] and not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("route", ROUTES)
def test_nothing_is_sent_before_the_first_token(server, route):
    server.core.rows = 0
    connection = server.begin(route, body_for(route, stream=True))
    response = connection.getresponse()
    wait_until(lambda: server.core.steps > 3)
    connection.sock.setblocking(False)
    assert response.status == 200 and not response.fp.peek()
    connection.sock.settimeout(60)
    server.core.rows = 1
    assert chunks_of(response.read().decode())
    connection.close()


def stalled_reader(server, core):
    """Has been sent more than sockets can buffer, and has read none of it."""
    core.reply, core.tokens_per_step = "<|endoftext|>", 100
    model = "m" * 20_000  # every chunk repeats it
    connection = server.begin(
        COMPLETIONS, body_for(COMPLETIONS, max_tokens=900, n=128, model=model, stream=True, ignore_eos=True)
    )
    wait_until(lambda: core.steps == 9 and not core.busy)
    core.reset()
    return connection


def test_a_slow_reader_holds_up_no_request_and_no_exit(monkeypatch):
    monkeypatch.setattr("octavo.server.frontend.LAST_READ_SECONDS", 0.3)
    engine, core = scripted_engine()
    with server_threads(engine, served_model_names=("m" * 20_000,), max_num_queued_reqs=128) as server:
        slow = stalled_reader(server, core)
        wait_until(lambda: server.metric("vllm:e2e_request_latency_seconds_count") == 128)
        assert server.post(COMPLETIONS, {"prompt": "a"})["choices"][0]["text"] == "Hi."
        assert len(chunks_of(slow.getresponse().read().decode())) == 128 * 9
        core.reset()
        never = stalled_reader(server, core)
        server.drain()
        server.front.join(30)
        assert not server.front.is_alive()
        for connection in (slow, never):
            connection.close()


def test_a_full_queue_and_a_drain():
    engine, core = scripted_engine()
    with server_threads(engine, max_num_queued_reqs=4) as server:
        core.rows = 0
        waiting = [server.begin(route, body_for(route, stream=route == CHAT)) for route in ROUTES]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 4)
        for route, kind in ((CHAT, "server_error"), (MESSAGES, "overloaded_error")):
            full = server.http.post(route, json=body_for(route))
            assert (full.status_code, full.headers["retry-after"], full.json()["error"]["type"]) == (503, "1", kind)
        assert server.http.get("/health").status_code == 200

        server.drain()
        wait_until(lambda: refuses_connections(server))
        core.rows = 1
        for connection in waiting:
            response = connection.getresponse()
            assert response.status == 200 and b'"error":{' not in response.read()
        server.front.join(30)
        assert not server.front.is_alive()


def refuses_connections(server):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", server.port)) != 0


def test_open_requests_hear_of_the_engines_death(monkeypatch):
    import anthropic
    import openai

    monkeypatch.setattr("octavo.server.frontend.DEAD_SECONDS", 5)  # a busy machine may need over 1 s to ask /health
    engine, core = scripted_engine()
    with server_threads(engine) as server:
        core.step_seconds, client = 0.02, server.openai()
        apis = {CHAT: client.chat.completions, RESPONSES: client.responses, MESSAGES: server.anthropic().messages}
        endless = {"model": "model", "stream": True, "extra_body": {"ignore_eos": True}}
        streams = {route: api.create(**body_for(route, max_tokens=900), **endless) for route, api in apis.items()}
        whole = server.begin(COMPLETIONS, body_for(COMPLETIONS, max_tokens=900, ignore_eos=True))
        wait_until(lambda: len(core.added) == 4)
        core.crashes = True
        assert whole.getresponse().status == server.http.get("/health").status_code == 503
        with pytest.raises(openai.APIError, match="engine has died"):
            list(streams[CHAT])
        with pytest.raises(anthropic.APIStatusError, match="engine has died"):
            list(streams[MESSAGES])
        assert list(streams[RESPONSES])[-1].response.error.code == "server_error"
        server.front.join(30)
        assert not server.front.is_alive()


def test_health_fails_while_a_step_hangs(server, monkeypatch):
    def health():
        return server.http.get("/health").status_code

    entered, released, step = threading.Event(), threading.Event(), server.core.step

    def hanging_step():
        entered.set()
        released.wait(60)
        return step()

    monkeypatch.setattr(server.core, "step", hanging_step)
    connection = server.begin(COMPLETIONS, {"prompt": "a"})
    assert entered.wait(60) and health() == 200
    monkeypatch.setattr("octavo.server.client.HUNG_SECONDS", 0)
    aborted = server.metric(ABORTED)
    connection.close()  # clients give up long before
    wait_until(lambda: server.metric(ABORTED) > aborted)
    assert health() == 503
    released.set()
    wait_until(lambda: health() == 200)


def test_a_request_that_the_engine_refuses_ends_alone(server, monkeypatch):
    add = server.core.add

    def add_once(request_id, *arguments, **options):
        if server.core.added:
            raise ValueError("no room")
        add(request_id, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(server.core, "add", add_once)
        response = server.http.post(COMPLETIONS, json={"prompt": "a", "n": 2})
    assert (response.status_code, response.json()["error"]["message"], server.core.steps) == (400, "no room", 0)
    assert server.post(COMPLETIONS, {"prompt": "a"})["choices"][0]["text"] == "Hi."
