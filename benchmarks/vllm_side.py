"""vLLM's side of benchmarks.generation. It runs in vLLM's own environment, with its request on standard input."""

import json
import os
import sys
import time

# By default it leaves one core to its front end, which on a small machine is half of them.
os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "4")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")


def main() -> None:
    from vllm import LLM, SamplingParams

    request = json.load(sys.stdin)
    model = LLM(request["model"], dtype=request["dtype"], max_model_len=4096)
    prompts = [{"prompt_token_ids": tokens} for tokens in request["prompts"]]
    warm_up = [{"prompt_token_ids": request["prompts"][0][:20]}] * 2
    model.generate(warm_up, SamplingParams(temperature=0, max_tokens=3), use_tqdm=False)
    started = time.perf_counter()
    model.generate(prompts, SamplingParams(temperature=0, max_tokens=request["tokens"]), use_tqdm=False)
    print(f"seconds: {time.perf_counter() - started}")


if __name__ == "__main__":
    main()
