"""`vllm serve` with a trained model, as its clients see it."""

import contextlib
import json
import random
import re
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wootz
from checkpoints import trained_folder
from vllm_jobs import MARKS, PYTHON, environment

pytestmark = [*MARKS, pytest.mark.hub]
QUESTION = "What is the capital of France?"
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def open(self, path, **body):
        data = json.dumps(body).encode() if body else None
        return LOCAL.open(
            urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}), timeout=300
        )

    def ask(self, path, **body):
        with self.open(path, **body) as response:
            return json.load(response)

    def chat(self, tokens):
        messages = [{"role": "user", "content": QUESTION}]
        answer = self.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=tokens)
        return answer["choices"][0]["message"]["content"]

    def metric(self, name):
        with self.open("/metrics") as response:
            return float(re.search(rf"^vllm:{name}{{.*}} (\S+)", response.read().decode(), re.MULTILINE)[1])


@contextlib.contextmanager
def served(model, folder, flags, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    settings, log = environment(folder, VLLM_ENABLE_V1_MULTIPROCESSING="1", **variables), folder / "log"
    with (
        log.open("w") as out,
        subprocess.Popen(command + flags.split(), env=settings, stdout=out, stderr=out) as server,
    ):
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            assert "runs LlamaForCausalLM as its own model" in log.read_text()
            yield Server(port, log)
        finally:
            server.terminate()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test does more")
def test_a_chat_gets_the_runners_answer(tmp_path):
    flags = f"--dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 2 --kv-cache-memory-bytes {1 << 26}"
    with served(folder := trained_folder(), tmp_path, flags, WOOTZ_VLLM="force", TORCHDYNAMO_DISABLE="1") as server:
        answer = server.chat(8)
    assert [answer] == wootz.load(folder, dtype="float32").generate(QUESTION, 8, 0, chat=True) and "Paris" in answer


def send(server, seed):
    """One of any length and sampling. Some share a prefix, some have a form, and a tenth hang up."""
    rng = random.Random(seed)
    prompt = [
        *range(100, 100 + rng.choice([0, 0, 200])),
        *rng.choices(range(20, 40_000), k=int(2 ** rng.uniform(0, 10))),
    ]
    body = {
        "prompt": prompt,
        "max_tokens": rng.randint(1, 200),
        "temperature": rng.choice([0, 0.8]),
        "ignore_eos": True,
    }
    body |= rng.choice([{}, {"top_p": 0.9}, {"logprobs": 3}, {"n": 2, "temperature": 1}, {"presence_penalty": 0.5}])
    if seed % 10 == 0:
        with server.open("/v1/completions", **body | {"stream": True, "max_tokens": 500}) as response:
            assert response.readline().startswith(b"data: {")
    elif seed % 10 == 1:
        form = {"structured_outputs": {"regex": "[0-9]{4}"}, "max_tokens": 8}
        assert re.fullmatch(
            "[0-9]{4}", server.ask("/v1/completions", prompt=f"{seed} is", **form)["choices"][0]["text"]
        )
    else:
        usage = server.ask("/v1/completions", **body)["usage"]
        assert usage["completion_tokens"] == body["max_tokens"] * body.get("n", 1)


def test_takes_2000_mixed_requests_without_an_error_or_growing_memory(gpu, tmp_path):
    flags = (
        "--max-model-len 2048 --max-num-seqs 64 --gpu-memory-utilization 0.02 --worker-extension-cls vllm_shims.Meter"
    )
    flags += f" --kv-cache-memory-bytes {1 << 28}"  # For 11,600 tokens.
    with (
        served(trained_folder(), tmp_path, flags, VLLM_SERVER_DEV_MODE="1") as server,
        ThreadPoolExecutor(64) as clients,
    ):
        before, memory = server.chat(12), []
        for first in range(0, 2000, 500):
            list(clients.map(lambda seed: send(server, seed), range(first, first + 500)))
            memory += server.ask("/collective_rpc", method="memory")["results"]
        print(
            "Resident, reserved and allocated bytes:", memory, "Pre-emptions:", server.metric("num_preemptions_total")
        )
        assert server.metric("num_preemptions_total") > 0 and server.chat(12) == before and "Paris" in before
        assert not re.search("ERROR|Traceback", server.log.read_text())
    for start, end, slack in zip(memory[1], memory[3], (32 << 20, 32 << 20, 1 << 20), strict=True):
        assert end <= start + slack, memory
