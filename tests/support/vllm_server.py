"""As much of vLLM's HTTP interface as the sampler uses, with a real tiny model, on loopback.

    vllm_server.py FOLDER

saves a model with which a real vLLM can take this one's place in the samplers' contract.
"""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

# vLLM's attention takes no smaller heads.
SERVABLE = {"head_dim": 32}
# As if from the model's generation_config. They fill in what a request leaves out.
DEFAULTS = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.3}
NOT_FOUND = 404, {"detail": "Not Found"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def route(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        login = self.headers.get("Authorization")
        server.calls.append((path, body))
        if server.login not in (None, login):
            status, content = 401, {"error": f"Unauthorized: {login}"}
        elif status := server.fault and server.fault(path, body):
            content = {"error": "the planted fault"}
        else:
            with server.lock:
                action = getattr(server, "on_" + path.rpartition("/")[2])
                status, content = action(**body) or (200, {})
        if status == "hang up":
            return
        data = json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = route


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    login = None
    """The Authorization header that it wants."""
    fault = None
    """Gets each call's path and body, and may give a status, or "hang up", in place of the work."""
    context = 128
    most_tokens = 1000
    """A generation_config's max_new_tokens, which caps every request."""
    is_paused = False

    def __init__(self, model, logprobs_mode, lora):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.models, self.mode, self.lora = {"base": model}, logprobs_mode, lora
        self.calls, self.loaded, self.lock = [], [], threading.Lock()
        self.tokenizer = tiny.tokenizer()

    def on_models(self):
        return 200, {"data": [{"id": name} for name in self.models]}

    def on_server_info(self):
        model = {"max_model_len": self.context, "logprobs_mode": self.mode, "quantization": None}
        model["dtype"] = str(self.models["base"].dtype)
        lora = {"max_lora_rank": 16, "enable_mixed_moe_lora_format": self.lora == "mixed"}
        lora = lora if self.lora else None
        return 200, {"vllm_config": {"model_config": model, "lora_config": lora}}

    def on_load_lora_adapter(self, lora_name, lora_path, is_3d_lora_weight=False):
        assert self.lora
        if lora_name in self.models:
            return 400, {"error": f"The lora adapter '{lora_name}' has already been loaded."}
        assert lora_name not in self.loaded, "vLLM's prefix cache would be stale"
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        weights = load_file(Path(lora_path, "adapter_model.safetensors"))
        if any(".experts." in key for key in weights):
            assert is_3d_lora_weight, "vLLM would look for a weight for each expert"
            self.models[lora_name] = PeftModel.from_pretrained(
                deepcopy(self.models["base"]), lora_path
            )
            return None
        self.models[lora_name] = model = deepcopy(self.models["base"])
        for key in (key for key in weights if "lora_A" in key):
            layer = model.get_submodule(key.removeprefix("base_model.model.").split(".lora_A")[0])
            change = weights[key.replace("lora_A", "lora_B")] @ weights[key]
            layer.weight.data += config["lora_alpha"] / config["r"] * change
        self.loaded.append(lora_name)
        return None

    def on_unload_lora_adapter(self, lora_name):
        return None if self.models.pop(lora_name, None) else NOT_FOUND

    def on_pause(self):
        self.is_paused = True

    def on_resume(self):
        self.is_paused = False

    def on_reset_prefix_cache(self):
        pass

    def on_collective_rpc(self, method, kwargs):
        assert (method, self.is_paused, self.lora) == ("reload_weights", True, False)
        weights = load_file(Path(kwargs["weights_path"], "model.safetensors"))
        self.models["base"].load_state_dict(weights)
        self.loaded.append(kwargs["weights_path"])

    @torch.no_grad()
    def on_completions(self, model, prompt, max_tokens, min_tokens, seed, stop, **given):
        if model not in self.models:
            return NOT_FOUND
        options = DEFAULTS | given
        assert not self.is_paused
        assert (options["repetition_penalty"], options["logprobs"]) == (1, 0)
        assert len(stop) <= 4
        stop_ids = options["stop_token_ids"] + [tiny.EOS] * (not options["ignore_eos"])
        generator, tokens, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(tokens) < min(max_tokens, self.most_tokens):
            raw = self.models[model](torch.tensor([prompt + tokens])).logits[:, -1].float()
            logits = narrowed(raw, stop_ids if len(tokens) < min_tokens else [], options)
            drawn = torch.multinomial(logits.softmax(1), 1, generator=generator)
            tokens.append(int(drawn if options["temperature"] else logits.argmax()))
            shown = raw if self.mode == "raw_logprobs" else logits
            logprobs.append(shown.log_softmax(1)[0, tokens[-1]].item())
            # It finds stop strings a token late, as a server whose engine runs ahead may.
            text = self.tokenizer.decode(tokens[:-1])
            if tokens[-1] in stop_ids or any(string in text for string in stop):
                break
        reason = "length" if len(tokens) == max_tokens else "stop"
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
        return 200, {"choices": [choice | {"finish_reason": reason}]}


def narrowed(logits, barred, options):
    logits = logits / (options["temperature"] or 1)
    logits[:, barred] = -torch.inf
    if options["min_p"]:
        logits = MinPLogitsWarper(options["min_p"])(None, logits)
    if options["top_k"]:
        logits = TopKLogitsWarper(options["top_k"])(None, logits)
    return TopPLogitsWarper(options["top_p"])(None, logits) if options["top_p"] < 1 else logits


@contextmanager
def serving(model, logprobs_mode="raw_logprobs", *, lora=False):
    with Server(model, logprobs_mode, lora) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    tiny.saved(tiny.language_model("llama", **SERVABLE), sys.argv[1])
    # vLLM 0.16 comes with transformers 4, which knows the class by its former name alone.
    config = Path(sys.argv[1], "tokenizer_config.json")
    config.write_text(config.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
