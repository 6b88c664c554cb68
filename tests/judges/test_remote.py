"""The URL judge, against a real llama-server and against a mock that misbehaves. Both are started here."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import llama_cpp
from deburr import InputError
from deburr.config import JudgeSpec
from deburr.judges.judge import JudgeFailed
from deburr.judges.remote import RemoteJudge

KEY = "sk-test-0123456789abcdef"


def completion(text, **more):
    return json.dumps({"choices": [{"message": {"content": text}, **more}]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request, time.monotonic()))
        honest = 200, completion("Yes." if "splendid" in request["messages"][0]["content"] else "**No**")
        status, body, *headers = self.server.script.pop(0) if self.server.script else honest
        with suppress(OSError):
            if body == "hang":
                return time.sleep(1)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            for _ in range(100 if body == "drip" else 0):
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(body.encode())
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr("deburr.judges.remote._FIRST_PAUSE", 0.001)
    monkeypatch.setenv("DEBURR_JUDGE_API_KEY", KEY + "\n")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.script = [], []
    url = f"http://127.0.0.1:{server.server_port}/v1/"
    server.judge = lambda **keys: RemoteJudge(JudgeSpec(url=url, model="m", question="Does it gush?", **keys))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def shown(judge, *replies):
    return [finding.shown for finding in judge.find_all([("Hi {there}", reply) for reply in replies])]


def test_answers_come_in_order_and_each_is_asked_for_once(mock):
    judge, replies = mock.judge(), [f"{'splendid' * (n % 3 == 0)} {n}" for n in range(20)]
    assert shown(judge, *replies, *replies) == [n % 3 == 0 for n in range(20)] * 2 == shown(judge, *replies) * 2
    path, authorization, request, _ = mock.seen[0]
    assert (len(mock.seen), path, authorization) == (20, "/v1/chat/completions", f"Bearer {KEY}")
    assert all(part in request["messages"][0]["content"] for part in ("Hi {there}", "Does it gush?"))


FAULTS = {
    "within 0.3 s": (200, "hang"),
    "within 0.3 s, after": (200, "drip"),
    "status 429": (429, "slow down"),
    "status 503": (503, "loading"),
    "other than a chat completion: '<html>": (200, "<html>"),
    "other than a chat completion: '{": (200, '{"choices": []}'),
    "neither Yes nor No: 'Nothing": (200, completion("Nothing to say")),
    "raise its max_tokens": (200, completion(None, finish_reason="length")),
    "over 1,000,000 bytes": (200, "x" * 1_100_000),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_failed_call_is_tried_again_and_never_counts_as_a_pass(mock, message):
    judge, mock.script = mock.judge(timeout=0.3, retries=1), [FAULTS[message]] * 3
    with pytest.raises(JudgeFailed, match=message):
        shown(judge, "splendid")
    assert len(mock.seen) == 2
    assert shown(judge, "splendid") == [True]


def test_it_waits_as_long_as_the_server_asks(mock):
    mock.script = [(429, "", ("Retry-After", "0.3"))]
    assert shown(mock.judge(), "plain") == [False]
    assert mock.seen[1][3] - mock.seen[0][3] >= 0.3


@pytest.mark.parametrize("status", [401, 307])
def test_a_refusal_is_not_repeated_or_followed_and_shows_no_key(mock, status, caplog):
    judge = mock.judge(concurrency=1)
    mock.script = [(200, completion("<think>no</think>yes")), (status, f"bad key {KEY} {KEY[:9]}…", ("Location", "/"))]
    with pytest.raises(JudgeFailed, match=f"status {status}") as caught:
        shown(judge, "a", "b", "c", "d")
    assert len(mock.seen) == 2 and KEY[:7] not in f"{caught.value}{caplog.text}{judge.identity}"
    assert shown(judge, "a", "b") == [True, False] and len(mock.seen) == 3  # the answer before it was kept


def test_only_the_named_variable_is_sent(mock, monkeypatch):
    monkeypatch.delenv("DEBURR_JUDGE_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    shown(mock.judge(), "a"), shown(mock.judge(api_key_env="OPENAI_API_KEY"), "a")
    assert [seen[1] for seen in mock.seen] == [None, "Bearer other"]
    with pytest.raises(InputError, match="not set"):
        mock.judge(api_key_env="UNSET_FOR_THIS_TEST")


@pytest.mark.parametrize(("answer", "expected"), [("Yes", True), ("No", False), ("Perhaps", None)])
def test_a_real_llama_server(tiny, tmp_path, answer, expected):
    """A random model has no opinion, so a grammar gives it one."""
    base = llama_cpp.convert(tiny("llama"), tmp_path / "base.gguf")
    with llama_cpp.server(base, "--chat-template", "chatml", "--grammar", f'root ::= "{answer}"') as complete:
        judge = RemoteJudge(JudgeSpec(url=complete.url, model="local", question="Does it gush?", retries=0))
        if expected is None:
            with pytest.raises(JudgeFailed, match="neither Yes nor No: 'Perhaps'"):
                shown(judge, "Splendid!")
        else:
            assert shown(judge, "Splendid!", "Fine.", "Good.") == [expected] * 3
    with pytest.raises(JudgeFailed, match="could not be reached"):
        shown(judge, "after it has gone")
