"""Plays one job from standard input on OpenVINO GenAI. It runs in OpenVINO's own environment."""

import json
import sys
import time
from collections import deque

import numpy as np
import openvino
import openvino_genai as genai


def play(pipeline: genai.ContinuousBatchingPipeline, requests: list, concurrency: int) -> int:
    waiting, flying, made = deque(enumerate(requests)), [], 0
    while waiting or flying:
        while waiting and len(flying) < concurrency:
            index, (prompt, length) = waiting.popleft()
            config = genai.GenerationConfig(max_new_tokens=length, ignore_eos=True)
            flying.append(pipeline.add_request(index, openvino.Tensor(np.array([prompt])), config))
        pipeline.step()
        for handle in flying:
            while handle.can_read():
                made += sum(len(output.generated_ids) for output in handle.read().values())
        flying = [h for h in flying if h.get_status() == genai.GenerationStatus.RUNNING]
    return made


def main() -> None:
    job = json.loads(sys.stdin.readline())
    config = genai.SchedulerConfig()
    config.max_num_batched_tokens = job["budget"]
    config.enable_prefix_caching = job["prefix_cache"]
    properties = {"INFERENCE_NUM_THREADS": job["threads"]}
    pipeline = genai.ContinuousBatchingPipeline(job["model"], config, "CPU", properties)
    play(pipeline, [([1000] * 8, 1)], 1)
    print("ready", flush=True)
    play(pipeline, job["warm_up"], 4)
    began = time.perf_counter()
    made = play(pipeline, job["requests"], job["concurrency"])
    seconds = time.perf_counter() - began
    figures = {"seconds": seconds, "output_tokens_per_s": made / seconds}
    print(json.dumps(figures | {"version": genai.__version__}), flush=True)
    sys.stdin.read()  # stays alive until its memory has been read


if __name__ == "__main__":
    main()
