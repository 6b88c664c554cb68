"""A judge behind an OpenAI-compatible URL."""

import json
import logging
import os
import random
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from urllib.parse import urlsplit

import httpx2

from deburr.config import JudgeSpec
from deburr.errors import InputError
from deburr.habits.finding import Exchange
from deburr.judges.judge import Judge, JudgeFailed, asking

log = logging.getLogger(__name__)
_ANSWER = re.compile(r"(?is)(?:.*</think>)?\W*(?:answer\W+)?(yes|no)\b")
_TRANSIENT = 408, 409, 425, 429
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 120.0  # seconds
_MAX_BYTES = 1_000_000
_QUOTED = 200  # characters


class _Unanswered(Exception):
    def __init__(self, reason: str, pause: float | None = 0.0) -> None:
        """Without a `pause`, asking again would not help."""
        self.reason, self.pause = reason, pause


class RemoteJudge(Judge):
    def __init__(self, spec: JudgeSpec) -> None:
        super().__init__({"model": os.path.basename(str(spec.model)), "question": str(spec.question)})
        self._spec, self._key = spec, os.environ.get(spec.api_key_env, "").strip()
        if not self._key and "api_key_env" in spec.model_fields_set:
            raise InputError("the variable that the judge's api_key_env names is not set")
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"{spec.api_key_env} holds a space or another character that no key has")

    def scores(self, exchanges: Sequence[Exchange]) -> Iterator[tuple[int, float]]:
        spec, stop, failure = self._spec, threading.Event(), None
        client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=spec.timeout,
            limits=httpx2.Limits(max_connections=None),
            trust_env=urlsplit(str(spec.url)).hostname not in ("localhost", "127.0.0.1", "::1"),  # no proxy for these
        )
        with client, ThreadPoolExecutor(spec.concurrency) as pool:
            try:
                calls = {pool.submit(self._ask, client, one, stop): index for index, one in enumerate(exchanges)}
                for call in as_completed(calls):
                    if call.exception() is not None:
                        failure = failure or call.exception()
                    elif (score := call.result()) is not None:
                        yield calls[call], score
            finally:
                stop.set()
        if failure is not None:
            raise failure

    def _ask(self, client: httpx2.Client, exchange: Exchange, stop: threading.Event) -> float | None:
        """None if another call has failed meanwhile."""
        spec, attempt = self._spec, 0
        while not stop.is_set():
            try:
                return self._once(client, exchange)
            except _Unanswered as error:
                reason, attempt = error.reason, attempt + 1
                if error.pause is None or attempt > spec.retries:
                    stop.set()
                    tries = f", after {attempt} tries" * (attempt > 1)
                    raise JudgeFailed(f"the judge at {spec.url} {reason}{tries}") from None
                pause = min(
                    max(error.pause, _FIRST_PAUSE * 2 ** (attempt - 1) * random.uniform(1, 1.5)), _LONGEST_PAUSE
                )
            log.log(logging.INFO if attempt > 1 else logging.DEBUG, "The judge %s; again in %.0f s", reason, pause)
            stop.wait(pause)
        return None

    def _once(self, client: httpx2.Client, exchange: Exchange) -> float:
        response, body = self._post(client, asking(str(self._spec.question), exchange))
        if not response.is_success:
            status, wait = response.status_code, response.headers.get("Retry-After", "")
            pause = (
                (float(wait) if re.fullmatch(r"\d+\.?\d*", wait) else 0.0)
                if status in _TRANSIENT or status >= 500
                else None
            )
            advice = f" (its key is read from {self._spec.api_key_env})" * (status in (401, 403))
            raise _Unanswered(f"answered with status {status}{advice}: {self._quoted(body)}", pause)
        try:
            choice = json.loads(body)["choices"][0]
            text = choice["message"]["content"] or ""
            answer = _ANSWER.match(text)
        except ValueError, LookupError, TypeError, RecursionError:
            raise _Unanswered(f"sent something other than a chat completion: {self._quoted(body)}") from None
        if answer is None:
            advice = " (if it thinks first, raise its max_tokens)" * (choice.get("finish_reason") == "length")
            raise _Unanswered(f"answered with neither Yes nor No{advice}: {self._quoted(text)}")
        return float(answer[1].lower() == "yes")

    def _post(self, client: httpx2.Client, question: str) -> tuple[httpx2.Response, str]:
        spec, body = self._spec, b""
        request = {"model": spec.model, "messages": [{"role": "user", "content": question}]}
        options, deadline = {"temperature": 0, "max_tokens": spec.max_tokens}, time.monotonic() + spec.timeout
        try:
            with client.stream("POST", f"{spec.url}/chat/completions", json=request | options) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if time.monotonic() > deadline:  # the client's own timeout starts again with every byte
                        raise httpx2.ReadTimeout("")
                    if len(body) > _MAX_BYTES:
                        raise _Unanswered(f"sent over {_MAX_BYTES:,} bytes")
        except httpx2.TimeoutException:
            raise _Unanswered(f"did not answer within {spec.timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise _Unanswered(f"could not be reached: {self._quoted(str(error))}") from None
        return response, body.decode(errors="replace")

    def _quoted(self, text: str) -> str:
        """A server may repeat the key, or part of it, in its complaint."""
        parts = {self._key[start : start + 6] for start in range(max(len(self._key) - 5, 1))} - {""}
        words = text[: 10 * _QUOTED].split()
        return repr(" ".join("***" if any(part in word for part in parts) else word for word in words)[:_QUOTED])
