"""`octavo bench serve` against a mock on loopback, which counts two tokens a word and seven a message."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from octavo.bench.serve import summarize
from octavo.bench.serve.client import Reply
from octavo.bench.serve.load import Outcome
from tests.support.commands import refusal_of, run_octavo

PROBES = 3


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        key = self.headers["Authorization"]
        if self.server.key and key != f"Bearer {self.server.key}":
            return self.answer(401, {"error": f"wrong key: {key}"})
        self.answer(200 if self.path == "/v1/models" else 404, {"data": [{"id": "mock"}]})

    def send(self, event):
        data = (
            b": comment\r\n\r\ndata:"
            + (event if isinstance(event, bytes) else json.dumps(event).encode())
            + b"\r\n\r\n"
        )
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (data[:20], data[20:])))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            index = len(server.bodies) - PROBES
            server.bodies.append(body)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        fault, chat = server.faults.get(index), self.path == "/v1/chat/completions"
        if index >= 0:
            server.barrier.wait(30)
        with server.lock:
            server.open -= 1
        if fault == "busy":
            return self.answer(429, {"error": "the queue is full\x1b[2J"})
        if fault == "silent":
            return self.rfile.read(1)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(server.first_token_seconds if index >= 0 else 0)
        for piece in range(-(-body["max_tokens"] // 2)):  # two tokens each
            delta = {"reasoning": " hm", "reasoning_content": " hm"} if piece == 0 else {"content": " yes"}
            self.send({"choices": [{"delta": delta} if chat else {"text": " yes"}]})
        if fault in ("error", "garbage"):
            self.send({"error": {"message": "the engine died"}} if fault == "error" else b"{")
        if fault is None:
            self.send({"choices": [{"delta": {}, "finish_reason": "length"}]})
        texts = [message["content"] for message in body["messages"]] if chat else [body["prompt"]]
        usage = {"prompt_tokens": sum(7 + 2 * len(text.split()) for text in texts)}
        usage |= {"completion_tokens": body["max_tokens"], "prompt_tokens_details": {"cached_tokens": 5}}
        if "stream_options" in body:
            self.send({"choices": [], "usage": usage})
        self.send(b"[DONE]")
        self.close_connection = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client leaves at a fault
            super().handle()


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.delenv("OCTAVO_API_KEY", raising=False)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.faults, server.key, server.first_token_seconds = [], {}, None, 0
        server.lock, server.barrier, server.open, server.most_open = threading.Lock(), threading.Barrier(1), 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(capsys, tmp_path):
    def run(url, *flags, code=0):
        sizes = ["--input-len", 107, "--output-len", 6]
        outcome = run_octavo(capsys, "bench", "serve", url, *sizes, "--json", tmp_path / "out.json", *flags)
        assert outcome.code == code, outcome.err
        run.document, run.outcome = json.loads((tmp_path / "out.json").read_text()), outcome
        rows = run.document["measurements"]
        return {(row["suite"], row["case"]): row["seconds"] if row["rate"] is None else row["rate"] for row in rows}

    return run


def test_lengths_and_concurrency_are_as_asked(mock, bench):
    mock.barrier, mock.key = threading.Barrier(64), "secret"
    rows = bench(mock.url, "--max-concurrency", 64, "--num-prompts", 128, "--api-key", "secret")
    assert mock.most_open == 64 and len({body["messages"][0]["content"][:60] for body in mock.bodies[PROBES:]}) == 128
    assert (rows["requests", "concurrency 64, completed"], rows["requests", "concurrency 64, failed"]) == (128, 0)
    assert [rows["tokens per request", f"concurrency 64, {n}"] for n in ("input", "cached input", "output")] == [
        107,
        5,
        6,
    ]
    assert (bench.document["version"], bench.document["benchmark"]) == (1, "serve")
    assert "secret" not in json.dumps(bench.document) + bench.outcome.out + bench.outcome.err


def test_turns_extend_their_conversation(mock, bench, tmp_path):
    pytest.importorskip("matplotlib")
    mock.first_token_seconds = 0.02
    rows = bench(mock.url + "/v1/", "--turns", 3, "--num-prompts", 2, "--plot", tmp_path / "plot.svg")
    first, second, third = (body["messages"] for body in mock.bodies[PROBES : PROBES + 3])
    assert (second[:1], third[:3], len(third)) == (first, second, 5)
    assert second[1] == {"role": "assistant", "content": " hm yes yes"}
    assert rows["time to first token", "concurrency 1, later turns, p50"] >= 0.02  # the role is no token
    assert "time to first token" in (tmp_path / "plot.svg").read_text()


def test_a_rate_counts_the_wait_for_a_place(mock, bench):
    rows = bench(mock.url, "--request-rate", "100,50", "--num-prompts", 6, "--seed", 0)
    assert rows["speed in total", "rate 50/s, requests"] < 120
    mock.first_token_seconds = 0.02
    rows = bench(mock.url, "--request-rate", 1e4, "--max-concurrency", 1, "--num-prompts", 6)
    assert rows["time to first token", "rate 10000/s, concurrency 1, p99"] > 0.1


def test_completions_without_usage(mock, bench):
    flags = ["--endpoint", "completions", "--model", "other", "--extra-body", '{"stream_options": null, "top_k": 1}']
    rows = bench(mock.url + "/v1/completions", *flags)
    assert {(body["model"], body["top_k"], len(body["prompt"].split())) for body in mock.bodies[1:]} == {
        ("other", 1, 107)
    }
    assert rows["tokens per request", "concurrency 1, output"] == 3 and "no usage" in bench.outcome.err


def test_failures_are_counted_and_named(mock, bench):
    mock.faults = dict(enumerate(["busy", "busy", "error", "garbage", "unfinished", "silent"]))
    # The mock shares our process, and so stands still while we collect garbage, which can take over a second.
    rows = bench(mock.url, "--timeout", 5, code=1)
    assert {case.removeprefix("concurrency 1, "): n for (suite, case), n in rows.items() if suite == "requests"} == {
        "completed": 2,
        "failed": 6,
        "failed: HTTP 429": 2,
        "failed: error in the stream": 1,
        "failed: malformed reply": 1,
        "failed: unfinished stream": 1,
        "failed: timeout": 1,
    }
    assert "the queue is full" in bench.outcome.err and "the engine died" in bench.outcome.err


def test_the_figures_follow_their_definitions():
    replies = [(0, Reply(10, [10 + n, 11 + n], 10 + 3 * n, [], 100, 5)) for n in (1, 2, 3)]
    rows = summarize(Outcome(replies, [], 10, 1), "case", "model", 0)
    figures = {(row.suite, row.case.removeprefix("case, ")): row.seconds or row.rate for row in rows}
    expected = {
        ("time to first token", "p50"): 2,
        ("time to first token", "p90"): 2.8,
        ("time per output token", "p50"): 1,
        ("time per output token", "p99"): 1.49,
        ("time between pieces", "p50"): 1,
        ("time per request", "p50"): 6,
        ("speed per user", "p50"): 1,
        ("speed in total", "output"): 1.5,
        ("speed in total", "input and output"): 31.5,
        ("speed in total", "requests"): 0.3,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_mistakes_get_one_line(mock, capsys):
    def refusal(*arguments):
        return refusal_of(capsys, "bench", "serve", *arguments)

    assert "URL" in refusal()
    for url in (mock.url.removeprefix("http://"), mock.url.replace("//", "//user:secret@"), mock.url + "x"):
        message = refusal(url)
        assert "URL must be" in message and "secret" not in message
    wrong = {"--max-concurrency": "0", "--request-rate": "nan", "--turns": 0, "--extra-body": "[]", "--api-key": "a\nb"}
    for flag, value in wrong.items():
        assert flag in refusal(mock.url, flag, value)
    assert "HTTP 404" in refusal(mock.url + "/elsewhere")
    mock.faults = {-PROBES: "busy"}
    assert "HTTP 429" in refusal(mock.url)
    mock.key = "right"
    message = refusal(mock.url, "--api-key", "secret")
    assert "HTTP 401" in message and "secret" not in message
