"""Times transformers in float32 on an encoder's shape, as `warpweft-bench --config` times warpweft on it.

usage: embed_transformers.py models/embedding/bert-base.json --prompt 128 --batch 1,64,256
"""

import argparse
import json
import statistics
import time

import torch
from transformers import AutoConfig, AutoModel

WARM_UP_SECONDS = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--batch", default="64")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    config = AutoConfig.from_pretrained(args.config)
    model = AutoModel.from_config(config, add_pooling_layer=False).to(args.device, torch.float32).eval()
    for batch in map(int, args.batch.split(",")):
        ids = torch.randint(config.vocab_size, (batch, args.prompt))
        warm, seconds = time.perf_counter() + WARM_UP_SECONDS, list[float]()
        while len(seconds) < args.repeat:
            start = time.perf_counter()
            with torch.inference_mode():
                model(ids.to(args.device)).last_hidden_state.mean(dim=1).cpu()
            if start > warm:
                seconds.append(time.perf_counter() - start)
        texts_per_s = batch / statistics.median(seconds)
        print(json.dumps({"batch": batch, "prefill_tps": texts_per_s * args.prompt, "texts_per_s": texts_per_s}))


if __name__ == "__main__":
    main()
